"""The arithmetic of SparseConv3D.

A task takes a block of output rows and finds their neighbours, so no whole table is ever made.
For each tap it lists the rows that have that neighbour, and multiplies only those.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from companionforge_rewrite.kernels.backend import MISSING, NO_FAULT, Search
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.cpu.halves import narrow, wide_stand_in, widen
from companionforge_rewrite.kernels.cpu.indices import sort_by_label
from companionforge_rewrite.kernels.cpu.jit import Array, entry, inline, native
from companionforge_rewrite.kernels.cpu.matmul import PANEL, Rows, Shape, multiply, panel_offset
from companionforge_rewrite.kernels.cpu.neighbours import as_keys, find
from companionforge_rewrite.kernels.cpu.pages import Pages, ascending, build_pages, search_pages
from companionforge_rewrite.kernels.cpu.parallel import Threads, parallel_for
from companionforge_rewrite.kernels.cpu.simd import LANES, aligned_zeros, ceil_div, copy, round_up
from companionforge_rewrite.kernels.cpu.voxels import floor_divide

_WEIGHT_INPUT = 1


class Layer(NamedTuple):
    """All float32. `weights` is from `pack_weights`."""

    features: Array
    weights: Array
    bias: Array
    output: Array


def convolve_table(call: Call[Threads], table: Array, zeros_before: int, length: int) -> int:
    return _run(call, len(table), _convolve_table, table, zeros_before, length)


def convolve_search(call: Call[Threads], search: Search) -> int:
    if (unsigned := as_keys(search)) is not None:
        return _run(call, len(search.queries), _convolve_keys, *unsigned)
    table, repeat = find(call, search)
    return convolve_table(call, table, 0, len(search.keys)) if repeat == NO_FAULT else repeat


def convolve_pairs(
    call: Call[Threads], sources: Array, taps: Array, targets: Array, out_rows: int
) -> None:
    tap_count = math.prod(call.inputs[_WEIGHT_INPUT].shape[1:4])
    _run(call, out_rows, _convolve_pairs, sources, taps, targets, tap_count)


def _run(call: Call[Threads], rows: int, kernel: Callable[..., int], *indices: Any) -> int:
    threads, features, bias = call.context, call.inputs[0], call.inputs[2]
    weights, output = call.prepare(pack_weights, _WEIGHT_INPUT), call.output(0, (rows, len(bias)))
    wide = wide_stand_in(output)
    # The fields of a Layer. Numba takes a plain tuple from Python faster.
    fault = kernel(
        threads, (widen(features, threads), weights, widen(bias, threads), wide), *indices
    )
    narrow(wide, output, threads)
    return fault


def pack_weights(call: Call[Threads], weight: Array) -> Array:
    """`[out, k0, k1, k2, in]` as one right matrix `[in, out]` for each tap, end to end."""
    threads, (out_channels, k0, k1, k2, in_channels) = call.context, weight.shape
    return _pack(threads, widen(weight, threads).reshape(out_channels, k0 * k1 * k2, in_channels))


@inline
def _packed_tap(weights: Array, tap: int, in_channels: int, out_channels: int) -> Array:
    size = in_channels * round_up(out_channels, PANEL)
    return weights[tap * size : (tap + 1) * size]


@native
def _pack_tap(tap: int, weight: Array, weights: Array) -> int:
    out_channels, _, in_channels = weight.shape
    matrix = _packed_tap(weights, tap, in_channels, out_channels)
    for column in range(out_channels):
        for row in range(in_channels):
            matrix[panel_offset(row, column, in_channels)] = weight[column, tap, row]
    return NO_FAULT


@entry
def _pack(threads: Threads, weight: Array) -> Array:
    out_channels, taps, in_channels = weight.shape
    weights = aligned_zeros(taps * in_channels * round_up(out_channels, PANEL))
    parallel_for(threads, _pack_tap, taps, (weight, weights))
    return weights


@inline
def _block_rows(rows: int) -> int:
    """Enough to fill tiles and reuse a tap's weights, few enough for L2 and to share the work."""
    return min(max(rows // 8, 96), 256)


@inline
def _block_count(rows: int) -> int:
    return ceil_div(rows, _block_rows(rows))


@inline
def _block(items: Array, block: int) -> tuple[int, Array]:
    """A block's first row, and its share of `items`, of which each output row has one."""
    rows = _block_rows(len(items))
    return block * rows, items[block * rows : (block + 1) * rows]


@inline
def _width(layer: Layer) -> int:
    return round_up(len(layer.bias), LANES)


@native
def _start_block(layer: Layer, count: int) -> tuple[Rows, Rows]:
    """Room to list `count` pairs of a source row and a sum, and the sums, which start as bias."""
    sums = Rows(aligned_zeros(count * _width(layer)), np.empty(count, np.int64))
    for row in range(count):
        copy(layer.bias, 0, sums.data, row * _width(layer), len(layer.bias), 1.0)
    return Rows(layer.features, np.empty(count, np.int64)), sums


@inline
def _add_products(layer: Layer, tap: int, sources: Rows, sums: Rows, pairs: int) -> None:
    """No sum may be listed twice."""
    in_channels = layer.features.shape[1]
    matrix = _packed_tap(layer.weights, tap, in_channels, len(layer.bias))
    multiply(sources, 1, matrix, sums, Shape(pairs, in_channels, _width(layer)), True)


@native
def _finish_block(layer: Layer, first: int, sums: Rows) -> None:
    channels = len(layer.bias)
    for row in range(len(sums.offsets)):
        copy(sums.data, row * _width(layer), layer.output, (first + row) * channels, channels, 1.0)


@native
def _convolve(layer: Layer, first: int, neighbours: Array) -> None:
    """Compute the output rows from `first` on. `neighbours[t, m]` is a valid row or MISSING."""
    taps, count = neighbours.shape
    in_channels, width = layer.features.shape[1], _width(layer)
    sources, sums = _start_block(layer, count)
    for tap in range(taps):
        pairs = 0
        for row in range(count):
            # Always write and only sometimes advance, as a branch here would be mispredicted.
            neighbour, pair = neighbours[tap, row], np.uint64(pairs)
            sources.offsets[pair], sums.offsets[pair] = neighbour * in_channels, row * width
            pairs += neighbour != MISSING
        _add_products(layer, tap, sources, sums, pairs)
    _finish_block(layer, first, sums)


@native
def _indexed_block(block: int, layer: Layer, table: Array, zeros_before: int, length: int) -> int:
    first, table = _block(table, block)
    rows = len(layer.features)
    count, taps = table.shape
    neighbours = np.empty((taps, count), np.int32)
    for row in range(count):
        for tap in range(taps):
            index = table[row, tap]
            if index >= length or (length > rows and index < -length):
                return first + row
            if length > rows:
                index += (length if index < 0 else 0) - zeros_before
            neighbours[tap, row] = index if 0 <= index < rows else MISSING
    _convolve(layer, first, neighbours)
    return NO_FAULT


@entry
def _convolve_table(
    threads: Threads, layer: tuple[Array, ...], table: Array, zeros_before: int, length: int
) -> int:
    arguments = (Layer(*layer), table, zeros_before, length)
    fault: int = parallel_for(threads, _indexed_block, _block_count(len(table)), arguments)
    return fault


@native
def _keyed_block(
    block: int, layer: Layer, pages: Pages, queries: Array, steps: Array, order: Array
) -> int:
    first, queries = _block(queries, block)
    neighbours = np.empty((len(steps), len(queries)), np.int32)
    search_pages(pages, queries, steps, order, neighbours)
    _convolve(layer, first, neighbours)
    return NO_FAULT


@entry
def _convolve_keys(
    threads: Threads, layer: tuple[Array, ...], keys: Array, queries: Array, steps: Array
) -> int:
    """Return the first row that repeats a key. The keys, queries and steps are unsigned."""
    pages, repeat = build_pages(keys, len(layer[0]))
    if repeat == NO_FAULT:
        arguments = (Layer(*layer), pages, queries, steps, ascending(steps))
        parallel_for(threads, _keyed_block, _block_count(len(queries)), arguments)
    return repeat


@native
def _pairs_block(
    block: int, layer: Layer, reads: Array, targets: Array, order: Array, starts: Array, taps: int
) -> int:
    first, output = _block(layer.output, block)
    in_channels, width = layer.features.shape[1], _width(layer)
    sources, sums = _start_block(layer, len(output))
    listed_in, batch = np.zeros(len(output), np.int64), 0
    for tap in range(taps):
        place, stop = starts[block * taps + tap], starts[block * taps + tap + 1]
        while place < stop:
            # A batch ends before the first target that it has already.
            batch, pairs = batch + 1, 0
            for pair in order[place:stop]:
                row = np.uint64(targets[np.uint64(pair)] - first)
                if listed_in[row] == batch:
                    break
                listed_in[row] = batch
                sources.offsets[pairs] = reads[np.uint64(pair)] * in_channels
                sums.offsets[pairs] = np.int64(row) * width
                pairs += 1
            _add_products(layer, tap, sources, sums, pairs)
            place += pairs
    _finish_block(layer, first, sums)
    return NO_FAULT


@entry
def _convolve_pairs(
    threads: Threads,
    fields: tuple[Array, ...],
    sources: Array,
    taps: Array,
    targets: Array,
    tap_count: int,
) -> int:
    layer = Layer(*fields)
    size, blocks = _block_rows(len(layer.output)), _block_count(len(layer.output))
    labels = np.empty(len(targets), np.int64)
    for pair in range(len(targets)):
        labels[pair] = floor_divide(targets[pair], size) * tap_count + taps[pair]
    order, starts = sort_by_label(labels, blocks * tap_count)
    parallel_for(threads, _pairs_block, blocks, (layer, sources, targets, order, starts, tap_count))
    return NO_FAULT
