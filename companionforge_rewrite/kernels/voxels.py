"""Arithmetic on coords, whose columns are three axes and perhaps a batch item."""

import functools
from typing import Any

import numpy as np
from numba.core import cgutils

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.jit import NO_FAULT, Array, entry, inline, intrinsic
from companionforge_rewrite.registry.spec import Attributes

Triple = tuple[int, ...]


@inline
def column_of(axis: int, batch_column: int) -> int:
    return axis + (0 <= batch_column <= axis)


@functools.lru_cache
def as_columns(triples: tuple[int, ...], batch_column: int, batch_value: int = 0) -> Array:
    """One triple after another, as rows of coords."""
    rows = np.array(triples, np.int64).reshape(-1, 3)
    return rows if batch_column < 0 else np.insert(rows, batch_column, batch_value, axis=1)


def check_limits(name: str, coords: Array, attributes: Attributes) -> None:
    lower, upper = attributes["lower"], attributes["upper"]
    if lower is not None and (row := first_outside(coords, lower, upper)) != NO_FAULT:
        raise InputError(
            f"row {row} of {name} is {coords[row].tolist()}, outside the grid from "
            f"lower={list(lower)} to upper={list(upper)}"
        )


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
def coarsen(coords: Array, batch_column: int, size: Triple, shift: Triple) -> Array:
    """`floor((position + shift) / size)`, or 0 along an axis whose size is 0."""
    cells = coords.copy()
    for axis in range(3):
        column, divisor = np.uint64(column_of(axis, batch_column)), size[axis]
        for row in range(len(cells)):
            # Storing the sum wraps it in the dtype of the coords.
            cells[row, column] = np.uint64(cells[row, column]) + np.uint64(shift[axis])
            cells[row, column] = floor_divide(cells[row, column], divisor) if divisor else 0
    return cells
