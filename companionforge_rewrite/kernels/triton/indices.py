"""Checks and arithmetic on indices, which are too light to need kernels of their own."""

import torch
from torch import Tensor

from companionforge_rewrite.kernels.backend import NO_FAULT, Search, Triple
from companionforge_rewrite.kernels.forms.geometry import as_columns
from companionforge_rewrite.kernels.triton.tensors import uploaded


def first_row(is_bad: Tensor) -> int:
    return int(is_bad.nonzero()[0, 0]) if is_bad.any() else NO_FAULT


def wrap_indices(indices: Tensor, length: int | Tensor) -> tuple[Tensor, int]:
    indices = indices.long()
    wrapped = torch.where(indices < 0, indices + length, indices)
    return wrapped, first_row((wrapped < 0) | (wrapped >= length))


def first_outside(coords: Tensor, lower: Triple, upper: Triple) -> int:
    least, ends = uploaded((lower, upper), coords.device)
    return first_row((coords < least) | (coords >= ends))


def coarsen(coords: Tensor, batch_column: int, size: Triple, shift: Triple) -> Tensor:
    sizes = as_columns(size, batch_column, 1)
    if any(shift):  # the sum wraps in the dtype of the coords
        coords = (coords + uploaded(as_columns(shift, batch_column), coords.device)).to(
            coords.dtype
        )
    cells = coords // uploaded(sizes.clip(min=1), coords.device)
    return cells if all(size) else cells * uploaded(sizes != 0, coords.device)


def parents_of(coords: Tensor, factors: Tensor, offsets: Tensor) -> tuple[Tensor, int]:
    families = coords.view(-1, *offsets.shape)
    cells = families // factors
    is_stray = (cells != cells[:, :1]) | (families % factors != offsets)
    return cells[:, 0].contiguous(), first_row(is_stray.flatten(0, 1))


def number_cells(cells: Tensor, grid: Tensor) -> tuple[Tensor, int]:
    digits, fault = wrap_indices(cells, grid)
    strides = grid.flip(0).cumprod(0).flip(0) // grid.clamp(min=1)
    return (digits * strides).sum(1), fault


def first_stray_query(search: Search, flags: Tensor | None) -> int:
    reads = search.queries[:, None] + search.steps
    strays = (reads < -search.period) | (reads >= search.period)
    if flags is not None and strays.numel():
        strays = strays.view(*flags.shape, -1) & (flags != 0)[:, :, None]
    return first_row(strays)
