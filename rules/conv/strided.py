"""Making the strided and inverse forms, once their sites are proven."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError, check_shape, ops
from companionforge_rewrite.analysis import Glue
from companionforge_rewrite.analysis.terms import Var
from companionforge_rewrite.registry import INT32_RANGE

from ..lookup.cells import spatial
from ..lookup.grid import Sites, overlap
from ..lookup.offsets import Offset
from ..lookup.strides import SPAN, Striding
from .kernel import Kernel, kernel_weight

Layer = tuple[ir.Value, ir.Value, ir.Value]


def _geometry(striding: Striding, offsets: Sequence[Offset]) -> tuple[Kernel, dict[str, Any]]:
    unchecked = [column for column, span in enumerate(striding.box) if span == SPAN]
    if len(unchecked) != len(striding.box) - 3:
        raise MatchFailureError("the output grid is not bounded along exactly three columns")
    kernel = Kernel.of(offsets, *unchecked)
    stride = spatial(striding.stride, kernel.attributes["batch_column"])
    return kernel, kernel.attributes | {"stride": stride}


def _batch_limits(striding: Striding) -> list[int] | None:
    """The attribute, unless no batch item of the coords' dtype makes a key overflow."""
    items, dtype = striding.items, striding.coords.dtype
    if dtype is None or (items.start, items.stop - 1) == (dtype.min, dtype.max):
        return None
    items = overlap(items, INT32_RANGE)
    return [items[0], items[-1]]


def fuse_at_sites(
    glue: Glue,
    features: ir.Value,
    striding: Striding,
    offsets: Sequence[Offset],
    sites: Sites,
    row: Var,
    make: Callable[..., ops.Resampled],
) -> ir.Value:
    """`make(kernel, **arguments)` gives a node that makes the sites itself."""
    kernel, attributes = _geometry(striding, offsets)
    dims: dict[str, Any] = {}
    check_shape(dims, features, ["rows", "in"])
    check_shape(dims, striding.coords, ["rows", len(striding.box)])
    result = make(
        kernel,
        coords=glue.facts.current(striding.coords),
        out_shape=glue.vector(spatial(striding.out_shape, attributes["batch_column"])),
        sort_order=striding.sort_order(),
        batch_limits=_batch_limits(striding),
        **attributes,
    )
    striding.offer(glue, sites, row, result.coords)
    return result.features


def fuse_strided(
    glue: Glue,
    layer: Layer,
    striding: Striding,
    offsets: Sequence[Offset],
    sites: Sites,
    row: Var,
    **lookup: Any,
) -> ir.Value:
    """`lookup` has the attributes that say how the original finds a voxel."""
    features, weight, bias = layer

    def make(kernel: Kernel, **arguments: Any) -> ops.Resampled:
        taps = kernel_weight(glue, weight, kernel)
        return ops.strided_conv3d(features, taps, bias, **lookup, **arguments)

    out = fuse_at_sites(glue, features, striding, offsets, sites, row, make)
    return glue.adopt(out, (row.extent, glue.shape(weight)[0]))


def fuse_inverse(glue: Glue, layer: Layer, striding: Striding) -> ir.Value:
    (features, weight, bias), sites = layer, striding.unique.meta.get("sites")
    if sites is None or sites.graph is not striding.unique.graph:
        raise MatchFailureError("no fused strided layer gives the coarse voxels")
    kernel, attributes = _geometry(striding, striding.offsets)
    dims: dict[str, Any] = {}
    check_shape(dims, features, ["rows", "in"])
    check_shape(dims, sites, ["rows", len(striding.box)])
    weight, fine = kernel_weight(glue, weight, kernel), glue.facts.current(striding.coords)
    attributes["repeats"] = "first"  # no site is repeated, so there is nothing to require
    return ops.sparse_conv3d(features, weight, bias, coords=sites, fine_coords=fine, **attributes)
