"""The dual grid and marching cubes. Each marks what it makes, scans the marks, and then emits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from companionforge_rewrite.kernels.backend import NO_FAULT
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.triton.launching import (
    Kernel,
    block_of,
    items,
    kept,
    load_rows,
    new_fault,
    report,
    row_at,
    store_rows,
)
from companionforge_rewrite.kernels.triton.sorting import number_members, sorted_groups
from companionforge_rewrite.kernels.triton.tensors import Device
from companionforge_rewrite.registry import mesh

RING = tl.constexpr(mesh.RING)


def make_quads(call: Call[Device], rings: Tensor, splits: Tensor, by_edge: bool) -> int:
    flags = call.inputs[0]
    marks, fault = flags.new_empty(flags.numel(), dtype=torch.int8), new_fault(flags)
    layout = {"rows": len(flags), "EDGES": flags.shape[1], "BY_EDGE": by_edge}
    _mark_quads.over(len(marks))(flags, rings, marks, fault, SPLITS=len(splits), **layout)
    if (row := row_at(fault)) == NO_FAULT:
        chosen, corners = kept(marks), splits.shape[1]
        faces = call.output(0, (len(chosen), corners))
        outputs = faces, call.output(1, chosen.shape), call.output(2, chosen.shape)
        _emit_quads.over(len(chosen))(
            flags, rings, splits, chosen, *outputs, corners, block_of(corners), **layout
        )
        call.count(3, len(chosen))
    return row


def weld(call: Call[Device], cases: Tensor, entries: Tensor, lengths: Tensor) -> tuple[int, int]:
    keys, steps = call.inputs[2:]
    slots = entries.shape[1]
    chosen = kept(torch.arange(slots, device=cases.device) < lengths[cases, None])
    faces = call.output(0, chosen.shape)
    corner_keys, edges = chosen.new_empty((len(chosen), 1)), torch.empty_like(chosen)
    _emit_corners.over(len(chosen))(cases, entries, keys, steps, chosen, corner_keys, edges, slots)
    _, groups = sorted_groups(corner_keys, None)
    number_members(groups, faces)
    last_corners = groups.members[groups.starts[1:] - 1]
    call.output(1, last_corners.shape).copy_(chosen[last_corners] // slots)
    call.output(2, last_corners.shape).copy_(edges[last_corners])
    return len(faces), len(last_corners)


@triton.jit
def is_whole(rings: tl.tensor, edge: tl.tensor, is_live: tl.tensor) -> tl.tensor:
    """Whether all the voxels round an edge exist."""
    return tl.min(load_rows(rings, edge, is_live, tl.arange(0, RING), RING), 1) >= 0


@triton.jit
def _edge_at(
    places: tl.tensor, rows: tl.tensor, EDGES: tl.constexpr, BY_EDGE: tl.constexpr
) -> tl.tensor:
    """`row * EDGES + edge` for places in the order of the quads."""
    if BY_EDGE:
        places = places % rows * EDGES + places // rows
    return places


@Kernel
def _mark_quads(
    flags: tl.tensor,
    rings: tl.tensor,
    marks: tl.tensor,
    fault: tl.tensor,
    rows: tl.int64,
    count: tl.int64,
    SPLITS: tl.constexpr,
    EDGES: tl.constexpr,
    BY_EDGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    places, is_live = items(count, BLOCK)
    edge = _edge_at(places, rows, EDGES, BY_EDGE)
    flag = tl.load(flags + edge, is_live, 0)
    report(fault, edge // EDGES, (flag < 0) | (flag > SPLITS))
    tl.store(marks + places, (flag != 0) & is_whole(rings, edge, flag != 0), is_live)


@Kernel
def _emit_quads(
    flags: tl.tensor,
    rings: tl.tensor,
    splits: tl.tensor,
    chosen: tl.tensor,
    faces: tl.tensor,
    voxels: tl.tensor,
    edges: tl.tensor,
    CORNERS: tl.constexpr,
    BLOCK_CORNERS: tl.constexpr,
    rows: tl.int64,
    count: tl.int64,
    EDGES: tl.constexpr,
    BY_EDGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    quads, is_live = items(count, BLOCK)
    edge = _edge_at(tl.load(chosen + quads, is_live, 0), rows, EDGES, BY_EDGE)
    corners = tl.arange(0, BLOCK_CORNERS)
    places = load_rows(splits, tl.load(flags + edge, is_live, 1) - 1, is_live, corners, CORNERS)
    face = tl.load(rings + edge[:, None] * RING + places, is_live[:, None], 0)
    store_rows(faces, quads, is_live, corners, CORNERS, face)
    tl.store(voxels + quads, edge // EDGES, is_live)
    tl.store(edges + quads, edge % EDGES, is_live)


@Kernel
def _emit_corners(
    cases: tl.tensor,
    entries: tl.tensor,
    keys: tl.tensor,
    steps: tl.tensor,
    chosen: tl.tensor,
    corner_keys: tl.tensor,
    edges: tl.tensor,
    SLOTS: tl.constexpr,
    count: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    corners, is_live = items(count, BLOCK)
    place = tl.load(chosen + corners, is_live, 0)
    case = tl.load(cases + place // SLOTS, is_live, 0)
    edge = tl.load(entries + case * SLOTS + place % SLOTS, is_live, 0)
    key = tl.load(keys + place // SLOTS, is_live, 0) + tl.load(steps + edge, is_live, 0)
    tl.store(corner_keys + corners, key, is_live)
    tl.store(edges + corners, edge, is_live)
