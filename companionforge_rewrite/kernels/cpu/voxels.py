"""Arithmetic on coords, whose columns are three axes and perhaps a batch item."""

from typing import Any

import numpy as np
from numba.core import cgutils

from companionforge_rewrite.kernels.backend import NO_FAULT, Triple
from companionforge_rewrite.kernels.cpu.jit import Array, entry, inline, intrinsic


@inline
def column_of(axis: int, batch_column: int) -> int:
    return axis + (0 <= batch_column <= axis)


@entry
def first_outside(coords: Array, lower: tuple[int, ...], upper: tuple[int, ...]) -> int:
    for row in range(len(coords)):
        for column in range(len(lower)):
            if not lower[column] <= coords[row, column] < upper[column]:
                return row
    return NO_FAULT


@intrinsic
def _trailing_zeros(_: Any, value: Any) -> Any:
    return value(value), lambda _, builder, __, values: builder.cttz(values[0], cgutils.false_bit)


@inline
def floor_divide(value: Any, divisor: int) -> Any:
    """Most divisors are powers of two, and a shift is several times faster."""
    return value // divisor if divisor & (divisor - 1) else value >> _trailing_zeros(divisor)


@entry
def parents_of(coords: Array, factors: Array, offsets: Array) -> tuple[Array, int]:
    children, columns = offsets.shape
    parents = np.empty((len(coords) // children, columns), np.int64)
    for parent in range(len(parents)):
        for column in range(columns):
            parents[parent, column] = floor_divide(
                coords[parent * children, column], factors[column]
            )
        for child in range(children):
            row, is_stray = np.uint64(parent * children + child), False
            for column in range(columns):
                place, factor = coords[row, column], factors[column]
                is_stray |= floor_divide(place, factor) != parents[parent, column]
                is_stray |= place - parents[parent, column] * factor != offsets[child, column]
            if is_stray:
                return parents, parent * children + child
    return parents, NO_FAULT


@entry
def coarsen(coords: Array, batch_column: int, size: Triple, shift: Triple) -> Array:
    cells = coords.copy()
    for axis in range(3):
        column, divisor = np.uint64(column_of(axis, batch_column)), size[axis]
        for row in range(len(cells)):
            # Storing the sum wraps it in the dtype of the coords.
            cells[row, column] = np.uint64(cells[row, column]) + np.uint64(shift[axis])
            cells[row, column] = floor_divide(cells[row, column], divisor) if divisor else 0
    return cells
