"""The declaration of SparseConv3D."""

import math

import onnx_ir as ir

from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.registry.coords import (
    COORDS,
    FINE_COORDS,
    check_columns,
    check_limits,
    limits,
)
from companionforge_rewrite.registry.keys import KEY_ATTRIBUTES, MAX_ROWS, key_inputs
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
)
from companionforge_rewrite.registry.strides import (
    GEOMETRY,
    OUT_SHAPE,
    SITE_COUNT,
    SITES,
    SITES_ATTRIBUTES,
    SITES_CHECKS,
    SITES_DOC,
    STRIDE,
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

_SEARCHED = Form(
    "searched",
    "Tap `t` of output row `m` reads the row whose key is `queries[m, t]`, if it is wanted.",
    (
        *_LAYER,
        Operand("keys", INT64, ("rows",), "Each row's key. A repeated one is an error."),
        Operand("queries", INT64, ("out_rows", "taps"), "The key that each tap looks for."),
        Operand("wanted", INTEGERS, ("out_rows", "taps"), "0 for a tap that finds nothing."),
    ),
    _output("out_rows"),
    (MAX_ROWS,),
    (_check_taps,),
)

_COORDINATE = Form(
    "coordinate",
    "Submanifold: tap `(t0, t1, t2)` of a voxel reads the voxel of the same batch item at "
    "`position + t * dilation - padding`. A repeated voxel is an error.",
    (*_LAYER, COORDS),
    _output("rows"),
    (*GEOMETRY, *limits()),
    (check_columns, check_limits),
)

_STRIDED = Form(
    "strided",
    f"{SITES_DOC} A repeated voxel is an error.",
    (*_LAYER, COORDS, OUT_SHAPE),
    (*_output("out_rows"), SITES, SITE_COUNT),
    SITES_ATTRIBUTES,
    SITES_CHECKS,
)

_INVERSE = Form(
    "inverse",
    "The transpose of `strided`: tap `t` of a fine voxel reads the site of `coords` for which "
    "`site * stride + t * dilation - padding` is that voxel. A repeated site is an error.",
    (*_LAYER, COORDS, FINE_COORDS),
    _output("out_rows"),
    (*GEOMETRY, STRIDE, *limits("`fine_coords`")),
    (check_columns, check_limits),
)

SPARSE_CONV3D = Op(
    "SparseConv3D",
    since_version=1,
    doc="`output[m] = bias + sum over taps t of weight[:, t] @ features[neighbour(m, t)]`, where a "
    "missing neighbour adds nothing.",
    forms=(_INDEXED, _PAIRS, _KEYED, _SEARCHED, _COORDINATE, _STRIDED, _INVERSE),
)
