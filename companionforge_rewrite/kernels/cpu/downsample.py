"""The arithmetic of SparseDownsample."""

from typing import NamedTuple

import numpy as np

from companionforge_rewrite.kernels.backend import NO_FAULT, Groups
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.cpu.halves import narrow, wide_stand_in, widen
from companionforge_rewrite.kernels.cpu.jit import Array, entry, inline, native
from companionforge_rewrite.kernels.cpu.parallel import Threads, parallel_for
from companionforge_rewrite.kernels.cpu.simd import (
    LANES,
    add,
    ceil_div,
    divide,
    load,
    maximum_or_nan,
    prefetch_row,
    store,
)

_BLOCK = 512
_AHEAD = 12  # the rows by which prefetching leads
_WIDE = 4 * LANES
_REDUCTIONS = ("sum", "mean", "mean_with_self", "max")
_SUM, _MEAN, _MEAN_WITH_SELF, _MAX = range(len(_REDUCTIONS))


class _Pool(NamedTuple):
    """Output row `g` reduces the rows `order[starts[g] : starts[g + 1]]`, in that order."""

    features: Array
    order: Array
    starts: Array
    output: Array
    reduction: int
    empty: float


def reduce(call: Call[Threads], groups: Groups) -> None:
    threads, features = call.context, call.inputs[0]
    output = call.output(0, (len(groups.starts) - 1, features.shape[1]))
    wide, reduction = wide_stand_in(output), _REDUCTIONS.index(call.attributes["reduction"])
    empty = call.attributes.get("empty", 0.0)
    _reduce_blocks(threads, (widen(features, threads), *groups, wide, reduction, empty))
    narrow(wide, output, threads)


@inline
def _reduce_columns(pool: _Pool, group: int, column: int, width: int) -> int:
    """Numba compiles this for each constant `width`."""
    features, order, starts, output, reduction, _ = pool
    start, stop, channels = starts[group], starts[group + 1], features.shape[1]
    result = load(features, order[np.uint64(start)] * channels + column, width)
    for place in range(start + 1, stop):
        row = load(features, order[np.uint64(place)] * channels + column, width)
        result = maximum_or_nan(result, row) if reduction == _MAX else add(result, row)
    if reduction in (_MEAN, _MEAN_WITH_SELF):
        result = divide(result, stop - start + (reduction == _MEAN_WITH_SELF))
    store(output, group * channels + column, result)
    return width


@native
def _reduce_block(block: int, pool: _Pool) -> int:
    groups, channels = pool.output.shape
    for group in range(block * _BLOCK, min((block + 1) * _BLOCK, groups)):
        if pool.starts[group] == pool.starts[group + 1]:
            for column in range(channels):
                pool.output[group, column] = pool.empty
            continue
        for place in range(pool.starts[group], pool.starts[group + 1]):
            later = pool.order[np.uint64(min(place + _AHEAD, len(pool.order) - 1))]
            prefetch_row(pool.features, later * channels, channels)
        column = 0
        while column + _WIDE <= channels:
            column += _reduce_columns(pool, group, column, _WIDE)
        while column + LANES <= channels:
            column += _reduce_columns(pool, group, column, LANES)
        while column + 4 <= channels:
            column += _reduce_columns(pool, group, column, 4)
        while column < channels:
            column += _reduce_columns(pool, group, column, 1)
    return NO_FAULT


@entry
def _reduce_blocks(threads: Threads, fields: tuple[Array, Array, Array, Array, int, float]) -> None:
    pool = _Pool(*fields)
    parallel_for(threads, _reduce_block, ceil_div(len(pool.output), _BLOCK), (pool,))
