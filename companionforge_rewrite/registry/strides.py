"""What the forms that lay a kernel over coords have in common."""

import math
from typing import Any

import onnx_ir as ir

from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.registry.coords import (
    BATCH_COLUMN,
    check_columns,
    check_limits,
    column_count,
    limits,
)
from companionforge_rewrite.registry.spec import (
    INT64,
    Attribute,
    Attributes,
    Operand,
    Sizes,
    size_of,
)


def triple(name: str, doc: str, **options: Any) -> Attribute:
    return Attribute(name, ir.AttributeType.INTS, doc, length=3, **options)


def _check_order(attributes: Attributes, _: Sizes) -> None:
    order, columns = attributes["sort_order"], column_count(attributes)
    if order is not None and sorted(order) != list(range(columns)):
        raise ContractError(f"attribute sort_order must list each of {columns} columns once")


def _check_axes(_: Attributes, sizes: Sizes) -> None:
    if sizes.get("axes", 3) != 3:
        raise ContractError(f"out_shape has {sizes['axes']} axes, not 3")


def _most_sites(attributes: Attributes, sizes: Sizes) -> int:
    """A voxel reaches a site only through the taps that land on a multiple of the stride."""
    kernel = attributes.get("kernel") or [sizes[f"k{axis}"] for axis in range(3)]
    axes = zip(kernel, attributes["stride"], attributes["dilation"], strict=True)
    return sizes["rows"] * math.prod(-(-k * math.gcd(s, d) // s) for k, s, d in axes)


GEOMETRY = (
    BATCH_COLUMN,
    triple("dilation", "The distance between taps along each axis.", default=(1, 1, 1), minimum=1),
    triple("padding", "How far the first tap lies before the voxel. Omitted: `k // 2 * dilation`."),
)
STRIDE = triple("stride", "The step between sites along each axis.", required=True, minimum=1)

SITES_DOC = (
    "Tap `t` of a site reads the voxel at `site * stride + t * dilation - padding`. There is an "
    "output row for each site in `out_shape` at which some tap finds a voxel."
)
OUT_SHAPE = Operand("out_shape", INT64, ("axes",), "Sites run from 0 to below this.")
SITES = Operand("out_coords", INT64, ("out_rows", "columns"), "The sites, sorted.")
SITE_COUNT = size_of("out_rows", "rows times taps", _most_sites)
SITES_ATTRIBUTES = (
    *GEOMETRY,
    STRIDE,
    Attribute(
        "sort_order",
        ir.AttributeType.INTS,
        "The columns by which sites are sorted, the slowest first. Omitted: left to right.",
    ),
    *limits(),
    Attribute(
        "batch_limits",
        ir.AttributeType.INTS,
        "The least and the greatest batch item of a site; any other is an error. It records "
        "where the original's keys overflow. Omitted: no limit.",
        length=2,
    ),
)
SITES_CHECKS = (check_columns, check_limits, _check_order, _check_axes)
