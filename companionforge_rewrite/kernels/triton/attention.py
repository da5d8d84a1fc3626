"""SparseWindowAttention on windows of any length, under a running softmax.

A program takes one head of a block of queries from one window, and reads rows where they lie.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.triton.interpreter import loop_end
from companionforge_rewrite.kernels.triton.launching import (
    Kernel,
    block_of,
    kept,
    load_rows,
    store_rows,
)
from companionforge_rewrite.kernels.triton.tensors import Device

_SPAN = 1024  # the keys that are summed in float32, before float64 takes over
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)  # finite, so a score of -inf weighs 0


def attend(call: Call[Device], firsts: Tensor, scale: float, has_totals: bool) -> Tensor:
    query, key, value = call.inputs[:3]
    (rows, heads, channels), value_channels = query.shape, value.shape[2]
    windows, order = firsts.sort(stable=True)
    starts, stops = (torch.searchsorted(windows, windows, right=right) for right in (False, True))
    span = _SPAN if rows > _SPAN and int((stops - starts).max()) > _SPAN else 0
    # Without tensor cores, a tile's operands take registers too.
    block, widest = (32, 64) if span or query.dtype == torch.float32 else (64, 128)
    blocks = kept((torch.arange(rows, device=starts.device) - starts) % block == 0)
    log_totals: Tensor = query.new_empty((rows * has_totals, heads), dtype=torch.float32)
    block_values = block_of(value_channels, 16, widest)
    _attend[len(blocks) * heads, max(1, triton.cdiv(value_channels, block_values))](
        query,
        key,
        value,
        order,
        blocks,
        starts,
        stops,
        call.output(0, value.shape),
        log_totals if has_totals else None,
        scale,
        SPAN=span,
        HEADS=heads,
        CHANNELS=channels,
        VALUES=value_channels,
        BLOCK=block,
        BLOCK_CHANNELS=block_of(channels, 16, widest),
        BLOCK_VALUES=block_values,
        PRECISION=call.context.precision,
        num_stages=2,
    )
    return log_totals


def find_suspects(call: Call[Device], firsts: Tensor, factor: float, slack: Tensor) -> Tensor:
    bounds = (len(firsts) - firsts.bincount()[firsts]).log()[:, None]  # -inf for a lone window
    if factor and len(firsts):
        query_norms, key_norms = (
            torch.linalg.vector_norm(x, dim=2, dtype=torch.float64) for x in call.inputs[:2]
        )
        bounds = bounds + abs(factor) * query_norms * key_norms.nan_to_num(0, 0).amax(0)
    return slack.isfinite() & (bounds > slack)


@Kernel
def _attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    order: tl.tensor,
    blocks: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    output: tl.tensor,
    log_totals: tl.tensor,
    scale: tl.tensor,
    SPAN: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    VALUES: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A block is a place in `order`, and the window of that place runs from `starts` to `stops`.

    Unless `SPAN` is 0, the sums of that many keys at a time are added up in float64.
    """
    head, first = tl.program_id(0) % HEADS, tl.load(blocks + tl.program_id(0) // HEADS)
    start, stop = tl.load(starts + first), tl.load(stops + first)
    lanes, channels = tl.arange(0, BLOCK), tl.arange(0, BLOCK_CHANNELS)
    columns = tl.program_id(1) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
    is_query = first + lanes < stop
    rows = tl.load(order + first + lanes, is_query, 0) * HEADS + head
    queries = load_rows(query, rows, is_query, channels, CHANNELS)

    peaks, totals = tl.full((BLOCK,), _LOWEST, tl.float32), tl.zeros((BLOCK,), tl.float32)
    sums = tl.zeros((BLOCK, BLOCK_VALUES), tl.float32)
    if SPAN > 0:
        wide_peaks, wide_totals, wide_sums = peaks, totals.to(tl.float64), sums.to(tl.float64)
    for offset in range(0, loop_end((stop - start).to(tl.int32)), BLOCK):
        is_key = start + offset + lanes < stop
        others = tl.load(order + start + offset + lanes, is_key, 0) * HEADS + head
        keys = load_rows(key, others, is_key, channels, CHANNELS)
        scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
        for skipped in range(BLOCK_CHANNELS, CHANNELS, BLOCK_CHANNELS):  # a head wider than a tile
            more = load_rows(query, rows, is_query, skipped + channels, CHANNELS)
            keys = load_rows(key, others, is_key, skipped + channels, CHANNELS)
            scores = tl.dot(more, tl.trans(keys), scores, input_precision=PRECISION)
        scores = tl.where(is_key[None, :], scores * scale, -float("inf"))
        risen = tl.maximum(peaks, tl.max(scores, 1))
        weights, decays = tl.exp(scores - risen[:, None]), tl.exp(peaks - risen)
        peaks, totals = risen, totals * decays + tl.sum(weights, 1)
        values = load_rows(value, others, is_key, columns, VALUES)
        if SPAN > 0:  # so many weights may matter that each is too small for float16
            values = values.to(tl.float32)
        sums = tl.dot(
            weights.to(values.dtype), values, sums * decays[:, None], input_precision=PRECISION
        )
        if SPAN > 0 and ((offset + BLOCK) % SPAN == 0) | (start + offset + BLOCK >= stop):
            decays = tl.exp(wide_peaks - peaks)
            wide_totals = wide_totals * decays + totals
            wide_sums = wide_sums * decays[:, None] + sums
            wide_peaks, totals, sums = peaks, tl.zeros_like(totals), tl.zeros_like(sums)
    if SPAN > 0:
        totals, sums = wide_totals.to(tl.float32), wide_sums.to(tl.float32)
    store_rows(output, rows, is_query, columns, VALUES, sums / totals[:, None])
    if log_totals is not None:
        tl.store(log_totals + rows, peaks + tl.log(totals), is_query)
