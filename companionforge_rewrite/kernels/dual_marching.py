"""MeshTopologyExtract's dual marching cubes: a vertex for each patch, a quad for each cut edge."""

import numpy as np

from companionforge_rewrite import cube_cases as cube
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.jit import Array, entry
from companionforge_rewrite.kernels.neighbours import OWN_KEY, Search, as_table
from companionforge_rewrite.kernels.parallel import Threads
from companionforge_rewrite.registry.mesh import RING


def dual_marching(
    call: Call, cell_keys: Array, corner_keys: Array, inside: Array, touches: Array, strides: Array
) -> None:
    threads, steps = call.threads, cube.CORNERS @ strides
    cells = _touched_cells(corner_keys, touches, steps)
    cells.sort()
    cells = cells[: _drop_repeats(cells)]
    corners = _find(threads, corner_keys, cells, steps)
    signs = _signs(corners, inside)
    # Only these have vertices, and only these lie round a cut edge or across an ambiguous face.
    surface = np.flatnonzero(cube.PATCH_COUNTS[signs])
    cells, signs = cells[surface], signs[surface]
    cases = _resolved(threads, cells, signs, strides)

    counts = cube.PATCH_COUNTS[cases]
    firsts = counts.cumsum() - counts
    rings = _find(threads, cells, cells, -steps[cube.RINGS].ravel()).reshape(-1, 3, RING)
    edges = _whole_rings(rings, signs, cube.IS_CUT)
    quads = call.output(0, (len(edges), RING))
    _write_quads(edges, rings, (signs, cases, firsts), (cube.PATCHES, cube.RING_EDGES), quads)

    rows, vertices = _find(threads, cell_keys, cells, OWN_KEY), int(counts.sum())
    outputs = call.output(1, (vertices, 4)), call.output(2, (vertices, len(steps)))
    _write_vertices((cells, cases, counts, surface), rows, corners, outputs)
    call.count(3, len(quads))
    call.count(4, vertices)


def _find(threads: Threads, keys: Array, queries: Array, steps: Array) -> Array:
    unsigned = (array.view(np.uint64) for array in (keys, queries, steps))
    return as_table(Search(*unsigned, "key", keys), threads)  # type: ignore[call-arg,arg-type]


def _resolved(threads: Threads, cells: Array, signs: Array, strides: Array) -> Array:
    """The cases, with the opposite one for two cells that share an ambiguous face."""
    suspects, cases = np.flatnonzero(cube.IS_AMBIGUOUS[signs]), signs.copy()
    keys = cells[suspects]
    across = _find(threads, keys, keys + cube.FACING[signs[suspects]] @ strides, OWN_KEY)
    cases[suspects[across[:, 0] >= 0]] ^= cube.CASES - 1
    return cases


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
def _signs(corners: Array, inside: Array) -> Array:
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
            patches[vertex, 0], patches[vertex, 1] = keys[cell], rows[cell, 0]
            patches[vertex, 2], patches[vertex, 3] = cases[cell], patch
            for corner in range(corners.shape[1]):
                vertex_corners[vertex, corner] = corners[surface[cell], corner]
            vertex += 1
