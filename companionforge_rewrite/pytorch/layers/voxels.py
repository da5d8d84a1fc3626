"""A set of voxels, and the index work on it that layers share."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.pytorch.layers.checks import require
from companionforge_rewrite.pytorch.layers.lookup import integers, rows_at

T = TypeVar("T")
Size = int | Sequence[int]
Triple = tuple[int, ...]

_OPEN_AXIS = 50_000  # about the most for which keys leave 16 bits to the batch item


def triple(name: str, size: Size, least: int = 1) -> Triple:
    sizes = tuple(size) if isinstance(size, Sequence) else (size,) * 3
    if len(sizes) != 3 or min(sizes) < least:
        raise ValueError(f"{name} takes one or three integers from {least}, not {size!r}")
    return sizes


@dataclass(frozen=True)
class Kernel:
    """Tap `t` of a site reads the voxel at `site * stride + t * dilation - padding`."""

    size: Triple
    stride: Triple
    padding: Triple
    dilation: Triple

    @classmethod
    def of(cls, size: Size, stride: Size = 1, padding: Size = 0, dilation: Size = 1) -> Kernel:
        return cls(
            triple("kernel_size", size),
            triple("stride", stride),
            triple("padding", padding, least=0),
            triple("dilation", dilation),
        )

    @classmethod
    def centred(cls, size: Size, dilation: Size) -> Kernel:
        sizes = zip(triple("kernel_size", size), triple("dilation", dilation), strict=True)
        return cls.of(size, 1, [k // 2 * d for k, d in sizes], dilation)

    @property
    def offsets(self) -> npt.NDArray[np.int64]:
        return np.argwhere(np.ones(self.size)) * self.dilation - self.padding

    def out_shape(self, shape: Sequence[int]) -> Triple:
        axes = zip(shape, self.size, self.stride, self.padding, self.dilation, strict=True)
        return tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)


class Voxels:
    """`coords` is `[rows, 4]` with the batch item first, or `[rows, 3]` for one item."""

    def __init__(self, coords: Tensor, shape: Sequence[int] | None = None) -> None:
        if coords.ndim != 2 or coords.shape[1] not in (3, 4) or coords.is_floating_point():
            raise InputError(
                f"coords must be integers of shape [rows, 3 or 4], not {coords.dtype} of shape "
                f"{list(coords.shape)}"
            )
        self.coords, self.shape = coords, None if shape is None else tuple(shape)
        self.origin: Pairs | Parents | None = None  # how they were made from finer voxels
        self._shared: dict[Hashable, Any] = {}
        self._seen, self._was_edited = self._state(), False

    def _state(self) -> Tensor | int:
        """A trace cannot read the coords, and an eager run may edit them without counting it."""
        return self.coords._version if torch.compiler.is_exporting() else self.coords.clone()

    @property
    def is_edited(self) -> bool:
        """Whether the coords have been changed in place, which outdates what is shared."""
        if isinstance(self._seen, int):
            return self._seen != self.coords._version
        return not torch.equal(self._seen, self.coords)

    @property
    def count(self) -> int:
        return self.coords.shape[0]

    def by_column(self, spatial: Sequence[int], batch: int) -> Tensor:
        """A number for each column of the coords."""
        return integers([batch, *spatial][-self.coords.shape[1] :], self.coords)

    def scaled_shape(self, scale: Callable[[int, int], int], factor: Triple) -> Triple | None:
        return None if self.shape is None else tuple(map(scale, self.shape, factor))

    def shared(self, key: Hashable, compute: Callable[[], T]) -> T:
        if self.is_edited:
            self._shared, self._seen, self._was_edited = {}, self._state(), True
        known = self._shared.get(key)
        if known is None or (isinstance(known, Voxels) and (known._was_edited or known.is_edited)):
            self._shared[key] = compute()
        return self._shared[key]  # type: ignore[no-any-return]

    def neighbours(self, kernel: Kernel, room: Sequence[int] | None = None) -> Tensor:
        return self.shared(kernel, lambda: rows_at(self.coords, kernel.offsets, room))

    def strided(self, kernel: Kernel) -> Pairs:
        """The sites that some tap reaches, sorted by their coords, and those taps."""
        if self.shape is None:
            raise InputError("a strided layer needs the SparseTensor's spatial_shape")
        shape, coords = kernel.out_shape(self.shape), self.coords.long()
        # Keys need constant strides, also where the grid's size comes from the data.
        room = [_OPEN_AXIS if isinstance(size, torch.SymInt) else size for size in shape]
        is_reached, keys = [], coords[:, :1] if coords.shape[1] == 4 else 0
        for axis, (size, stride) in enumerate(zip(shape, kernel.stride, strict=True)):
            reach = coords[:, axis - 3, None] - integers(kernel.offsets[:, axis], coords)
            is_reached.append((reach >= 0) & _below(reach, size * stride) & (reach % stride == 0))
            keys = keys * room[axis] + reach // stride
        sources, taps = (is_reached[0] & is_reached[1] & is_reached[2]).nonzero(as_tuple=True)
        sites, targets = torch.unique(keys[sources, taps], return_inverse=True)  # type: ignore[index]
        coarse = Voxels(digits_of(sites, room, coords.shape[1]).to(self.coords.dtype), shape)
        coarse.origin = Pairs(kernel, self, coarse, sources, taps, targets)
        return coarse.origin


def _below(reach: Tensor, end: int | torch.SymInt) -> Tensor:
    """`reach < end`, where keys have room for that."""
    if not isinstance(end, torch.SymInt):
        return reach < end
    requirement = f"a spatial_shape that comes from the data is at most {_OPEN_AXIS} along an axis"
    require(end <= _OPEN_AXIS, requirement, lambda: requirement)
    return (reach < end) & (reach < _OPEN_AXIS)


def digits_of(keys: Tensor, shape: Sequence[int], columns: int = 3) -> Tensor:
    """The coords that have these row-major numbers."""
    digits = []
    for size in shape[::-1]:
        digits.append(keys % size)
        keys = keys // size
    return torch.stack([keys, *digits[::-1]][-columns:], 1)


@dataclass(frozen=True)
class Pairs:
    """Tap `taps[p]` of the coarse row `targets[p]` reads the fine row `sources[p]`."""

    kernel: Kernel
    fine: Voxels
    coarse: Voxels
    sources: Tensor
    taps: Tensor
    targets: Tensor


@dataclass(frozen=True)
class Parents:
    """The coarse row of each fine one."""

    fine: Voxels
    rows: Tensor
