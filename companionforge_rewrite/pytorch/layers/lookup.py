"""Finding rows by key, in memory proportional to the rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.pytorch.layers.checks import refuse_rows, to_test

# A key has 16 bits for each axis. Most grids fit, and so do coords a little below zero.
AXIS = range(-(2**12), 2**16 - 2**12)


def integers(numbers: Any, like: Tensor) -> Tensor:
    return torch.tensor(np.asarray(numbers, np.int64), device=like.device)


def find_rows(keys: Tensor, queries: Tensor) -> Tensor:
    """The first row of `keys` that equals each query, or -1."""
    if statically_known_true(keys.shape[0] == 0):
        return torch.full_like(queries, -1)
    ordered, order = keys.sort(stable=True)
    places = torch.searchsorted(ordered, queries).clamp(max=keys.shape[0] - 1)
    return torch.where(ordered[places] == queries, order[places], -1)


def check_inside(coords: Tensor, spans: Sequence[range]) -> None:
    lower, upper = [span.start for span in spans], [span.stop for span in spans]
    grid = f"the grid from {lower} to below {upper}"
    rows = to_test(coords)
    refuse_rows(
        (rows < integers(lower, rows)) | (rows >= integers(upper, rows)),
        f"each voxel lies inside {grid}",
        lambda row: f"row {row} of coords is {coords[row].tolist()}, outside {grid}",
    )


def _spans(shape: Sequence[int] | None) -> list[range]:
    """The range of each column that a key covers. A longer axis takes its bits from the batch."""
    ends = [size if isinstance(size, int) else 0 for size in shape or (0, 0, 0)]
    axes = [range(AXIS.start, max(AXIS.stop, end)) for end in ends]
    if (items := 2**63 // math.prod(map(len, axes))) < 1:
        raise InputError(f"the spatial_shape {shape} has too many cells for a key of 63 bits")
    return [range(-items, items), *axes]


def rows_at(coords: Tensor, offsets: Any, room: Sequence[int] | None = None) -> Tensor:
    """`[rows, offsets]`: the row of the voxel that lies at each offset from each voxel, or -1.

    `room` is a grid's shape, which keys must cover even if that takes more than 16 bits an axis.
    """
    columns = coords.shape[1]
    spans = _spans(room)[-columns:]
    check_inside(coords, spans)
    strides = np.array([math.prod(map(len, spans[column + 1 :])) for column in range(columns)])
    offsets = np.pad(offsets, ((0, 0), (columns - 3, 0)))
    coords = coords.long()
    keys = (coords * integers(strides, coords)).sum(1) - AXIS.start * int(strides[1:].sum())
    rows = find_rows(keys, keys[:, None] + integers(offsets @ strides, coords))
    # A step past the end of any column but the first would carry into the one before.
    moved = coords[:, None, 1:] + integers(offsets[:, 1:], coords)
    ends = integers([span.stop for span in spans[1:]], coords)
    return torch.where(((moved >= AXIS.start) & (moved < ends)).all(2), rows, -1)
