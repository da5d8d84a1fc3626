"""The micro-kernel: a matrix product whose left and output rows are scattered in memory.

The right matrix is stored as panels, `[columns / PANEL, depth, PANEL]`. A tile of six rows by one
panel stays in registers: 12 of AVX2's 16, or 24 of the 32 that AVX-512 and NEON have.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from companionforge_rewrite.kernels.cpu.jit import Array, inline, native
from companionforge_rewrite.kernels.cpu.simd import (
    CACHE_LINE,
    LANES,
    PREFETCHED,
    REGISTERS,
    add,
    broadcast,
    load,
    multiply_add,
    prefetch,
    store,
    zeros,
)

TILE_ROWS = 6
PANEL = LANES * REGISTERS // 8
_1, _2, _3, _4, _5 = np.arange(1, TILE_ROWS, dtype=np.uint64)  # so that sums stay unsigned


class Rows(NamedTuple):
    """The rows of a matrix, each by its flat offset into `data`."""

    data: Array
    offsets: Array


class Shape(NamedTuple):
    """A product of `[rows, depth]` and `[depth, columns]`. `columns` is a multiple of LANES."""

    rows: int
    depth: int
    columns: int


@inline
def panel_offset(row: int, column: int, depth: int) -> int:
    """Where an element lies in a right matrix of `depth` rows."""
    return (column // PANEL * depth + row) * PANEL + column % PANEL


@inline
def _tile_offsets(offsets: Array, first: int, count: int) -> tuple[int, ...]:
    """A short tile repeats its last row, whose result is then stored more than once."""
    at, last = np.uint64(first), np.uint64(count - 1)
    if first + TILE_ROWS <= count:
        return (
            offsets[at],
            offsets[at + _1],
            offsets[at + _2],
            offsets[at + _3],
            offsets[at + _4],
            offsets[at + _5],
        )
    return (
        offsets[at],
        offsets[min(at + _1, last)],
        offsets[min(at + _2, last)],
        offsets[min(at + _3, last)],
        offsets[min(at + _4, last)],
        offsets[last],
    )


@inline
def _prefetch_tile(left: Rows, first: int, shape: Shape) -> None:
    if first + TILE_ROWS <= shape.rows:
        for line in range(0, min(shape.depth, PREFETCHED), CACHE_LINE):
            for row in range(TILE_ROWS):
                prefetch(left.data, left.offsets[np.uint64(first + row)] + line)


@functools.cache
def _strip(width: int) -> Callable[[Rows, int, Array, Rows, Shape, int, bool], int]:
    """The product for `width` columns, which have to be a constant to stay in registers."""

    def strip(
        left: Rows, step: int, right: Array, out: Rows, shape: Shape, column: int, accumulate: bool
    ) -> int:
        a, c = left.data, out.data[column:]
        panel = panel_offset(0, column, shape.depth)
        for first in range(0, shape.rows, TILE_ROWS):
            a0, a1, a2, a3, a4, a5 = _tile_offsets(left.offsets, first, shape.rows)
            if column == 0 and step == 1:
                _prefetch_tile(left, first + 2 * TILE_ROWS, shape)
            s0 = s1 = s2 = s3 = s4 = s5 = zeros(width)
            for k in range(shape.depth):
                b = load(right, panel + k * PANEL, width)
                s0 = multiply_add(broadcast(a, a0 + k * step, width), b, s0)
                s1 = multiply_add(broadcast(a, a1 + k * step, width), b, s1)
                s2 = multiply_add(broadcast(a, a2 + k * step, width), b, s2)
                s3 = multiply_add(broadcast(a, a3 + k * step, width), b, s3)
                s4 = multiply_add(broadcast(a, a4 + k * step, width), b, s4)
                s5 = multiply_add(broadcast(a, a5 + k * step, width), b, s5)
            c0, c1, c2, c3, c4, c5 = _tile_offsets(out.offsets, first, shape.rows)
            if accumulate:
                s0, s1 = add(s0, load(c, c0, width)), add(s1, load(c, c1, width))
                s2, s3 = add(s2, load(c, c2, width)), add(s3, load(c, c3, width))
                s4, s5 = add(s4, load(c, c4, width)), add(s5, load(c, c5, width))
            store(c, c0, s0)
            store(c, c1, s1)
            store(c, c2, s2)
            store(c, c3, s3)
            store(c, c4, s4)
            store(c, c5, s5)
        return width

    # Symbols are linked by name, and cached kernels from other processes bring their own.
    strip.__qualname__ = f"strip_{width}"
    return native(strip, _nrt=False)


_whole_panel, _half_panel, _one_vector = _strip(PANEL), _strip(PANEL // 2), _strip(LANES)


@inline
def multiply(
    left: Rows, step: int, right: Array, out: Rows, shape: Shape, accumulate: bool
) -> None:
    """Write `left @ right` to `out`, or add it. A left row's elements lie `step` apart."""
    column = 0
    while column < shape.columns:
        if shape.columns - column >= PANEL:
            column += _whole_panel(left, step, right, out, shape, column, accumulate)
        elif shape.columns - column >= PANEL // 2:
            column += _half_panel(left, step, right, out, shape, column, accumulate)
        else:
            column += _one_vector(left, step, right, out, shape, column, accumulate)
