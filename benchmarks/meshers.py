"""Meshing in plain PyTorch, and the cells round a sphere to run it on."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
import torch
from layers import keys_of, row_grid
from levels import OnGrid
from torch import Tensor, nn
from torch.nn import functional

from companionforge_rewrite.pytorch import layers

X, Y, Z = torch.eye(4, dtype=torch.long)[1:]
RINGS = torch.stack([torch.stack([0 * u, u, u + v, v]) for u, v in ((Y, Z), (Z, X), (X, Y))])
# The classic numbering: round the bottom face, then round the top one.
CORNERS = np.array([(x, y, z) for z in (0, 1) for x, y in ((0, 0), (1, 0), (1, 1), (0, 1))])
EDGES = [(n + i, n + (i + 1) % 4) for n in (0, 4) for i in range(4)] + [
    (i, i + 4) for i in range(4)
]
CLASSIC = Path(__file__).parents[1] / "testdata" / "mesh" / "marching_cubes" / "dynamo.onnx"


class DualGrid(OnGrid):
    def forward(self, flags: Tensor, coords: Tensor) -> Tensor:
        keys = keys_of(coords, self.side + 1)
        rings = row_grid(keys, self.side + 1)[keys[:, None, None] + keys_of(RINGS, self.side + 1)]
        return rings[flags & (rings >= 0).all(-1)][:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)


class MarchingCubes(OnGrid):
    def __init__(self, side: int) -> None:
        super().__init__(side)
        (table,) = (t for t in onnx.load(CLASSIC).graph.initializer if t.dims == [256, 15])
        ends = np.array([sorted(edge, key=lambda end: CORNERS[end].sum()) for edge in EDGES])
        origins, directions = CORNERS[ends[:, 0]], np.diff(CORNERS[ends], axis=1)[:, 0]
        self.table, self.ends = torch.tensor(onnx.numpy_helper.to_array(table)), torch.tensor(ends)
        self.origins = functional.pad(torch.tensor(origins), (1, 0))
        self.directions, self.axes = (
            torch.tensor(directions).float(),
            torch.tensor(directions.argmax(1)),
        )

    def forward(self, sdf: Tensor, coords: Tensor) -> tuple[Tensor, Tensor]:
        listed = self.table[((sdf < 0).long() * 2 ** torch.arange(8)).sum(1)]
        cells, slots = (listed >= 0).nonzero(as_tuple=True)
        edges = listed[cells, slots]
        starts = coords[cells] + self.origins[edges]
        keys = keys_of(starts, self.side + 1) * 3 + self.axes[edges]
        welded, corners = torch.unique(keys, return_inverse=True)
        near, far = sdf[cells].gather(1, self.ends[edges]).unbind(1)
        points = starts[:, 1:] + self.directions[edges] * (near / (near - far))[:, None]
        vertices = points.new_zeros(welded.shape[0], 3).index_put((corners,), points)
        return vertices, corners.view(-1, 3)


class FlexiCubes(nn.Module):
    def __init__(self, side: int) -> None:
        super().__init__()
        self.mesher = layers.FlexiCubes(side)

    def forward(self, feats: Tensor, coords: Tensor) -> layers.Mesh:
        sdf, deformation, weights, colours = feats.split([8, 24, 21, 48], 1)
        return self.mesher(coords, sdf, deformation.view(-1, 8, 3), weights, colours.view(-1, 8, 6))


def sphere(side: int, radius: float) -> np.ndarray:
    """Signed distances at the points of a dense grid."""
    x, y, z = (axis - side / 2 + 0.3 for axis in np.ogrid[:side, :side, :side])
    return (np.sqrt(x * x + y * y + z * z) - radius).astype(np.float32)


def cut_cells(field: np.ndarray, corners: np.ndarray = CORNERS) -> tuple[np.ndarray, np.ndarray]:
    """The distances at the corners of each cell that the surface cuts, and its coords."""
    near = np.argwhere(abs(field[:-1, :-1, :-1]) < 2)
    sdf = field[tuple((near[:, None] + corners).transpose(2, 0, 1))]
    is_cut = (sdf < 0).any(1) & (sdf >= 0).any(1)
    return np.ascontiguousarray(sdf[is_cut]), np.pad(near[is_cut], ((0, 0), (1, 0))).copy()
