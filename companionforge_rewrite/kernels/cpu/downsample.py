"""The arithmetic of SparseDownsample."""

from typing import NamedTuple

import numpy as np

from companionforge_rewrite.kernels.backend import NO_FAULT, RUN, Groups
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


class _Run(NamedTuple):
    """The rows `order[start:stop]`, whose result goes to row `group` of the output."""

    group: int
    start: int
    stop: int
    divisor: int


def reduce(
    call: Call[Threads], groups: Groups, output: Array, reduction: str, empty: float
) -> None:
    threads, wide = call.context, wide_stand_in(output)
    features = widen(call.inputs[0], threads)
    _reduce_blocks(threads, (features, *groups, wide, _REDUCTIONS.index(reduction), empty))
    narrow(wide, output, threads)


@inline
def _reduce_columns(pool: _Pool, run: _Run, column: int, width: int) -> int:
    """Numba compiles this for each constant `width`."""
    features, order, _, output, reduction, _ = pool
    (group, start, stop, divisor), channels = run, features.shape[1]
    result = load(features, order[np.uint64(start)] * channels + column, width)
    for place in range(start + 1, stop):
        row = load(features, order[np.uint64(place)] * channels + column, width)
        result = maximum_or_nan(result, row) if reduction == _MAX else add(result, row)
    if divisor != 1:
        result = divide(result, divisor)
    store(output, group * channels + column, result)
    return width


@inline
def _reduce_run(pool: _Pool, run: _Run) -> None:
    column, channels = 0, pool.output.shape[1]
    for place in range(run.start, run.stop):
        later = pool.order[np.uint64(min(place + _AHEAD, len(pool.order) - 1))]
        prefetch_row(pool.features, later * channels, channels)
    while column + _WIDE <= channels:
        column += _reduce_columns(pool, run, column, _WIDE)
    while column + LANES <= channels:
        column += _reduce_columns(pool, run, column, LANES)
    while column + 4 <= channels:
        column += _reduce_columns(pool, run, column, 4)
    while column < channels:
        column += _reduce_columns(pool, run, column, 1)


@inline
def _sum_in_runs(pool: _Pool, whole: _Run, totals: Array) -> None:
    group, start, stop, divisor = whole
    for column in range(len(totals)):
        totals[column] = 0
    for first in range(start, stop, RUN):
        _reduce_run(pool, _Run(group, first, min(first + RUN, stop), 1))
        for column in range(len(totals)):
            totals[column] += pool.output[group, column]
    for column in range(len(totals)):
        pool.output[group, column] = totals[column] / divisor


@native
def _reduce_block(block: int, pool: _Pool) -> int:
    groups, channels = pool.output.shape
    is_mean, totals = pool.reduction in (_MEAN, _MEAN_WITH_SELF), np.empty(channels)
    for group in range(block * _BLOCK, min((block + 1) * _BLOCK, groups)):
        start, stop = pool.starts[group], pool.starts[group + 1]
        divisor = stop - start + (pool.reduction == _MEAN_WITH_SELF) if is_mean else 1
        if start == stop:
            for column in range(channels):
                pool.output[group, column] = pool.empty
        elif stop - start <= RUN or pool.reduction == _MAX:
            _reduce_run(pool, _Run(group, start, stop, divisor))
        else:
            _sum_in_runs(pool, _Run(group, start, stop, divisor), totals)
    return NO_FAULT


@entry
def _reduce_blocks(threads: Threads, fields: tuple[Array, Array, Array, Array, int, float]) -> None:
    pool = _Pool(*fields)
    parallel_for(threads, _reduce_block, ceil_div(len(pool.output), _BLOCK), (pool,))
