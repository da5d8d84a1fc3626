"""The arithmetic of SparseWindowAttention.

A block of a window's queries meets its keys a block at a time, under a running softmax, so memory
does not grow with the window. Scores are held as `[keys, queries]`: each lane is then one query,
the softmax needs no reduction across lanes, and keys are read where they lie.
"""

from typing import NamedTuple

import numpy as np

from companionforge_rewrite.kernels.backend import NO_FAULT, RUN
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.cpu.halves import FLOAT32, narrow, wide_stand_in, widen
from companionforge_rewrite.kernels.cpu.indices import sort_by_label
from companionforge_rewrite.kernels.cpu.jit import Array, entry, inline, native
from companionforge_rewrite.kernels.cpu.matmul import PANEL, Rows, Shape, multiply, panel_offset
from companionforge_rewrite.kernels.cpu.parallel import Threads, parallel_for
from companionforge_rewrite.kernels.cpu.simd import (
    LANES,
    add,
    aligned_zeros,
    ceil_div,
    copy,
    exp,
    load,
    maximum,
    multiply_add,
    round_up,
    store,
    subtract,
    times,
    zeros,
)

_QUERY_BLOCK = 192
_KEY_BLOCK = 96
_SPAN = RUN * _KEY_BLOCK
_TASK_ROWS = 128
_LOWEST = np.finfo(np.float32).min  # finite, so that a score of -inf has the weight 0


class Layer(NamedTuple):
    """All float32. `log_totals[row, head]` is the log of the softmax's denominator."""

    query: Array
    key: Array
    value: Array
    output: Array
    log_totals: Array
    scale: float


class _Scratch(NamedTuple):
    queries: Array  # a right matrix [head channels, queries]
    values: Array  # a right matrix [keys, value channels]
    key_offsets: Array
    scores_by_key: Rows
    scores_by_query: Rows  # the same memory
    pitch: int  # from one key's scores to the next's
    sums: Rows  # [queries, value channels], not yet divided by `totals`
    peaks: Array  # each query's greatest score so far
    totals: Array  # its sum of `exp(score - peak)`
    decays: Array  # the factor on its older terms, since its peak rose


def attend(call: Call[Threads], firsts: Array, scale: float, has_totals: bool) -> Array:
    threads, (query, key, value) = call.context, call.inputs[:3]
    output = call.output(0, value.shape)
    wide, log_totals = (
        wide_stand_in(output),
        np.empty((len(query) * has_totals, query.shape[1]), FLOAT32),
    )
    operands = widen(query, threads), widen(key, threads), widen(value, threads)
    _attend_windows(threads, (*operands, wide, log_totals, scale), firsts)
    narrow(wide, output, threads)
    return log_totals


@native
def _strided(data: Array, count: int, stride: int) -> Rows:
    offsets = np.empty(count, np.int64)
    for row in range(count):
        offsets[row] = row * stride
    return Rows(data, offsets)


@native
def _scratch(layer: Layer, window_rows: int) -> _Scratch:
    head_channels, value_channels = layer.query.shape[2], layer.value.shape[2]
    queries, keys = round_up(min(window_rows, _QUERY_BLOCK), LANES), min(window_rows, _KEY_BLOCK)
    width = round_up(value_channels, LANES)
    pitch = queries + LANES  # off a power of two, whose multiples would share cache sets
    scores = aligned_zeros(keys * pitch)
    return _Scratch(
        aligned_zeros(head_channels * round_up(queries, PANEL)),
        aligned_zeros(keys * round_up(value_channels, PANEL)),
        np.empty(keys, np.int64),
        _strided(scores, keys, pitch),
        _strided(scores, queries, 1),
        pitch,
        _strided(aligned_zeros(queries * width), queries, width),
        aligned_zeros(queries),
        aligned_zeros(queries),
        aligned_zeros(queries),
    )


@inline
def _exponentiate(scratch: _Scratch, keys: int, queries: int) -> None:
    """Turn a block of scores into weights, and bring the running softmax up to date."""
    scores, pitch = scratch.scores_by_key.data, scratch.pitch
    for query in range(0, queries, LANES):
        peak = old_peak = load(scratch.peaks, query, LANES)
        for key in range(keys):
            peak = maximum(load(scores, key * pitch + query, LANES), peak)
        total = zeros(LANES)
        for key in range(keys):
            weight = exp(subtract(load(scores, key * pitch + query, LANES), peak))
            store(scores, key * pitch + query, weight)
            total = add(total, weight)
        decay = exp(subtract(old_peak, peak))
        store(scratch.totals, query, multiply_add(load(scratch.totals, query, LANES), decay, total))
        store(scratch.peaks, query, peak)
        store(scratch.decays, query, decay)


@inline
def _gather_queries(layer: Layer, scratch: _Scratch, rows: Array, head: int) -> None:
    _, heads, channels = layer.query.shape
    for column in range(round_up(len(rows), LANES)):
        scratch.peaks[column] = _LOWEST
    for column, row in enumerate(rows):
        source, target = (row * heads + head) * channels, panel_offset(0, column, channels)
        for channel in range(channels):
            scaled = times(load(layer.query, source + channel, 1), layer.scale)
            store(scratch.queries, target + channel * PANEL, scaled)


@inline
def _gather_keys(layer: Layer, scratch: _Scratch, rows: Array, head: int) -> None:
    _, heads, channels = layer.value.shape
    for i, row in enumerate(rows):
        scratch.key_offsets[i] = (row * heads + head) * layer.key.shape[2]
        for column in range(0, channels, PANEL):
            source = (row * heads + head) * channels + column
            target = panel_offset(i, column, len(rows))
            copy(layer.value, source, scratch.values, target, min(PANEL, channels - column), 1.0)


@native
def _sum_keys(layer: Layer, scratch: _Scratch, count: int, window: Array, head: int) -> None:
    """Set the sums and totals of `count` queries, over these rows. Their peaks only rise."""
    width, sums = round_up(layer.value.shape[2], LANES), scratch.sums
    for query in range(0, count, LANES):
        store(scratch.totals, query, zeros(LANES))
    for first in range(0, len(window), _KEY_BLOCK):
        block = window[first : first + _KEY_BLOCK]
        _gather_keys(layer, scratch, block, head)
        keys = Rows(layer.key, scratch.key_offsets)
        shape = Shape(len(block), layer.key.shape[2], round_up(count, LANES))
        multiply(keys, 1, scratch.queries, scratch.scores_by_key, shape, False)
        _exponentiate(scratch, len(block), count)
        if first:
            for i in range(count):
                copy(sums.data, i * width, sums.data, i * width, width, scratch.decays[i])
        shape = Shape(count, len(block), width)
        multiply(scratch.scores_by_query, scratch.pitch, scratch.values, sums, shape, first > 0)


@native
def _sum_spans(layer: Layer, scratch: _Scratch, count: int, window: Array, head: int) -> None:
    """The same for a long window, whose spans are added up in float64."""
    width, sums = round_up(layer.value.shape[2], LANES), scratch.sums.data
    wide_sums, wide_totals, peaks = np.zeros(count * width), np.zeros(count), np.zeros(count)
    for first in range(0, len(window), _SPAN):
        _sum_keys(layer, scratch, count, window[first : first + _SPAN], head)
        for i in range(count):
            decay = np.exp(peaks[i] - scratch.peaks[i]) if first else 0.0
            peaks[i], wide_totals[i] = scratch.peaks[i], wide_totals[i] * decay + scratch.totals[i]
            for place in range(i * width, (i + 1) * width):
                wide_sums[place] = wide_sums[place] * decay + sums[place]
    for i in range(count):
        scratch.totals[i] = wide_totals[i]
    for place in range(count * width):
        sums[place] = wide_sums[place]


@native
def _attend(layer: Layer, scratch: _Scratch, rows: Array, window: Array, head: int) -> None:
    """Compute one head of `rows`, which are among the rows of `window`."""
    _, heads, channels = layer.value.shape
    width, sums = round_up(channels, LANES), scratch.sums
    _gather_queries(layer, scratch, rows, head)
    if len(window) <= _SPAN:
        _sum_keys(layer, scratch, len(rows), window, head)
    else:
        _sum_spans(layer, scratch, len(rows), window, head)
    for i, row in enumerate(rows):
        total, target = scratch.totals[i], (row * heads + head) * channels
        copy(sums.data, i * width, layer.output, target, channels, np.float32(1) / total)
        if len(layer.log_totals):
            layer.log_totals[row, head] = scratch.peaks[i] + np.log(total)


@native
def _task(task: int, layer: Layer, order: Array, blocks: Array, bounds: Array) -> int:
    blocks = blocks[bounds[task] : bounds[task + 1]]
    largest = 0
    for i in range(len(blocks)):
        largest = max(largest, blocks[i, 3] - blocks[i, 2])
    scratch = _scratch(layer, largest)
    for i in range(len(blocks)):
        rows, window = order[blocks[i, 0] : blocks[i, 1]], order[blocks[i, 2] : blocks[i, 3]]
        for head in range(layer.query.shape[1]):
            _attend(layer, scratch, rows, window, head)
    return NO_FAULT


@entry
def _attend_windows(
    threads: Threads, layer: tuple[Array, Array, Array, Array, Array, float], firsts: Array
) -> None:
    order, starts = sort_by_label(firsts, len(firsts))
    # A block is a range of queries and the range of their window. A task takes a run of blocks.
    blocks = np.empty((len(starts) + len(order) // _QUERY_BLOCK, 4), np.int64)
    bounds = np.zeros(ceil_div(len(order), _TASK_ROWS) + 1, np.int64)
    count = tasks = assigned = 0
    for group in range(len(starts) - 1):
        start, stop = starts[group], starts[group + 1]
        for first in range(start, stop, _QUERY_BLOCK):
            last = min(first + _QUERY_BLOCK, stop)
            blocks[count, 0], blocks[count, 1] = first, last
            blocks[count, 2], blocks[count, 3] = start, stop
            count += 1
            if last - assigned >= _TASK_ROWS or last == len(order):
                tasks, assigned = tasks + 1, last
                bounds[tasks] = count
    parallel_for(threads, _task, tasks, (Layer(*layer), order, blocks, bounds))
