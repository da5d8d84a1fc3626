"""MeshTopologyExtract's dual marching cubes: a vertex for each patch, a quad for each cut edge."""

from typing import Any

from companionforge_rewrite import cube_cases as cube
from companionforge_rewrite.kernels.backend import Search, Table, Tensor
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.forms.lookups import OWN_KEY, as_table
from companionforge_rewrite.registry.mesh import RING


def dual_marching(call: Call[Any], *inputs: Tensor) -> None:
    cell_keys, corner_keys, inside, touches, strides = inputs
    backend, strides = call.backend, call.backend.on_host(strides)
    steps = cube.CORNERS @ strides
    cells = backend.touched_cells(corner_keys, touches, call.constant(steps))
    corners = as_table(call, Search(corner_keys, cells, call.constant(steps)), inside)
    signs = backend.corner_signs(corners, inside)
    # Only these have vertices, and only these lie round a cut edge or across an ambiguous face.
    (surface,) = backend.arrays.where(call.constant(cube.PATCH_COUNTS)[signs])
    cells, signs = cells[surface], signs[surface]
    cases = _resolved(call, cells, signs, strides)

    counts = call.constant(cube.PATCH_COUNTS)[cases]
    firsts, vertices = counts.cumsum(0) - counts, int(counts.sum())
    rings = _find(call, cells, cells, -steps[cube.RINGS].ravel()).reshape(len(cells), 3, RING)
    call.count(3, backend.patch_quads(call, rings, (signs, cases, firsts)))

    rows = _find(call, cell_keys, cells, OWN_KEY).ravel()
    outputs = call.output(1, (vertices, 4)), call.output(2, (vertices, len(steps)))
    backend.patch_vertices((cells, rows, cases, firsts, counts, surface), corners, outputs)
    call.count(4, vertices)


def _find(call: Call[Any], keys: Tensor, queries: Tensor, steps: Table) -> Tensor:
    return as_table(call, Search(keys, queries, call.constant(steps)))


def _resolved(call: Call[Any], cells: Tensor, signs: Tensor, strides: Table) -> Tensor:
    """The cases, with the opposite one for two cells that share an ambiguous face."""
    (suspects,) = call.backend.arrays.where(call.constant(cube.IS_AMBIGUOUS)[signs])
    keys, cases = cells[suspects], call.backend.arrays.asarray(signs, copy=True)
    across = keys + call.constant(cube.FACING @ strides)[signs[suspects]]
    cases[suspects[_find(call, keys, across, OWN_KEY).ravel() >= 0]] ^= cube.CASES - 1
    return cases
