"""Attention within windows, with TRELLIS's weights."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from companionforge_rewrite.pytorch.layers.tensor import SparseModule, SparseTensor
from companionforge_rewrite.pytorch.layers.voxels import Size, Triple, Voxels, triple


class _Windows(NamedTuple):
    """Each row's window and its slot there, and `[windows, slots]`: whether a row fills each."""

    window: Tensor
    slot: Tensor
    is_filled: Tensor

    @classmethod
    def of(cls, voxels: Voxels, size: Triple | None, shift: Triple) -> _Windows:
        coords = voxels.coords.long()
        if size is not None:
            cells = (coords + voxels.by_column(shift, 0)) // voxels.by_column(size, 1)
        else:
            cells = coords[:, :1] * (coords.shape[1] == 4)
        _, window, counts = torch.unique(cells, dim=0, return_inverse=True, return_counts=True)
        rows = torch.arange(voxels.count, device=coords.device)
        place = torch.empty_like(rows).scatter(0, window.argsort(), rows)
        slots = torch.arange(counts.max().item(), device=coords.device)
        return cls(window, place - (counts.cumsum(0) - counts)[window], slots < counts[:, None])


def window_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    x: SparseTensor,
    window_size: Size | None,
    shift: Size = 0,
) -> Tensor:
    """Attend among the voxels of `x` that share a batch item and `(coords + shift) // window_size`.

    The operands are `[rows, heads, channels]`. With no `window_size`, a window is a batch item.
    """
    if statically_known_true(query.shape[0] == 0):
        return value
    size = None if window_size is None else triple("window_size", window_size)
    shift = triple("shift", shift, least=0)
    windows = x.voxels.shared((size, shift), lambda: _Windows.of(x.voxels, size, shift))
    places = windows.window, windows.slot

    def padded(rows: Tensor) -> Tensor:
        # Not by the number of slots: in a file, the maximum of no counts is negative.
        slots = windows.is_filled[:, :, None, None].expand(-1, -1, *rows.shape[1:])
        return torch.zeros_like(slots, dtype=rows.dtype).index_put(places, rows).transpose(1, 2)

    mask = windows.is_filled[:, None, None]
    out = functional.scaled_dot_product_attention(padded(query), padded(key), padded(value), mask)
    return out.transpose(1, 2)[places]


class _HeadNorm(nn.Module):
    def __init__(self, heads: int, channels: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(heads, channels))

    def forward(self, x: Tensor) -> Tensor:
        unit = functional.normalize(x.float(), dim=-1)
        return (unit * self.gamma * math.sqrt(x.shape[-1])).to(x.dtype)


class WindowAttention(SparseModule):
    """Multi-head self-attention by `window_attention`, between two linear layers."""

    def __init__(
        self,
        channels: int,
        num_heads: int,
        window_size: Size | None = 8,
        shift: Size = 0,
        *,
        qkv_bias: bool = True,
        qk_rms_norm: bool = False,
    ) -> None:
        super().__init__()
        if channels % num_heads:
            raise ValueError(f"{channels} channels do not divide into {num_heads} heads")
        self.window_size, self.shift = window_size, shift
        self._head_shape = num_heads, channels // num_heads
        self.to_qkv = nn.Linear(channels, 3 * channels, bias=qkv_bias)
        self.q_rms_norm = _HeadNorm(*self._head_shape) if qk_rms_norm else nn.Identity()
        self.k_rms_norm = _HeadNorm(*self._head_shape) if qk_rms_norm else nn.Identity()
        self.to_out = nn.Linear(channels, channels)

    def forward(self, x: SparseTensor) -> SparseTensor:
        query, key, value = self.to_qkv(x.features).unflatten(1, (3, *self._head_shape)).unbind(1)
        query, key = self.q_rms_norm(query), self.k_rms_norm(key)
        out = window_attention(query, key, value, x, self.window_size, self.shift)
        return x.replace_feature(self.to_out(out.flatten(1)))
