"""Features on voxels, as the layers take and give them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.pytorch.layers.checks import require
from companionforge_rewrite.pytorch.layers.voxels import Voxels


class SparseTensor:
    """One row of `features` for each row of `coords`, which is `(item, x, y, z)` or `(x, y, z)`.

    Strided layers and `dense` need the grid's `spatial_shape`.
    """

    def __init__(
        self, features: Tensor, coords: Tensor | Voxels, spatial_shape: Sequence[int] | None = None
    ) -> None:
        self.features = features
        self.voxels = coords if isinstance(coords, Voxels) else Voxels(coords, spatial_shape)
        require(
            features.shape[0] == self.voxels.count,
            "there is one row of features for each voxel",
            lambda: f"there are {len(features)} features for {self.voxels.count} voxels",
        )

    @property
    def coords(self) -> Tensor:
        return self.voxels.coords

    @property
    def spatial_shape(self) -> Sequence[int] | None:
        return self.voxels.shape

    def replace_feature(self, features: Tensor) -> SparseTensor:
        """Other features on the same voxels, whose neighbours need not be found again."""
        return SparseTensor(features, self.voxels)

    def dense(self, batch_size: int = 1) -> Tensor:
        """`[batch_size, channels, *spatial_shape]`, with zeros where there is no voxel."""
        if self.spatial_shape is None:
            raise InputError("dense needs the SparseTensor's spatial_shape")
        volume = self.features.new_zeros(batch_size, *self.spatial_shape, self.features.shape[1])
        columns = self.coords.long().unbind(1)
        cells = (torch.zeros_like(columns[0]), *columns)[-4:]
        return volume.index_put(cells, self.features).permute(0, 4, 1, 2, 3)


class SparseModule(nn.Module):
    """A module that takes a SparseTensor."""


class SparseSequential(nn.Sequential, SparseModule):
    """A sequence in which any other module than a SparseModule works on the features."""

    def forward(self, x: SparseTensor) -> SparseTensor:
        for module in self:
            is_sparse = isinstance(module, SparseModule)
            x = module(x) if is_sparse else x.replace_feature(module(x.features))
        return x
