"""Sparse layers in plain PyTorch, for any device. `export` takes them, and each fuses whole."""

from companionforge_rewrite.pytorch.layers.attention import WindowAttention, window_attention
from companionforge_rewrite.pytorch.layers.conv import (
    SparseConv3d,
    SparseInverseConv3d,
    SubMConv3d,
)
from companionforge_rewrite.pytorch.layers.dual_grid import DualGrid
from companionforge_rewrite.pytorch.layers.flexicubes import FlexiCubes, Mesh
from companionforge_rewrite.pytorch.layers.resample import (
    Downsample,
    SparseAvgPool3d,
    SparseMaxPool3d,
    Subdivide,
    Upsample,
)
from companionforge_rewrite.pytorch.layers.tensor import (
    SparseModule,
    SparseSequential,
    SparseTensor,
)

__all__ = [
    "Downsample",
    "DualGrid",
    "FlexiCubes",
    "Mesh",
    "SparseAvgPool3d",
    "SparseConv3d",
    "SparseInverseConv3d",
    "SparseMaxPool3d",
    "SparseModule",
    "SparseSequential",
    "SparseTensor",
    "SubMConv3d",
    "Subdivide",
    "Upsample",
    "WindowAttention",
    "window_attention",
]
