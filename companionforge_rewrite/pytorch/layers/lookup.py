"""Finding rows by key, in memory proportional to the rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from companionforge_rewrite.errors import InputError

# A key has 16 bits for each axis. Any grid fits, and so do coords a little below zero.
AXIS = range(-(2**12), 2**16 - 2**12)
BATCH = range(2**15)


def integers(numbers: Any, like: Tensor) -> Tensor:
    return torch.tensor(np.asarray(numbers, np.int64), device=like.device)


def find_rows(keys: Tensor, queries: Tensor) -> Tensor:
    """The row of `keys` that equals each query, or -1."""
    ordered, order = keys.sort()
    if not torch.compiler.is_compiling():
        if len(keys) == 0:
            return torch.full_like(queries, -1)
        if (repeats := ordered[1:] == ordered[:-1]).any():
            first, second = sorted(order[int(repeats.nonzero()[0]) :][:2].tolist())
            raise InputError(f"row {second} of coords repeats the voxel of row {first}")
    places = torch.searchsorted(ordered, queries).clamp(max=keys.shape[0] - 1)
    return torch.where(ordered[places] == queries, order[places], -1)


def check_inside(coords: Tensor, spans: Sequence[range]) -> None:
    """Refuse a voxel outside a grid. An export cannot, but a fused op does."""
    if torch.compiler.is_compiling():
        return
    lower, upper = [span.start for span in spans], [span.stop for span in spans]
    outside = ((coords < integers(lower, coords)) | (coords >= integers(upper, coords))).any(1)
    if outside.any():
        row = int(outside.nonzero()[0])
        raise InputError(
            f"row {row} of coords is {coords[row].tolist()}, outside the grid from {lower} to "
            f"below {upper}"
        )


def rows_at(coords: Tensor, offsets: Any) -> Tensor:
    """`[rows, offsets]`: the row of the voxel that lies at each offset from each voxel, or -1."""
    check_inside(coords, [BATCH, AXIS, AXIS, AXIS][-coords.shape[1] :])
    columns = coords.shape[1]
    strides = len(AXIS) ** np.arange(columns)[::-1]
    offsets = np.pad(offsets, ((0, 0), (columns - 3, 0)))
    coords = coords.long()
    keys = (coords * integers(strides, coords)).sum(1) - AXIS.start * int(strides[1:].sum())
    rows = find_rows(keys, keys[:, None] + integers(offsets @ strides, coords))
    # A step past the end of any column but the first would carry into the one before.
    moved = coords[:, None, 1:] + integers(offsets[:, 1:], coords)
    return torch.where(((moved >= AXIS.start) & (moved < AXIS.stop)).all(2), rows, -1)
