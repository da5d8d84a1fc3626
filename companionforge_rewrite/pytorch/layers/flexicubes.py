"""FlexiCubes on sparse cells: dual marching cubes, with weights that move its vertices."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from companionforge_rewrite import cube_cases as cube
from companionforge_rewrite.errors import InputError
from companionforge_rewrite.pytorch.layers.lookup import check_inside, find_rows, integers
from companionforge_rewrite.pytorch.layers.resample import reduce_rows
from companionforge_rewrite.pytorch.layers.voxels import digits_of

_WEIGHT_SCALE = 0.99
_BETA, _ALPHA, _GAMMA = slice(0, 12), slice(12, 20), 20
_SPLITS = [0, 1, 2, 0, 2, 3], [0, 1, 3, 3, 1, 2]


class Mesh(NamedTuple):
    vertices: Tensor
    faces: Tensor
    colours: Tensor | None


class _Topology(NamedTuple):
    """The quads, and each vertex's cell: its key, its row, its corners' rows and its case."""

    quads: Tensor
    keys: Tensor
    rows: Tensor
    corners: Tensor
    cases: Tensor
    patches: Tensor


def _topology(
    cell_keys: Tensor, corner_keys: Tensor, inside: Tensor, touches: Tensor, strides: cube.Table
) -> _Topology:
    """The `dual_marching` form of MeshTopologyExtract, which docs/ops.md defines."""

    def table(numbers: cube.Table) -> Tensor:
        return integers(numbers, cell_keys)

    steps = cube.CORNERS @ strides
    cells = torch.unique((corner_keys[:, None] - table(steps))[touches])
    corners = find_rows(corner_keys, cells[:, None] + table(steps))
    signs = (((corners >= 0) & inside[corners]) * table(2 ** np.arange(8))).sum(1)

    across = find_rows(cells, cells + table(cube.FACING @ strides)[signs])
    is_ambiguous = table(cube.IS_AMBIGUOUS)[signs] > 0
    is_flipped = is_ambiguous & (across >= 0) & is_ambiguous[across]
    cases = torch.where(is_flipped, cube.CASES - 1 - signs, signs)

    counts = table(cube.PATCH_COUNTS)[cases]
    owners, patches = (table(np.arange(cube.MAX_PATCHES)) < counts[:, None]).nonzero(as_tuple=True)

    rings = find_rows(cells, cells[:, None, None] - table(steps[cube.RINGS]))
    quads = (counts.cumsum(0) - counts)[rings]
    quads = quads + table(cube.PATCHES)[cases[rings], table(cube.RING_EDGES)]
    quads = torch.where(signs[:, None, None] % 2 == 1, quads, quads.flip(2))
    is_cut = table(cube.IS_CUT)[signs] > 0
    quads = quads[is_cut & (rings >= 0).all(2)]
    rows = find_rows(cell_keys, cells)
    return _Topology(quads, cells[owners], rows[owners], corners[owners], cases[owners], patches)


class FlexiCubes(nn.Module):
    """Meshes one object in the cube from -0.5 to 0.5, which has `resolution` cells along an axis.

    This is TRELLIS's use of FlexiCubes in eval mode, without its dense grid. A corner takes the
    mean of what its cells give it. Any other corner is outside, and any other cell has weights 0.
    """

    def __init__(self, resolution: int) -> None:
        super().__init__()
        self.resolution = resolution
        # One key spare along each axis keeps a step off the grid from landing on a corner.
        self._shape = (resolution + 2,) * 3
        self._strides = (resolution + 2) ** np.arange(2, -1, -1)

    def forward(
        self,
        coords: Tensor,
        sdf: Tensor,
        deformation: Tensor | None = None,
        weights: Tensor | None = None,
        colours: Tensor | None = None,
    ) -> Mesh:
        """Each cell of `coords [rows, 3]` gives values at its corners, of which x is the fastest.

        - `sdf [rows, 8]` is negative inside.
        - `deformation [rows, 8, 3]` moves a corner by its tanh, in half cells.
        - `weights [rows, 21]` are the logits of beta for 12 edges, alpha for 8 corners, and gamma.
        - `colours [rows, 8, channels]` are logits too.
        """
        deformation = sdf.new_zeros(sdf.shape[0], 8, 3) if deformation is None else deformation
        weights = sdf.new_zeros(sdf.shape[0], _GAMMA + 1) if weights is None else weights
        for name, given, shape in (
            ("coords", coords, (3,)),
            ("sdf", sdf, (8,)),
            ("deformation", deformation, (8, 3)),
            ("weights", weights, (_GAMMA + 1,)),
        ):
            if given.shape[1:] != shape:
                raise InputError(f"{name} is {list(given.shape)}, not [rows, *{list(shape)}]")
        check_inside(coords, [range(self.resolution)] * 3)

        cell_keys = (coords.long() * integers(self._strides, coords)).sum(1)
        given = torch.cat([sdf[..., None], deformation, *([] if colours is None else [colours])], 2)
        keys = cell_keys[:, None] + integers(cube.CORNERS @ self._strides, coords)
        corner_keys, shared = torch.unique(keys.flatten(), return_inverse=True)
        values = reduce_rows(given.flatten(0, 1), shared, corner_keys.shape[0], "mean")

        inside = values[:, 0] < 0
        touches = inside[:, None] & self._has_cells(corner_keys)
        mesh = _topology(cell_keys, corner_keys, inside, touches, self._strides)

        # The last rows stand for the corners and cells that were not given.
        outside = functional.pad(values.new_ones(1, 1), (0, values.shape[1] - 1))
        values, weights = torch.cat([values, outside]), functional.pad(weights, (0, 0, 0, 1))
        weights = weights[mesh.rows]
        shares = _corner_shares(mesh, values[:, 0][mesh.corners], weights)
        squashed = torch.cat([values[:, 1:4].tanh() / 2, values[:, 4:].sigmoid()], 1)
        mixed = (shares[:, None] @ squashed[mesh.corners])[:, 0]
        within = shares @ integers(cube.CORNERS, coords).to(shares.dtype) + mixed[:, :3]
        vertices = (digits_of(mesh.keys, self._shape) + within) / self.resolution - 0.5
        faces = _triangles(mesh.quads, weights[:, _GAMMA])
        return Mesh(vertices, faces, None if colours is None else mixed[:, 3:])

    def _has_cells(self, corner_keys: Tensor) -> Tensor:
        """`[corners, 8]`: whether the cell that has this as its corner `k` is in the grid."""
        x, y, z = (
            torch.stack([position < self.resolution, position > 0], 1)
            for position in digits_of(corner_keys, self._shape).unbind(1)
        )
        return (z[:, :, None, None] & y[:, None, :, None] & x[:, None, None, :]).flatten(1)


def _corner_shares(mesh: _Topology, sdf: Tensor, weights: Tensor) -> Tensor:
    """`[vertices, 8]`: each vertex as a mix of its cell's corners.

    It is the mean, by beta, of the points on its patch's edges where alpha times the sdf is zero.
    """
    scaled = weights[:, :_GAMMA].tanh() * _WEIGHT_SCALE + 1
    is_own = integers(cube.PATCHES, sdf)[mesh.cases] == mesh.patches[:, None]
    beta, distance = scaled[:, _BETA] * is_own, (sdf * scaled[:, _ALPHA]).abs()
    starts, ends = (integers(np.eye(8)[corners], sdf).to(sdf.dtype) for corners in cube.EDGES.T)
    near, far = distance @ starts.T, distance @ ends.T
    along = near / (near + far).clamp(min=torch.finfo(sdf.dtype).tiny)
    return ((beta - beta * along) @ starts + (beta * along) @ ends) / beta.sum(1, keepdim=True)


def _triangles(quads: Tensor, logits: Tensor) -> Tensor:
    """Split each quad along the diagonal whose ends have the greater gamma."""
    gamma = (logits.sigmoid() * _WEIGHT_SCALE + (1 - _WEIGHT_SCALE) / 2)[quads]
    is_first = gamma[:, 0] * gamma[:, 2] > gamma[:, 1] * gamma[:, 3]
    first, second = (quads[:, integers(split, quads)] for split in _SPLITS)
    return torch.where(is_first[:, None], first, second).reshape(-1, 3)
