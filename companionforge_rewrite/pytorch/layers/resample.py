"""Layers that make voxels coarser or finer."""

from __future__ import annotations

import math
import operator

import numpy as np
import torch
from torch import Tensor

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.pytorch.layers.lookup import integers
from companionforge_rewrite.pytorch.layers.tensor import SparseModule, SparseTensor
from companionforge_rewrite.pytorch.layers.voxels import (
    Kernel,
    Pairs,
    Parents,
    Size,
    Voxels,
    triple,
)

_REDUCTIONS = {"sum": "sum", "mean": "mean", "mean_with_self": "mean", "max": "amax"}


def reduce_rows(features: Tensor, groups: Tensor, count: int, reduction: str) -> Tensor:
    """One row for each of `count` groups. That of an empty group is zero."""
    return features.new_zeros(count, features.shape[1]).scatter_reduce(
        0,
        groups[:, None].expand_as(features),
        features,
        _REDUCTIONS[reduction],
        include_self=reduction in ("sum", "mean_with_self"),
    )


def pool(features: Tensor, pairs: Pairs, reduction: str) -> Tensor:
    return reduce_rows(features[pairs.sources], pairs.targets, pairs.coarse.count, reduction)


class _Pool(SparseModule):
    reduction: str

    def __init__(
        self, kernel_size: Size, stride: Size | None = None, padding: Size = 0, dilation: Size = 1
    ) -> None:
        super().__init__()
        stride = kernel_size if stride is None else stride
        self.kernel = Kernel.of(kernel_size, stride, padding, dilation)

    def forward(self, x: SparseTensor) -> SparseTensor:
        pairs = x.voxels.strided(self.kernel)
        return SparseTensor(pool(x.features, pairs, self.reduction), pairs.coarse)


class SparseMaxPool3d(_Pool):
    """The maximum of the voxels under a kernel, at the sites that a SparseConv3d would have."""

    reduction = "max"


class SparseAvgPool3d(_Pool):
    """The mean of the voxels under a kernel, at the sites that a SparseConv3d would have."""

    reduction = "mean"


class Downsample(SparseModule):
    """Reduces the voxels that share `coords // factor`, and sorts the result by its coords.

    `reduction` is `sum`, `mean`, `max`, or TRELLIS's `mean_with_self`, which divides by count + 1.
    """

    def __init__(self, factor: Size = 2, reduction: str = "mean") -> None:
        super().__init__()
        if reduction not in _REDUCTIONS:
            raise ValueError(f"reduction takes one of {', '.join(_REDUCTIONS)}, not {reduction!r}")
        self.factor, self.reduction = triple("factor", factor), reduction

    def forward(self, x: SparseTensor) -> SparseTensor:
        cells = x.coords.long() // x.voxels.by_column(self.factor, 1)
        coords, parents = torch.unique(cells, dim=0, return_inverse=True)
        shape = x.voxels.scaled_shape(lambda size, factor: -(-size // factor), self.factor)
        coarse = Voxels(coords.to(x.coords.dtype), shape)
        coarse.origin = Parents(x.voxels, parents)
        return SparseTensor(reduce_rows(x.features, parents, coarse.count, self.reduction), coarse)


class Upsample(SparseModule):
    """Goes back to the voxels from which a Downsample made these. Each copies its parent."""

    def forward(self, x: SparseTensor) -> SparseTensor:
        parents = x.voxels.origin
        if not isinstance(parents, Parents):
            raise InputError("no Downsample made these voxels")
        return SparseTensor(x.features[parents.rows], parents.fine)


class Subdivide(SparseModule):
    """Splits each voxel into children, with the last axis fastest. Each copies its parent."""

    def __init__(self, factor: Size = 2) -> None:
        super().__init__()
        self.factor = triple("factor", factor)

    def forward(self, x: SparseTensor, keep: Tensor | None = None) -> SparseTensor:
        """`keep`, a boolean `[rows, children]`, drops the children that it does not mark."""
        if keep is not None:
            parents, children = keep.nonzero(as_tuple=True)
            voxels = self._voxels(x, self._corners(x)[parents] + self._offsets(x)[children])
            return SparseTensor(x.features[parents], voxels)
        voxels = x.voxels.shared(
            ("children", self.factor),
            lambda: self._voxels(x, (self._corners(x)[:, None] + self._offsets(x)).flatten(0, 1)),
        )
        copies = x.features[:, None].expand(-1, math.prod(self.factor), -1)
        return SparseTensor(copies.flatten(0, 1), voxels)

    def _corners(self, x: SparseTensor) -> Tensor:
        return x.coords.long() * x.voxels.by_column(self.factor, 1)

    def _offsets(self, x: SparseTensor) -> Tensor:
        offsets = np.argwhere(np.ones((1, *self.factor)))
        return integers(offsets[:, -x.coords.shape[1] :], x.coords)

    def _voxels(self, x: SparseTensor, coords: Tensor) -> Voxels:
        return Voxels(coords.to(x.coords.dtype), x.voxels.scaled_shape(operator.mul, self.factor))
