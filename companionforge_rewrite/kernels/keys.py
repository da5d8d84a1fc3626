"""Turning cells and coordinates into the keys of a neighbour search."""

import math

import numpy as np

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.jit import NO_FAULT, Array, entry

_NO_GRID = [-1]


def grid_keys(cells: Array, grid: Array) -> tuple[Array, int | None]:
    """Each cell's row-major number and the grid's size, or with no grid the cells as they are."""
    shape = grid.tolist()
    if shape == _NO_GRID:
        return cells.ravel(), None
    size = math.prod(shape)
    if min(shape, default=0) < 0 or size >= 2**63:
        raise InputError(f"grid is {shape}, which is not a shape of fewer than 2**63 cells")
    keys = np.empty(len(cells), np.int64)
    if (row := _number_cells(cells, grid, keys)) != NO_FAULT:
        raise InputError(f"row {row} of keys is {cells[row].tolist()}, outside the grid {shape}")
    return keys, size


def wrapped_keys(keys: Array, queries: Array, steps: Array, size: int) -> Array:
    """`keys`, and then each again as counted from the grid's end if any tap is negative."""
    if _all_taps_inside(queries, steps, size):
        return keys
    if (row := _first_stray_query(queries, steps, size)) != NO_FAULT:
        stray = next(key for key in (queries[row] + steps).tolist() if not -size <= key < size)
        raise InputError(f"row {row} of queries reads key {stray}, outside a grid of {size} cells")
    return np.concatenate([keys, keys - size])


@entry
def _number_cells(cells: Array, grid: Array, keys: Array) -> int:
    for row in range(len(cells)):
        key = 0
        for axis, extent in enumerate(grid):
            digit = cells[row, axis]
            if not -extent <= digit < extent:
                return row
            key = key * extent + (digit + extent if digit < 0 else digit)
        keys[row] = key
    return NO_FAULT


@entry
def _all_taps_inside(queries: Array, steps: Array, size: int) -> bool:
    if len(queries) == 0:
        return True
    least = greatest = queries[0]
    for row in range(len(queries)):
        least, greatest = min(least, queries[row]), max(greatest, queries[row])
    inside = True
    for step in steps:
        first, last = np.uint64(least) + np.uint64(step), np.uint64(greatest) + np.uint64(step)
        inside &= bool(first <= last < np.uint64(size))
    return inside


@entry
def _first_stray_query(queries: Array, steps: Array, size: int) -> int:
    for row in range(len(queries)):
        start, stray = np.uint64(queries[row]) + np.uint64(size), False
        for tap in range(len(steps)):
            stray |= bool(start + np.uint64(steps[tap]) >= np.uint64(size) * np.uint64(2))
        if stray:
            return row
    return NO_FAULT


@entry
def first_outside(coords: Array, lower: tuple[int, ...], upper: tuple[int, ...]) -> int:
    for row in range(len(coords)):
        for column in range(len(lower)):
            if not lower[column] <= coords[row, column] < upper[column]:
                return row
    return NO_FAULT


@entry
def box_keys(coords: Array, offsets: Array, columns: Array, keys: Array, steps: Array) -> bool:
    """Number voxels and offsets in a box around all that they reach, `columns[0]` fastest.

    Return False if that box has too many cells. Keys wrap, so the box needs no origin.
    """
    keys[:], steps[:] = 0, 0
    stride, volume = np.uint64(1), 1.0
    for column in columns:
        least = greatest = coords[0, column] if len(coords) else 0
        for row in range(len(coords)):
            least, greatest = min(least, coords[row, column]), max(greatest, coords[row, column])
            keys[row] += np.uint64(np.int64(coords[row, column])) * stride
        reach = 0
        for tap in range(len(offsets)):
            reach = max(reach, abs(offsets[tap, column]))
            steps[tap] += np.uint64(offsets[tap, column]) * stride
        span = np.uint64(np.int64(greatest)) - np.uint64(np.int64(least))
        stride *= span + np.uint64(reach + 1)
        volume *= float(span) + reach + 1
    return volume < 2.0**63
