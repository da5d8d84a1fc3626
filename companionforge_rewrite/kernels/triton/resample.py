"""Reducing groups of rows, and copying rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from companionforge_rewrite.kernels.backend import MISSING, RUN, Groups
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.triton.interpreter import loop_end
from companionforge_rewrite.kernels.triton.launching import (
    Kernel,
    block_of,
    items,
    kept,
    load_rows,
    store_rows,
)
from companionforge_rewrite.kernels.triton.tensors import Device

_TILE = 2048
_RUN = tl.constexpr(RUN)
_BITS = {2: torch.int16, 4: torch.int32}


def _tiling(output: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid for a kernel that fills a matrix, and its arguments that say so."""
    rows, channels = output.shape
    width = block_of(channels, 4, 128)
    grid = triton.cdiv(rows, _TILE // width), triton.cdiv(channels, width)
    return grid, {"rows": rows, "CHANNELS": channels, "BLOCK": _TILE // width, "WIDTH": width}


def reduce(
    call: Call[Device], groups: Groups, output: Tensor, reduction: str, empty: float
) -> None:
    reduce_groups(call.inputs[0], groups, output, reduction, empty)


def reduce_groups(
    features: Tensor, groups: Groups, output: Tensor, reduction: str = "sum", empty: float = 0.0
) -> None:
    grid, tiling = _tiling(output)
    _reduce[grid](features, *groups, output, empty, REDUCTION=reduction, **tiling)


def gather(call: Call[Device], parents: Tensor, stand_in: int) -> None:
    features = call.inputs[0]
    output, bits = call.output(0, (len(parents), features.shape[1])), _BITS[features.itemsize]
    grid, tiling = _tiling(output)
    _gather[grid](features.view(bits), parents, output.view(bits), stand_in, **tiling)


def subdivide(call: Call[Device], keep: Tensor | None, factors: Tensor, offsets: Tensor) -> int:
    features, coords = call.inputs[:2]
    chosen = None if keep is None else kept(keep)
    total = len(coords) * len(offsets) if chosen is None else len(chosen)
    call.check_size((total, features.shape[1]))
    parents, out_coords = offsets.new_empty(total), call.output(1, (total, coords.shape[1]))
    _place_children.over(total)(
        coords, factors, offsets, chosen, parents, out_coords, *offsets.shape
    )
    gather(call, parents, MISSING)
    return total


@triton.jit
def _reduce_run(
    features: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    steps: tl.tensor,
    columns: tl.tensor,
    REDUCTION: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """For each group, the first `steps` of the `counts` rows that are listed from `members` on."""
    start = -float("inf") if REDUCTION == "max" else 0
    result = tl.full((counts.shape[0], columns.shape[0]), start, tl.float32)
    for place in range(loop_end(steps)):
        is_left = place < counts
        member = tl.load(members + place, is_left, 0)
        row = load_rows(features, member, is_left, columns, CHANNELS).to(tl.float32)
        if REDUCTION == "max":
            result = tl.where(is_left[:, None] & ((row > result) | (row != row)), row, result)
        else:
            result += row
    return result


@Kernel
def _reduce(
    features: tl.tensor,
    members: tl.tensor,
    starts: tl.tensor,
    output: tl.tensor,
    empty: tl.tensor,
    rows: tl.int64,
    REDUCTION: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each group's rows are taken in order, so a sum has the bits of the CPU's."""
    groups, is_live = items(rows, BLOCK)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    start = tl.load(starts + groups, is_live, 0)
    counts = (tl.load(starts + groups + 1, is_live, 0) - start).to(tl.int32)
    most, divisors = tl.max(counts), counts[:, None] + (REDUCTION == "mean_with_self")
    if REDUCTION == "max" or most <= _RUN:
        result = _reduce_run(features, members + start, counts, most, columns, REDUCTION, CHANNELS)
        if REDUCTION == "mean" or REDUCTION == "mean_with_self":
            result = tl.div_rn(result, divisors.to(tl.float32))
    else:
        totals = tl.zeros((BLOCK, WIDTH), tl.float64)
        for first in range(0, loop_end(most), _RUN):
            run, steps = members + start + first, tl.minimum(most - first, _RUN)
            totals += _reduce_run(features, run, counts - first, steps, columns, "sum", CHANNELS)
        result = (totals if REDUCTION == "sum" else totals / divisors).to(tl.float32)
    result = tl.where(counts[:, None] == 0, empty, result)
    store_rows(output, groups, is_live, columns, CHANNELS, result)


@Kernel
def _gather(
    features: tl.tensor,
    parents: tl.tensor,
    output: tl.tensor,
    stand_in: tl.int64,
    rows: tl.int64,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    targets, is_live = items(rows, BLOCK)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    parent = tl.load(parents + targets, is_live, 0)
    parent = tl.where(parent < 0, stand_in, parent)
    copies = load_rows(features, parent, is_live & (parent >= 0), columns, CHANNELS)
    store_rows(output, targets, is_live, columns, CHANNELS, copies)


@Kernel
def _place_children(
    coords: tl.tensor,
    factors: tl.tensor,
    offsets: tl.tensor,
    chosen: tl.tensor,
    parents: tl.tensor,
    out_coords: tl.tensor,
    CHILDREN: tl.constexpr,
    COLUMNS: tl.constexpr,
    count: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    targets, is_live = items(count, BLOCK)
    child, columns = targets, tl.arange(0, 4)
    if chosen is not None:
        child = tl.load(chosen + targets, is_live, 0)
    voxels = load_rows(coords, child // CHILDREN, is_live, columns, COLUMNS).to(tl.int64)
    voxels *= tl.load(factors + columns, columns < COLUMNS, 0)[None, :]
    voxels += load_rows(offsets, child % CHILDREN, is_live, columns, COLUMNS)
    store_rows(out_coords, targets, is_live, columns, COLUMNS, voxels)
    tl.store(parents + targets, child // CHILDREN, is_live)
