"""SparseConv3D as an implicit GEMM, which gathers its left tiles through a table of neighbours.

A block of output rows visits only the taps that one of them has. Where the products are large, rows
are first sorted by the taps that they have, so that blocks skip more.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from companionforge_rewrite.kernels.backend import (
    MISSING,
    NO_FAULT,
    Epilogue,
    Family,
    Groups,
    Search,
)
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.forms.lookups import empty_table
from companionforge_rewrite.kernels.triton.indices import first_row, wrap_indices
from companionforge_rewrite.kernels.triton.interpreter import loop_end
from companionforge_rewrite.kernels.triton.launching import (
    Kernel,
    block_of,
    items,
    load_rows,
    store_rows,
)
from companionforge_rewrite.kernels.triton.lookup import find
from companionforge_rewrite.kernels.triton.resample import reduce_groups
from companionforge_rewrite.kernels.triton.tensors import Device, uploaded

# A sort costs about as much as this many multiply-adds for each tap.
_WORTH_SORTING = 2**28
_NO_EPILOGUE = Epilogue("none", 0.0, None, False)
_SORTED_TAPS = 31  # those that fit the bits of an int32


def convolve_table(call: Call[Device], table: Tensor, zeros_before: int, length: int) -> int:
    rows = len(call.inputs[0])
    if length == rows:
        fault = first_row(table >= length)
    else:
        table, fault = wrap_indices(table, length)
        table = torch.where(table - zeros_before < rows, table - zeros_before, MISSING)
    if fault == NO_FAULT:
        _convolve(call, table)
    return fault


def convolve_search(call: Call[Device], search: Search, table: Tensor | None) -> int:
    if table is None:
        table = empty_table(call, search)
    if (repeat := find(call, search, table)) == NO_FAULT:
        _convolve(call, table)
    return repeat


def convolve_parents(call: Call[Device], table: Tensor, family: Family) -> None:
    bias, weights = call.inputs[2], call.prepare(_summed_taps, 1, family)
    output = call.output(0, (len(table) * len(weights), len(bias)))
    for child, columns in enumerate(call.constant(family.columns)):
        own = torch.where(columns == MISSING, MISSING, table[:, columns]).contiguous()
        _multiply(call, own, weights[child], bias, output, call.epilogue(), child, len(weights))


def _summed_taps(call: Call[Device], weight: Tensor, family: Family) -> Tensor:
    """`[children, out, slots, in]`."""
    by_tap = weight.flatten(1, 3).float()
    sums = by_tap.new_zeros(
        (len(family.slots), len(weight), family.columns.shape[1], weight.shape[4])
    )
    for (child, tap), slot in np.ndenumerate(family.slots):  # in one order, unlike index_add
        sums[child, :, slot] += by_tap[:, tap]
    return sums.to(weight.dtype)


def convolve_children(call: Call[Device], table: Tensor, family: Family) -> None:
    columns, slots, siblings = map(call.constant, family)
    parents = table[:, columns.gather(1, slots)]
    rows = torch.where(parents == MISSING, MISSING, parents * len(slots) + siblings.int())
    _convolve(call, rows.flatten(0, 1).contiguous())


def convolve_pairs(
    call: Call[Device], sources: Tensor, taps: Tensor, targets: Tensor, out_rows: int
) -> None:
    """A target that has a tap several times takes that many rows of a table, and their sum."""
    weight, bias = call.inputs[1:3]
    tap_count = math.prod(weight.shape[1:4])
    cells, order = (targets * tap_count + taps).sort(stable=True)
    repeats = torch.arange(len(cells), device=cells.device) - torch.searchsorted(cells, cells)
    targets = targets[order]
    depths = cells.new_ones(out_rows).scatter_reduce_(0, targets, repeats + 1, "amax")
    starts = torch.cat([depths.new_zeros(1), depths.cumsum(0)])
    table = cells.new_full((int(starts[-1]), tap_count), MISSING, dtype=torch.int32)
    table[starts[targets] + repeats, taps[order]] = sources[order].int()
    if len(table) == out_rows:
        _convolve(call, table)
        return
    parts, sums = (
        bias.new_empty((n, len(bias)), dtype=torch.float32) for n in (len(table), out_rows)
    )
    _multiply(call, table, weight, None, parts, _NO_EPILOGUE)
    reduce_groups(parts, Groups(torch.arange(len(parts), device=parts.device), starts), sums)
    activation, slope, *_ = call.epilogue()
    _finish_all.over(sums.numel())(sums + bias, call.output(0, sums.shape), slope, activation)


def _convolve(call: Call[Device], table: Tensor) -> None:
    weight, bias = call.inputs[1:3]
    _multiply(call, table, weight, bias, call.output(0, (len(table), len(bias))), call.epilogue())


def _multiply(
    call: Call[Device],
    table: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    output: Tensor,
    epilogue: Epilogue,
    first: int = 0,
    step: int = 1,
) -> None:
    """Row `m` of the table gives row `first + m * step` of the output."""
    features = call.inputs[0]
    (rows, tap_count), in_channels, out_channels = table.shape, features.shape[1], len(weight)
    order = None
    if rows * in_channels * out_channels >= _WORTH_SORTING:
        bits = uploaded([1 << tap for tap in range(min(tap_count, _SORTED_TAPS))], table.device)
        order = ((table[:, :_SORTED_TAPS] >= 0) * bits).sum(1).int().argsort(stable=True)

    # Without tensor cores, a tile's operands take registers too.
    is_plain = features.dtype == torch.float32
    block_rows, block_out = (
        64 if is_plain else 128,
        block_of(out_channels, 16, 64 if is_plain else 128),
    )
    blocks = triton.cdiv(rows, block_rows)
    tap_lists = table.new_empty((blocks, tap_count + 1), dtype=torch.int32)
    _list_taps[blocks,](table, order, tap_lists, rows, tap_count, block_rows)
    _gather_and_multiply[blocks, triton.cdiv(out_channels, block_out)](
        features,
        weight.to(features.dtype),  # repeated rows of features are summed in float32
        bias,
        table,
        order,
        tap_lists,
        output,
        epilogue.residual,
        epilogue.slope,
        rows,
        first,
        STEP=step,
        ACTIVATION=epilogue.activation,
        IS_RESIDUAL_LAST=epilogue.is_residual_last,
        TAPS=tap_count,
        IN=in_channels,
        OUT=out_channels,
        BLOCK_ROWS=block_rows,
        BLOCK_IN=block_of(in_channels, 16, 16 if is_plain else 64),
        BLOCK_OUT=block_out,
        PRECISION=call.context.precision,
        num_warps=8 if block_out == 128 else 4,
    )


@triton.jit
def _targets(order: tl.tensor, rows: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    targets, is_live = items(rows, BLOCK_ROWS)
    if order is not None:
        targets = tl.load(order + targets, is_live, 0)
    return targets, is_live


@Kernel
def _list_taps(
    table: tl.tensor,
    order: tl.tensor,
    tap_lists: tl.tensor,
    rows: tl.int64,
    TAPS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """For each block of rows: how many taps some row has, and then those taps."""
    targets, is_live = _targets(order, rows, BLOCK_ROWS)
    tap_list, count = tap_lists + tl.program_id(0).to(tl.int64) * (TAPS + 1), 0
    for first in range(0, TAPS, 32):
        taps = first + tl.arange(0, 32)
        is_found = is_live[:, None] & (load_rows(table, targets, is_live, taps, TAPS) >= 0)
        used = tl.max(is_found.to(tl.int32), 0) & (taps < TAPS).to(tl.int32)
        tl.store(tap_list + count + tl.cumsum(used, 0), taps, used != 0)
        count += tl.sum(used)
    tl.store(tap_list, count)


@Kernel
def _gather_and_multiply(
    features: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    tap_lists: tl.tensor,
    output: tl.tensor,
    residual: tl.tensor,
    slope: tl.tensor,
    rows: tl.int64,
    first: tl.int64,
    STEP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    IS_RESIDUAL_LAST: tl.constexpr,
    TAPS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    targets, is_live = _targets(order, rows, BLOCK_ROWS)
    outs = tl.program_id(1) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    tap_list = tap_lists + tl.program_id(0).to(tl.int64) * (TAPS + 1)
    slices: tl.constexpr = (IN + BLOCK_IN - 1) // BLOCK_IN + (IN == 0)
    sums = tl.zeros((BLOCK_ROWS, BLOCK_OUT), tl.float32)
    # One flat loop with no branch, which Triton can pipeline.
    for step in range(loop_end(tl.load(tap_list) * slices)):
        tap = tl.load(tap_list + 1 + step // slices)
        ins = step % slices * BLOCK_IN + tl.arange(0, BLOCK_IN)
        sources = tl.load(table + targets * TAPS + tap, is_live, -1)
        left = load_rows(features, sources, sources >= 0, ins, IN)
        right = load_rows(weight, outs * TAPS + tap, outs < OUT, ins, IN)
        sums = tl.dot(left, tl.trans(right), sums, input_precision=PRECISION)
    if bias is not None:
        sums += tl.load(bias + outs, outs < OUT, 0).to(tl.float32)[None, :]
    targets = first + targets * STEP
    if residual is not None and not IS_RESIDUAL_LAST:
        sums += load_rows(residual, targets, is_live, outs, OUT).to(tl.float32)
    sums = _activated(sums, slope, ACTIVATION)
    if IS_RESIDUAL_LAST:
        sums += load_rows(residual, targets, is_live, outs, OUT).to(tl.float32)
    store_rows(output, targets, is_live, outs, OUT, sums)


@triton.jit
def _activated(x: tl.tensor, slope: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    if ACTIVATION == "leaky_relu":
        x = tl.where(x < 0, x * slope, x)
    if ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    return x


@Kernel
def _finish_all(
    sums: tl.tensor,
    output: tl.tensor,
    slope: tl.tensor,
    ACTIVATION: tl.constexpr,
    count: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    places, is_live = items(count, BLOCK)
    tl.store(
        output + places, _activated(tl.load(sums + places, is_live, 0), slope, ACTIVATION), is_live
    )
