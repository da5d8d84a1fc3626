"""What each form does with its attributes, and what it refuses, on any back end."""

from collections.abc import Callable

from companionforge_rewrite.kernels.forms import (
    attention,
    conv,
    downsample,
    dual_grid,
    dual_marching,
    marching_cubes,
    subdivide,
    upsample,
)

# Each is called as `kernel(call, *inputs)`, without the inputs that an attribute adds.
KERNELS: dict[tuple[str, str], Callable[..., None]] = {
    ("SparseConv3D", "indexed"): conv.indexed,
    ("SparseConv3D", "pairs"): conv.pairs,
    ("SparseConv3D", "keyed"): conv.keyed,
    ("SparseConv3D", "searched"): conv.searched,
    ("SparseConv3D", "coordinate"): conv.coordinate,
    ("SparseConv3D", "subdivided"): conv.subdivided,
    ("SparseConv3D", "strided"): conv.strided,
    ("SparseConv3D", "inverse"): conv.inverse,
    ("SparseWindowAttention", "indexed"): attention.indexed,
    ("SparseWindowAttention", "keyed"): attention.keyed,
    ("SparseWindowAttention", "coordinate"): attention.coordinate,
    ("SparseDownsample", "indexed"): downsample.indexed,
    ("SparseDownsample", "keyed"): downsample.keyed,
    ("SparseDownsample", "coordinate"): downsample.coordinate,
    ("SparseDownsample", "strided"): downsample.strided,
    ("SparseUpsample", "indexed"): upsample.indexed,
    ("SparseUpsample", "coordinate"): upsample.coordinate,
    ("SparseSubdivide", "coordinate"): subdivide.coordinate,
    ("SparseSubdivide", "masked"): subdivide.masked,
    ("MeshTopologyExtract", "dual_indexed"): dual_grid.indexed,
    ("MeshTopologyExtract", "dual_keyed"): dual_grid.keyed,
    ("MeshTopologyExtract", "dual_coordinate"): dual_grid.coordinate,
    ("MeshTopologyExtract", "case_table"): marching_cubes.case_table,
    ("MeshTopologyExtract", "dual_marching"): dual_marching.dual_marching,
}
