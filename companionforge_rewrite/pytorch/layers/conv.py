"""Sparse convolutions, with spconv's weights."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.pytorch.layers.resample import reduce_rows
from companionforge_rewrite.pytorch.layers.tensor import SparseModule, SparseTensor
from companionforge_rewrite.pytorch.layers.voxels import Kernel, Pairs, Size

# Taps are gathered this many channels at a time: few steps for a thin layer, and little memory for
# a wide one.
_MAX_GATHERED = 2048


def convolve(features: Tensor, weight: Tensor, bias: Tensor | None, neighbours: Tensor) -> Tensor:
    """`neighbours[row, tap]` is a row of `features`, or -1."""
    padded, weight = functional.pad(features, (0, 0, 0, 1)), weight.flatten(1, 3)
    taps, channels = weight.shape[1:]
    step = math.ceil(taps / math.ceil(taps * channels / _MAX_GATHERED))
    out = bias
    for first in range(0, taps, step):
        gathered = padded[neighbours[:, first : first + step]].flatten(1)
        product = functional.linear(gathered, weight[:, first : first + step].flatten(1))
        out = product if out is None else out + product
    assert out is not None
    return out


def convolve_pairs(
    features: Tensor, weight: Tensor, bias: Tensor | None, pairs: Pairs, *, inverse: bool = False
) -> Tensor:
    sources, targets = (pairs.targets, pairs.sources) if inverse else (pairs.sources, pairs.targets)
    products = torch.einsum("ni,oti->nto", features, weight.flatten(1, 3))[sources, pairs.taps]
    out = reduce_rows(products, targets, (pairs.fine if inverse else pairs.coarse).count, "sum")
    return out if bias is None else out + bias


def _take_trellis_names(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
    for name in ("weight", "bias"):
        if (wrapped := f"{prefix}conv.{name}") in state:
            state[prefix + name] = state.pop(wrapped)


class _Convolution(SparseModule):
    """`weight` is `[out, k0, k1, k2, in]`."""

    def __init__(self, in_channels: int, out_channels: int, kernel: Kernel, bias: bool) -> None:
        super().__init__()
        self.kernel, bound = kernel, (in_channels * math.prod(kernel.size)) ** -0.5
        weight = torch.empty(out_channels, *kernel.size, in_channels)
        self.weight = nn.Parameter(weight.uniform_(-bound, bound))
        self.bias = (
            nn.Parameter(torch.empty(out_channels).uniform_(-bound, bound)) if bias else None
        )
        self.register_load_state_dict_pre_hook(_take_trellis_names)  # type: ignore[no-untyped-call]

    @property
    def _is_pointwise(self) -> bool:
        return math.prod(self.kernel.size + self.kernel.stride) == 1 and not any(
            self.kernel.padding
        )

    def _pointwise(self, x: SparseTensor) -> SparseTensor:
        return x.replace_feature(pointwise(x.features, self.weight, self.bias))

    def extra_repr(self) -> str:
        return f"{self.weight.shape[-1]}, {self.weight.shape[0]}, {self.kernel}"


def pointwise(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """With one tap and no stride, spconv reads the weight's memory as `[in, out]`."""
    return functional.linear(features, weight.reshape(weight.shape[-1], weight.shape[0]).T, bias)


class SubMConv3d(_Convolution):
    """A submanifold convolution: the voxels stay as they are."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        *,
        dilation: Size = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, Kernel.centred(kernel_size, dilation), bias)

    def forward(self, x: SparseTensor) -> SparseTensor:
        if self._is_pointwise:
            return self._pointwise(x)
        neighbours = x.voxels.neighbours(self.kernel)
        return x.replace_feature(convolve(x.features, self.weight, self.bias, neighbours))


class SparseConv3d(_Convolution):
    """A convolution with an output wherever a tap finds a voxel, sorted by coords."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        *,
        bias: bool = True,
    ) -> None:
        kernel = Kernel.of(kernel_size, stride, padding, dilation)
        super().__init__(in_channels, out_channels, kernel, bias)

    def forward(self, x: SparseTensor) -> SparseTensor:
        if self._is_pointwise:
            return self._pointwise(x)
        pairs = x.voxels.strided(self.kernel)
        return SparseTensor(convolve_pairs(x.features, self.weight, self.bias, pairs), pairs.coarse)


class SparseInverseConv3d(_Convolution):
    """Goes back to the voxels from which a strided convolution or a pool made these."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Size, *, bias: bool = True
    ) -> None:
        super().__init__(in_channels, out_channels, Kernel.of(kernel_size), bias)

    def forward(self, x: SparseTensor) -> SparseTensor:
        pairs = x.voxels.origin
        if not isinstance(pairs, Pairs) or pairs.kernel.size != self.kernel.size:
            raise InputError(f"no strided layer of size {self.kernel.size} made these voxels")
        features = convolve_pairs(x.features, self.weight, self.bias, pairs, inverse=True)
        return SparseTensor(features, pairs.fine)
