"""Making the strided and inverse forms, once their sites are proven."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError, check_shape, ops
from companionforge_rewrite.analysis import Glue
from companionforge_rewrite.analysis.terms import Var

from ..lookup.cells import spatial
from ..lookup.grid import Box, limits, overlap
from ..lookup.offsets import Offset
from ..lookup.strides import SPAN, Striding
from .kernel import Kernel, kernel_weight

Layer = tuple[ir.Value, ir.Value, ir.Value]


def _geometry(
    striding: Striding, offsets: Sequence[Offset], voxels: Box
) -> tuple[Kernel, dict[str, Any]]:
    unchecked = [column for column, span in enumerate(striding.box) if span == SPAN]
    if len(unchecked) != len(striding.box) - 3:
        raise MatchFailureError("the output grid is not bounded along exactly three columns")
    kernel = Kernel.of(offsets, *unchecked)
    stride = spatial(striding.stride, kernel.attributes["batch_column"])
    return kernel, kernel.attributes | limits(tuple(overlap(span, SPAN) for span in voxels)) | {
        "stride": stride
    }


def fuse_at_sites(
    glue: Glue,
    features: ir.Value,
    striding: Striding,
    offsets: Sequence[Offset],
    voxels: Box,
    row: Var,
    make: Callable[..., ops.Resampled],
) -> ir.Value:
    """`make(kernel, **arguments)` gives a node that makes the sites itself."""
    sites, (kernel, attributes) = striding.sites(voxels, row), _geometry(striding, offsets, voxels)
    dims: dict[str, Any] = {}
    check_shape(dims, features, ["rows", "in"])
    check_shape(dims, striding.coords, ["rows", len(voxels)])
    result = make(
        kernel,
        coords=glue.facts.current(striding.coords),
        out_shape=glue.vector(spatial(striding.out_shape, attributes["batch_column"])),
        sort_order=striding.sort_order(),
        **attributes,
    )
    striding.offer(glue, sites, row, result.coords)
    return result.features


def fuse_strided(
    glue: Glue, layer: Layer, striding: Striding, offsets: Sequence[Offset], voxels: Box, row: Var
) -> ir.Value:
    features, weight, bias = layer

    def make(kernel: Kernel, **arguments: Any) -> ops.Resampled:
        return ops.strided_conv3d(features, kernel_weight(glue, weight, kernel), bias, **arguments)

    out = fuse_at_sites(glue, features, striding, offsets, voxels, row, make)
    return glue.adopt(out, (row.extent, glue.shape(weight)[0]))


def fuse_inverse(glue: Glue, layer: Layer, striding: Striding, voxels: Box) -> ir.Value:
    (features, weight, bias), sites = layer, striding.unique.meta.get("sites")
    if sites is None or sites.graph is not striding.unique.graph:
        raise MatchFailureError("no fused strided layer gives the coarse voxels")
    kernel, attributes = _geometry(striding, striding.offsets, voxels)
    dims: dict[str, Any] = {}
    check_shape(dims, features, ["rows", "in"])
    check_shape(dims, sites, ["rows", len(voxels)])
    weight, fine = kernel_weight(glue, weight, kernel), glue.facts.current(striding.coords)
    return ops.sparse_conv3d(features, weight, bias, coords=sites, fine_coords=fine, **attributes)
