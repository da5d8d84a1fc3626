"""The loops of dual marching cubes."""

import numpy as np

from companionforge_rewrite import cube_cases as cube
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.cpu.jit import Array, entry
from companionforge_rewrite.kernels.cpu.parallel import Threads
from companionforge_rewrite.registry.mesh import RING


def touched_cells(corner_keys: Array, touches: Array, steps: Array) -> Array:
    cells = _touched_cells(corner_keys, touches, steps)
    cells.sort()
    return cells[: _drop_repeats(cells)]


def patch_quads(call: Call[Threads], rings: Array, by_cell: tuple[Array, ...]) -> int:
    edges = _whole_rings(rings, by_cell[0], cube.IS_CUT)
    quads = call.output(0, (len(edges), RING))
    _write_quads(edges, rings, by_cell, (cube.PATCHES, cube.RING_EDGES), quads)
    return len(quads)


def patch_vertices(fields: tuple[Array, ...], corners: Array, outputs: tuple[Array, ...]) -> None:
    keys, rows, cases, _, counts, surface = fields
    _write_vertices((keys, cases, counts, surface), rows, corners, outputs)


@entry
def _touched_cells(corner_keys: Array, touches: Array, steps: Array) -> Array:
    cells, count = np.empty(touches.size + 1, np.int64), np.uint64(0)
    for row in range(len(touches)):
        for corner in range(len(steps)):
            cells[count] = np.uint64(corner_keys[row]) - np.uint64(steps[corner])
            count += np.uint64(touches[row, corner] != 0)
    return cells[:count]


@entry
def _drop_repeats(ordered: Array) -> int:
    count = min(len(ordered), 1)
    for place in range(1, len(ordered)):
        ordered[count] = ordered[place]
        count += ordered[count] != ordered[count - 1]
    return count


@entry
def corner_signs(corners: Array, inside: Array) -> Array:
    signs = np.zeros(len(corners), np.int64)
    for cell in range(len(corners)):
        for corner in range(corners.shape[1]):
            row = corners[cell, corner]
            signs[cell] |= (row >= 0 and inside[row] != 0) << corner
    return signs


@entry
def _whole_rings(rings: Array, signs: Array, is_cut: Array) -> Array:
    """`3 * cell + axis` for each cut edge whose four cells exist."""
    edges, count = np.empty(3 * len(rings) + 1, np.int64), 0
    for cell in range(len(rings)):
        for axis in range(3):
            rows = 0
            for place in range(RING):
                rows |= rings[cell, axis, place]
            edges[count] = 3 * cell + axis
            count += is_cut[signs[cell], axis] & (rows >= 0)
    return edges[:count]


@entry
def _write_quads(
    edges: Array, rings: Array, by_cell: tuple[Array, ...], tables: tuple[Array, ...], quads: Array
) -> None:
    (signs, cases, firsts), (patches, ring_edges) = by_cell, tables
    for quad, edge in enumerate(edges):
        cell, axis = divmod(edge, 3)
        for place in range(RING):
            row = rings[cell, axis, place]
            corner = place if signs[cell] & 1 else RING - 1 - place
            quads[quad, corner] = firsts[row] + patches[cases[row], ring_edges[axis, place]]


@entry
def _write_vertices(
    by_cell: tuple[Array, ...], rows: Array, corners: Array, outputs: tuple[Array, ...]
) -> None:
    (keys, cases, counts, surface), (patches, vertex_corners), vertex = by_cell, outputs, 0
    for cell in range(len(keys)):
        for patch in range(counts[cell]):
            patches[vertex, 0], patches[vertex, 1] = keys[cell], rows[cell]
            patches[vertex, 2], patches[vertex, 3] = cases[cell], patch
            for corner in range(corners.shape[1]):
                vertex_corners[vertex, corner] = corners[surface[cell], corner]
            vertex += 1
