"""The arithmetic of SparseConv3D.

A task takes a block of output rows and finds their neighbours, so it needs no whole table.
For each tap it lists the rows that have that neighbour, and multiplies only those.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from companionforge_rewrite.kernels.backend import MISSING, NO_FAULT, RUN, Family, Search
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.cpu.epilogue import Finish, finish_of, finish_row
from companionforge_rewrite.kernels.cpu.halves import narrow, wide_stand_in, widen
from companionforge_rewrite.kernels.cpu.indices import sort_by_label
from companionforge_rewrite.kernels.cpu.jit import Array, entry, inline, native
from companionforge_rewrite.kernels.cpu.matmul import Rows, Shape, multiply
from companionforge_rewrite.kernels.cpu.neighbours import as_keys, find
from companionforge_rewrite.kernels.cpu.pages import Pages, ascending, build_pages, search_pages
from companionforge_rewrite.kernels.cpu.parallel import Threads, parallel_for
from companionforge_rewrite.kernels.cpu.simd import LANES, aligned_zeros, ceil_div, copy, round_up
from companionforge_rewrite.kernels.cpu.voxels import floor_divide
from companionforge_rewrite.kernels.cpu.weights import matrix_size, pack_weights
from companionforge_rewrite.kernels.forms.lookups import empty_table

_WEIGHT_INPUT = 1
_NO_TABLE = np.empty((0, 0), np.int32)


class Layer(NamedTuple):
    """All float32. `weights` is from `pack_weights`."""

    features: Array
    weights: Array
    bias: Array
    output: Array
    finish: Finish


def convolve_table(call: Call[Threads], table: Array, zeros_before: int, length: int) -> int:
    return _run(call, len(table), _convolve_table, table, zeros_before, length)


def convolve_search(call: Call[Threads], search: Search, table: Array | None) -> int:
    if (unsigned := as_keys(search)) is not None:
        kept = _NO_TABLE if table is None else table
        return _run(call, len(search.queries), _convolve_keys, *unsigned, kept)
    if table is None:
        table = empty_table(call, search)
    repeat = find(call, search, table)
    return convolve_table(call, table, 0, len(search.keys)) if repeat == NO_FAULT else repeat


def convolve_parents(call: Call[Threads], table: Array, family: Family) -> None:
    rows = len(table) * len(family.columns)
    _run(call, rows, _convolve_parents, table, family.columns, summed=family)


def convolve_children(call: Call[Threads], table: Array, family: Family) -> None:
    columns = np.take_along_axis(family.columns, family.slots, 1)
    _run(call, len(table) * len(columns), _convolve_children, table, columns, family.siblings)


def convolve_pairs(
    call: Call[Threads], sources: Array, taps: Array, targets: Array, out_rows: int
) -> None:
    tap_count = math.prod(call.inputs[_WEIGHT_INPUT].shape[1:4])
    _run(call, out_rows, _convolve_pairs, sources, taps, targets, tap_count)


def _run(
    call: Call[Threads],
    rows: int,
    kernel: Callable[..., int],
    *indices: Any,
    summed: Family | None = None,
) -> int:
    threads, features, bias = call.context, call.inputs[0], call.inputs[2]
    weights = call.prepare(pack_weights, _WEIGHT_INPUT, summed)
    output = call.output(0, (rows, len(bias)))
    wide = wide_stand_in(output)
    fields = widen(features, threads), weights, widen(bias, threads), wide, *finish_of(call)
    fault = kernel(threads, fields, *indices)
    narrow(wide, output, threads)
    return fault


@native
def _layer(fields: tuple[Any, ...]) -> Layer:
    """Numba takes a plain tuple from Python faster than a named one."""
    features, weights, bias, output, activation, slope, residual, is_last = fields
    return Layer(features, weights, bias, output, Finish(activation, slope, residual, is_last))


@inline
def _block_rows(rows: int) -> int:
    """Enough to fill tiles and reuse a tap's weights, few enough for L2 and to share the work."""
    return min(max(rows // 8, 96), 256)


@inline
def _block_count(rows: int) -> int:
    return ceil_div(rows, _block_rows(rows))


@native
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
    matrix = layer.weights[tap * matrix_size(in_channels, len(layer.bias)) :]
    multiply(sources, 1, matrix, sums, Shape(pairs, in_channels, _width(layer)), True)


@inline
def _finish_block(layer: Layer, first: int, step: int, sums: Rows) -> None:
    for row in range(len(sums.offsets)):
        finish_row(layer.finish, sums.data, row * _width(layer), layer.output, first + row * step)


@native
def _convolve(layer: Layer, first: int, neighbours: Array, step: int, first_matrix: int) -> None:
    """Compute the output rows `first + m * step`. `neighbours[m, t]` is a valid row or MISSING."""
    count, taps = neighbours.shape
    in_channels, width = layer.features.shape[1], _width(layer)
    sources, sums = _start_block(layer, count)
    for tap in range(taps):
        pairs = 0
        for row in range(count):
            # Always write and only sometimes advance, as a branch here would be mispredicted.
            neighbour, pair = neighbours[row, tap], np.uint64(pairs)
            sources.offsets[pair], sums.offsets[pair] = neighbour * in_channels, row * width
            pairs += neighbour != MISSING
        _add_products(layer, first_matrix + tap, sources, sums, pairs)
    _finish_block(layer, first, step, sums)


@inline
def _resolve(entries: Array, rows: int, zeros_before: int, length: int, resolved: Array) -> bool:
    """Turn a table's entries into rows or MISSING, and say whether all were in range."""
    wrap, is_sound = (length if length > rows else 0), True
    for place in range(len(entries)):
        index = entries[place] + (wrap if entries[place] < 0 else 0)
        is_sound &= (index < length) & ((index >= 0) | (wrap == 0))
        index -= zeros_before
        resolved[place] = index if np.uint64(index) < np.uint64(rows) else MISSING
    return is_sound


@native
def _indexed_block(block: int, layer: Layer, table: Array, zeros_before: int, length: int) -> int:
    first, table = _block(table, block)
    neighbours = np.empty(table.shape, np.int32)
    if not _resolve(table.ravel(), len(layer.features), zeros_before, length, neighbours.ravel()):
        for row in range(len(table)):
            if not _resolve(table[row], len(layer.features), zeros_before, length, neighbours[row]):
                return first + row
    _convolve(layer, first, neighbours, 1, 0)
    return NO_FAULT


@entry
def _convolve_table(
    threads: Threads, layer: tuple[Array, ...], table: Array, zeros_before: int, length: int
) -> int:
    arguments = (_layer(layer), table, zeros_before, length)
    fault: int = parallel_for(threads, _indexed_block, _block_count(len(table)), arguments)
    return fault


@native
def _keyed_block(
    block: int, layer: Layer, pages: Pages, queries: Array, steps: Array, order: Array, kept: Array
) -> int:
    first, queries = _block(queries, block)
    neighbours = (
        _block(kept, block)[1] if len(kept) else np.empty((len(queries), len(steps)), np.int32)
    )
    search_pages(pages, queries, steps, order, neighbours)
    _convolve(layer, first, neighbours, 1, 0)
    return NO_FAULT


@entry
def _convolve_keys(
    threads: Threads,
    layer: tuple[Array, ...],
    keys: Array,
    queries: Array,
    steps: Array,
    kept: Array,
) -> int:
    """Return the first row that repeats a key. The keys, queries and steps are unsigned."""
    pages, repeat = build_pages(keys, len(layer[0]), False)
    if repeat == NO_FAULT:
        arguments = (_layer(layer), pages, queries, steps, ascending(steps), kept)
        parallel_for(threads, _keyed_block, _block_count(len(queries)), arguments)
    return repeat


@native
def _parents_block(block: int, layer: Layer, table: Array, columns: Array) -> int:
    first, table = _block(table, block)
    children, slots = columns.shape
    neighbours = np.empty((len(table), slots), np.int32)
    for child in range(children):
        for slot in range(slots):
            column = columns[child, slot]
            for row in range(len(table)):
                neighbours[row, slot] = MISSING if column < 0 else table[row, np.uint64(column)]
        _convolve(layer, first * children + child, neighbours, children, child * slots)
    return NO_FAULT


@entry
def _convolve_parents(
    threads: Threads, layer: tuple[Array, ...], table: Array, columns: Array
) -> int:
    parallel_for(threads, _parents_block, _block_count(len(table)), (_layer(layer), table, columns))
    return NO_FAULT


@native
def _children_block(
    block: int, layer: Layer, table: Array, columns: Array, siblings: Array, size: int
) -> int:
    table, (children, taps) = table[block * size : (block + 1) * size], columns.shape
    neighbours = np.empty((len(table) * children, taps), np.int32)
    for row in range(len(table)):
        for child in range(children):
            for tap in range(taps):
                parent = table[row, np.uint64(columns[child, tap])]
                found = parent * children + siblings[child, tap] if parent >= 0 else MISSING
                neighbours[np.uint64(row * children + child), tap] = found
    _convolve(layer, block * size * children, neighbours, 1, 0)
    return NO_FAULT


@entry
def _convolve_children(
    threads: Threads, layer: tuple[Array, ...], table: Array, columns: Array, siblings: Array
) -> int:
    size = ceil_div(_block_rows(len(table) * len(columns)), len(columns))
    arguments = (_layer(layer), table, columns, siblings, size)
    parallel_for(threads, _children_block, ceil_div(len(table), size), arguments)
    return NO_FAULT


@native
def _bank(sums: Array, banked: Array) -> Array:
    """Move `sums` into float64. `banked` has what was moved before, or is empty."""
    if not len(banked):
        banked = np.zeros(len(sums))
    for place in range(len(sums)):
        banked[place] += sums[place]
        sums[place] = 0
    return banked


@native
def _pairs_block(
    block: int, layer: Layer, reads: Array, targets: Array, order: Array, starts: Array, taps: int
) -> int:
    first, output = _block(layer.output, block)
    in_channels, width = layer.features.shape[1], _width(layer)
    sources, sums = _start_block(layer, len(output))
    listed_in, batch, banked = np.zeros(len(output), np.int64), 0, np.zeros(0)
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
            if batch % RUN == 0:
                banked = _bank(sums.data, banked)
    for place in range(len(banked)):
        sums.data[place] += banked[place]
    _finish_block(layer, first, 1, sums)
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
    layer = _layer(fields)
    size, blocks = _block_rows(len(layer.output)), _block_count(len(layer.output))
    labels = np.empty(len(targets), np.int64)
    for pair in range(len(targets)):
        labels[pair] = floor_divide(targets[pair], size) * tap_count + taps[pair]
    order, starts = sort_by_label(labels, blocks * tap_count)
    parallel_for(threads, _pairs_block, blocks, (layer, sources, targets, order, starts, tap_count))
    return NO_FAULT
