"""SparseDownsample: each form's way to its groups, and their reduction."""

from typing import NamedTuple

import numpy as np

from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.halves import widen
from companionforge_rewrite.kernels.indices import checked, sort_by_label
from companionforge_rewrite.kernels.jit import NO_FAULT, Array, entry, inline, native
from companionforge_rewrite.kernels.parallel import Threads, parallel_for
from companionforge_rewrite.kernels.simd import (
    LANES,
    add,
    ceil_div,
    divide,
    load,
    maximum_or_nan,
    prefetch_row,
    store,
)
from companionforge_rewrite.kernels.sites import active_sites
from companionforge_rewrite.kernels.sorting import number_groups, sorted_groups
from companionforge_rewrite.kernels.voxels import coarsen

_BLOCK = 512
_AHEAD = 12  # the rows by which prefetching leads
_WIDE = 4 * LANES
_REDUCTIONS = ("sum", "mean", "mean_with_self", "max")
_SUM, _MEAN, _MEAN_WITH_SELF, _MAX = range(len(_REDUCTIONS))


def indexed(call: Call, features: Array, parents: Array, out_rows: Array) -> None:
    output = call.float32_output(0, (int(out_rows), features.shape[1]))
    order, starts = sort_by_label(checked("parents", parents, len(output)), len(output))
    _reduce(call, features, order, starts, output)


def keyed(call: Call, features: Array, keys: Array) -> None:
    parents = call.output(2, (len(keys),))
    order, starts = sorted_groups(keys)
    groups = len(starts) - 1
    _reduce(call, features, order, starts, call.float32_output(0, (groups, features.shape[1])))
    out_keys, counts = call.output(1, (groups, keys.shape[1])), call.output(3, (groups,))
    _describe_groups(keys, order, starts, (out_keys, parents, counts))
    call.count(4, groups)


def coordinate(call: Call, features: Array, coords: Array) -> None:
    cells = coarsen(coords, call.attributes["batch_column"], call.attributes["factor"], (0, 0, 0))
    keyed(call, features, cells)


def strided(call: Call, features: Array, coords: Array, out_shape: Array) -> None:
    sites, rows, order, starts = active_sites(
        coords, call.attributes["kernel"], out_shape, call.attributes
    )
    members, groups = rows[order], len(sites)
    _reduce(call, features, members, starts, call.float32_output(0, (groups, features.shape[1])))
    call.output(1, sites.shape)[:] = sites
    _describe_sites(members, starts, call.output(2, (len(coords),)), call.output(3, (groups,)))
    call.count(4, groups)


@entry
def _describe_sites(members: Array, starts: Array, parents: Array, counts: Array) -> None:
    parents[:] = -1
    for site in range(len(counts)):
        counts[site] = starts[site + 1] - starts[site]
        for place in range(starts[site], starts[site + 1]):
            parents[np.uint64(members[place])] = site


@entry
def _describe_groups(keys: Array, order: Array, starts: Array, outputs: tuple[Array, ...]) -> None:
    out_keys, parents, counts = outputs
    number_groups(order, starts, parents)
    for group in range(len(counts)):
        counts[group] = starts[group + 1] - starts[group]
        for digit in range(keys.shape[1]):
            out_keys[group, digit] = keys[np.uint64(order[starts[group]]), digit]


class _Pool(NamedTuple):
    """Output row `g` reduces the rows `order[starts[g] : starts[g + 1]]`, in that order."""

    features: Array
    order: Array
    starts: Array
    output: Array
    reduction: int
    empty: float


def _reduce(call: Call, features: Array, order: Array, starts: Array, output: Array) -> None:
    reduction = _REDUCTIONS.index(call.attributes["reduction"])
    empty = call.attributes.get("empty", 0.0)
    pool = widen(features, call.threads), order, starts, output, reduction, empty
    _reduce_blocks(call.threads, pool)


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
