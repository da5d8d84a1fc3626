"""The faces of a dual grid, as TRELLIS.2 and surface nets make them."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from companionforge_rewrite.pytorch.layers.lookup import integers, rows_at
from companionforge_rewrite.pytorch.layers.tensor import SparseModule, SparseTensor

_RINGS = [
    [[0, 0, 0], [0, 0, 1], [0, 1, 1], [0, 1, 0]],
    [[0, 0, 0], [1, 0, 0], [1, 0, 1], [0, 0, 1]],
    [[0, 0, 0], [0, 1, 0], [1, 1, 0], [1, 0, 0]],
]


class DualGrid(SparseModule):
    """Each voxel is a vertex. A flagged edge makes two triangles if its four voxels exist."""

    def forward(self, x: SparseTensor, flags: Tensor) -> Tensor:
        """`flags[row, axis]` marks the edge along that axis at the voxel's highest corner.

        Returns `[faces, 3]` rows of `x`.
        """
        rings = rows_at(x.coords, np.reshape(_RINGS, (-1, 3))).view(-1, 3, 4)
        quads = rings[flags & (rings >= 0).all(2)]
        return quads[:, integers([0, 1, 2, 0, 2, 3], quads)].reshape(-1, 3)
