"""The declaration of SparseConv3D."""

import math
from typing import Any

import onnx_ir as ir

from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.registry.coords import (
    BATCH_COLUMN,
    COORDS,
    FINE_COORDS,
    check_columns,
    check_limits,
    column_count,
    limits,
)
from companionforge_rewrite.registry.keys import KEY_ATTRIBUTES, key_inputs
from companionforge_rewrite.registry.spec import (
    FLOATS,
    INT64,
    INTEGERS,
    Attribute,
    Attributes,
    Form,
    Op,
    Operand,
    Sizes,
    size_of,
)

_KERNEL_AXES = ("k0", "k1", "k2")
_LAYER = (
    Operand("features", FLOATS, ("rows", "in_channels"), "One row per voxel."),
    Operand(
        "weight",
        FLOATS,
        ("out_channels", *_KERNEL_AXES, "in_channels"),
        "spconv's layout. Taps are numbered with `k2` fastest.",
    ),
    Operand("bias", FLOATS, ("out_channels",), "Added to every output row."),
)


def _output(rows: str) -> tuple[Operand]:
    return (Operand("output", FLOATS, (rows, "out_channels"), "The convolved features."),)


def _check_taps(_: Attributes, sizes: Sizes) -> None:
    if sizes.keys() >= {"taps", *_KERNEL_AXES}:
        taps = math.prod(sizes[axis] for axis in _KERNEL_AXES)
        if taps != sizes["taps"]:
            raise ContractError(f"weight has {taps} taps, but the indices have {sizes['taps']}")


def _check_order(attributes: Attributes, _: Sizes) -> None:
    order, columns = attributes["sort_order"], column_count(attributes)
    if order is not None and sorted(order) != list(range(columns)):
        raise ContractError(f"attribute sort_order must list each of {columns} columns once")


def _triple(name: str, doc: str, **options: Any) -> Attribute:
    return Attribute(name, ir.AttributeType.INTS, doc, length=3, **options)


_GEOMETRY = (
    BATCH_COLUMN,
    _triple("dilation", "The distance between taps along each axis.", default=(1, 1, 1), minimum=1),
    _triple(
        "padding", "How far the first tap lies before the voxel. Omitted: `k // 2 * dilation`."
    ),
)
_STRIDE = _triple("stride", "The step between sites along each axis.", required=True, minimum=1)

_INDEXED = Form(
    "indexed",
    "The neighbours are given as a table.",
    (
        *_LAYER,
        Operand("neighbours", INTEGERS, ("out_rows", "taps"), "The row that each tap reads."),
    ),
    _output("out_rows"),
    (
        Attribute(
            "zero_row",
            ir.AttributeType.STRING,
            "With `none`, a negative entry is a missing neighbour. With `first` or `last`, the "
            "entries index `features` with one row of zeros put there, and negative ones count "
            "from the end, as in Gather.",
            default="none",
            choices=("none", "first", "last"),
        ),
    ),
    (_check_taps,),
)

_PAIRS = Form(
    "pairs",
    "The neighbours are given as lists. Each pair adds to its target, however often it occurs. A "
    "negative index counts from the end.",
    (
        *_LAYER,
        Operand("sources", INT64, ("pairs",), "The row of `features` that each pair reads."),
        Operand("taps", INT64, ("pairs",), "Its tap."),
        Operand("targets", INT64, ("pairs",), "The output row that it adds to."),
        Operand("out_rows", INT64, (), "The number of output rows."),
    ),
    _output("out_rows"),
    (),
)

_KEYED = Form(
    "keyed",
    "Tap `t` of output row `m` reads the row whose key is `queries[m] + steps[t]`.",
    (*_LAYER, *key_inputs("out_rows")),
    _output("out_rows"),
    KEY_ATTRIBUTES,
    (_check_taps,),
)

_COORDINATE = Form(
    "coordinate",
    "Submanifold: tap `(t0, t1, t2)` of a voxel reads the voxel of the same batch item at "
    "`position + t * dilation - padding`. A repeated voxel is an error.",
    (*_LAYER, COORDS),
    _output("rows"),
    (*_GEOMETRY, *limits()),
    (check_columns, check_limits),
)

_STRIDED = Form(
    "strided",
    "Tap `t` of a site reads the voxel at `site * stride + t * dilation - padding`. There is an "
    "output row for each site in `out_shape` at which some tap finds a voxel. A repeated voxel is "
    "an error.",
    (*_LAYER, COORDS),
    (
        *_output("out_rows"),
        Operand("out_coords", INT64, ("out_rows", "columns"), "The sites, sorted."),
        size_of("out_rows", "rows times taps"),
    ),
    (
        *_GEOMETRY,
        _STRIDE,
        _triple("out_shape", "Sites run from 0 to below this.", required=True, minimum=1),
        Attribute(
            "sort_order",
            ir.AttributeType.INTS,
            "The columns by which sites are sorted, the slowest first. Omitted: left to right.",
        ),
        *limits(),
    ),
    (check_columns, check_limits, _check_order),
)

_INVERSE = Form(
    "inverse",
    "The transpose of `strided`: tap `t` of a fine voxel reads the site of `coords` for which "
    "`site * stride + t * dilation - padding` is that voxel. A repeated site is an error.",
    (*_LAYER, COORDS, FINE_COORDS),
    _output("out_rows"),
    (*_GEOMETRY, _STRIDE, *limits("`fine_coords`")),
    (check_columns, check_limits),
)

SPARSE_CONV3D = Op(
    "SparseConv3D",
    since_version=1,
    doc="`output[m] = bias + sum over taps t of weight[:, t] @ features[neighbour(m, t)]`, where a "
    "missing neighbour adds nothing.",
    forms=(_INDEXED, _PAIRS, _KEYED, _COORDINATE, _STRIDED, _INVERSE),
)
