"""The kernels of dual marching cubes."""

import torch
import triton.language as tl
from torch import Tensor

from companionforge_rewrite import cube_cases as cube
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.triton.launching import (
    Kernel,
    items,
    kept,
    load_rows,
    store_rows,
)
from companionforge_rewrite.kernels.triton.meshes import RING, is_whole
from companionforge_rewrite.kernels.triton.tensors import Device

_AXES, _CORNERS, _EDGES = (tl.constexpr(n) for n in (3, len(cube.CORNERS), len(cube.EDGES)))
_PATCHES, _FIELDS = tl.constexpr(cube.MAX_PATCHES), tl.constexpr(4)


def touched_cells(corner_keys: Tensor, touches: Tensor, steps: Tensor) -> Tensor:
    cells: Tensor = (corner_keys[:, None] - steps)[touches != 0].unique()
    return cells


def corner_signs(corners: Tensor, inside: Tensor) -> Tensor:
    signs = corners.new_empty(len(corners), dtype=torch.int64)
    _read_signs.over(len(signs))(corners, inside, signs)
    return signs


def patch_quads(call: Call[Device], rings: Tensor, by_cell: tuple[Tensor, ...]) -> int:
    marks = rings.new_empty(rings.shape[:2], dtype=torch.int8)
    _mark_cut_edges.over(marks.numel())(rings, by_cell[0], call.constant(cube.IS_CUT), marks)
    edges, tables = kept(marks), map(call.constant, (cube.PATCHES, cube.RING_EDGES))
    quads = call.output(0, (len(edges), rings.shape[2]))
    _emit_patch_quads.over(len(edges))(rings, edges, *by_cell, *tables, quads)
    return len(edges)


def patch_vertices(
    fields: tuple[Tensor, ...], corners: Tensor, outputs: tuple[Tensor, ...]
) -> None:
    _emit_vertices.over(len(fields[0]) * cube.MAX_PATCHES)(*fields, corners, *outputs)


@Kernel
def _read_signs(
    corners: tl.tensor, inside: tl.tensor, signs: tl.tensor, count: tl.int64, BLOCK: tl.constexpr
) -> None:
    cells, is_live = items(count, BLOCK)
    bits = tl.arange(0, _CORNERS)
    rows = load_rows(corners, cells, is_live, bits, _CORNERS)
    is_inside = tl.load(inside + rows, is_live[:, None] & (rows >= 0), 0) != 0
    tl.store(signs + cells, tl.sum(is_inside.to(tl.int32) << bits[None, :], 1), is_live)


@Kernel
def _mark_cut_edges(
    rings: tl.tensor,
    signs: tl.tensor,
    is_cut: tl.tensor,
    marks: tl.tensor,
    count: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    edges, is_live = items(count, BLOCK)
    sign = tl.load(signs + edges // _AXES, is_live, 0)
    is_wanted = tl.load(is_cut + sign * _AXES + edges % _AXES, is_live, 0) != 0
    tl.store(marks + edges, is_wanted & is_whole(rings, edges, is_wanted), is_live)


@Kernel
def _emit_patch_quads(
    rings: tl.tensor,
    edges: tl.tensor,
    signs: tl.tensor,
    cases: tl.tensor,
    firsts: tl.tensor,
    patches: tl.tensor,
    ring_edges: tl.tensor,
    quads: tl.tensor,
    count: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    targets, is_live = items(count, BLOCK)
    edge, corners = tl.load(edges + targets, is_live, 0)[:, None], tl.arange(0, RING)
    is_forward = tl.load(signs + edge // _AXES) % 2 != 0
    places = tl.where(is_forward, corners[None, :], RING - 1 - corners[None, :])
    cells = tl.load(rings + edge * RING + places, is_live[:, None], 0)
    own_edge = tl.load(ring_edges + edge % _AXES * RING + places)
    patch = tl.load(patches + tl.load(cases + cells) * _EDGES + own_edge)
    store_rows(quads, targets, is_live, corners, RING, tl.load(firsts + cells) + patch)


@Kernel
def _emit_vertices(
    keys: tl.tensor,
    rows: tl.tensor,
    cases: tl.tensor,
    firsts: tl.tensor,
    counts: tl.tensor,
    corner_rows: tl.tensor,
    corners: tl.tensor,
    patches: tl.tensor,
    vertex_corners: tl.tensor,
    count: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    places, is_live = items(count, BLOCK)
    cell, patch, bits = places // _PATCHES, places % _PATCHES, tl.arange(0, _CORNERS)
    is_live &= patch < tl.load(counts + cell, is_live, 0)
    vertex = tl.load(firsts + cell, is_live, 0) + patch
    fields = patches + vertex * _FIELDS
    tl.store(fields, tl.load(keys + cell, is_live), is_live)
    tl.store(fields + 1, tl.load(rows + cell, is_live), is_live)
    tl.store(fields + 2, tl.load(cases + cell, is_live), is_live)
    tl.store(fields + 3, patch, is_live)
    found = load_rows(corners, tl.load(corner_rows + cell, is_live, 0), is_live, bits, _CORNERS)
    store_rows(vertex_corners, vertex, is_live, bits, _CORNERS, found)
