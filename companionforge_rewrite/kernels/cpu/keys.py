"""Turning cells and coordinates into 64-bit keys, to search or to sort."""

from typing import Any

import numpy as np

from companionforge_rewrite.kernels.backend import NO_FAULT, Search
from companionforge_rewrite.kernels.cpu.jit import Array, entry, inline

MAX_VOLUME = 2.0**63
_INT64_MAX = 2**63 - 1


def number_cells(cells: Array, grid: Array) -> tuple[Array, int]:
    keys = np.empty(len(cells), np.int64)
    return keys, _number_cells(cells, grid, keys)


def first_stray_query(search: Search, flags: Array | None) -> int:
    if all_taps_inside(search.queries, search.steps, search.period):
        return NO_FAULT
    return _first_stray_query(search.queries, search.steps, search.period, flags)


@entry
def _number_cells(cells: Array, grid: Array, keys: Array) -> int:
    for row in range(len(cells)):
        key = 0
        for axis in range(len(grid)):
            digit, extent = cells[row, axis], grid[axis]
            if not -extent <= digit < extent:
                return row
            key = key * extent + (digit + extent if digit < 0 else digit)
        keys[row] = key
    return NO_FAULT


@entry
def all_taps_inside(queries: Array, steps: Array, size: int) -> bool:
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
def _first_stray_query(queries: Array, steps: Array, size: int, flags: Array | None) -> int:
    taps = len(steps)
    for row in range(len(queries)):
        start, stray = np.uint64(queries[row]) + np.uint64(size), False
        for tap in range(taps):
            if start + np.uint64(steps[tap]) >= np.uint64(size) * np.uint64(2):
                stray |= True if flags is None else flags[row, tap * flags.shape[1] // taps] != 0
        if stray:
            return row
    return NO_FAULT


@inline
def _extend(least: int, greatest: int, digits: Array, column: Any) -> tuple[int, int]:
    for row in range(len(digits)):
        least, greatest = min(least, digits[row, column]), max(greatest, digits[row, column])
    return least, greatest


@inline
def _add_digit(keys: Array, digits: Array, column: Any, least: int, stride: Any) -> None:
    for row in range(len(digits)):
        keys[row] += (np.uint64(np.int64(digits[row, column])) - np.uint64(least)) * stride


@entry
def box_keys(
    coords: Array, origins: Array, offsets: Array, columns: Array
) -> tuple[Array, Array, Array, float]:
    """Number the cells of a box around all that `offsets` reach, with `columns[0]` fastest.

    Return the unsigned keys of the first three arguments, and the box's volume. From MAX_VOLUME on,
    keys of several columns may collide.
    """
    keys, queries = np.zeros(len(coords), np.uint64), np.zeros(len(origins), np.uint64)
    steps = np.zeros(len(offsets), np.uint64)
    stride, volume = np.uint64(1), 1.0
    for column in columns:
        column = np.uint64(column)
        least, greatest = _extend(_INT64_MAX, -_INT64_MAX - 1, coords, column)
        least, greatest = _extend(least, greatest, origins, column)
        _add_digit(keys, coords, column, least, stride)
        _add_digit(queries, origins, column, least, stride)
        reach = 0
        for tap in range(len(offsets)):
            reach = max(reach, abs(offsets[tap, column]))
            steps[tap] += np.uint64(offsets[tap, column]) * stride
        span = np.uint64(greatest) - np.uint64(least)
        stride *= span + np.uint64(reach + 1)
        volume *= float(span) + reach + 1
    return keys, queries, steps, min(volume, 2 * MAX_VOLUME)
