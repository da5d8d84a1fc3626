"""The declaration of SparseConv3D."""

import math

import onnx_ir as ir

from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.registry.coords import BATCH_COLUMN, COORDS, check_columns, column_count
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


def _check_grid(attributes: Attributes, _: Sizes) -> None:
    lower, upper, columns = attributes["lower"], attributes["upper"], column_count(attributes)
    if lower is None and upper is None:
        return
    if lower is None or upper is None or not len(lower) == len(upper) == columns:
        raise ContractError(f"attributes lower and upper take {columns} integers each")
    if any(low >= high for low, high in zip(lower, upper, strict=True)):
        raise ContractError(f"attribute lower={list(lower)} is not below upper={list(upper)}")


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

_KEYED = Form(
    "keyed",
    "Tap `t` of output row `m` reads the row whose key is `queries[m] + steps[t]`, a sum that "
    "wraps as int64 does. A repeated key is an error.",
    (
        *_LAYER,
        Operand(
            "keys",
            INT64,
            ("rows", "digits"),
            "Each row's cell in `grid`, as ScatterND takes it: a negative digit counts from the "
            "end, and one outside the grid is an error. The key is the cell's row-major number.",
        ),
        Operand("queries", INT64, ("out_rows",), "The key that each output row starts from."),
        Operand("steps", INT64, ("taps",), "What each tap adds to it."),
        Operand(
            "grid", INT64, ("digits",), "The grid's shape, or `[-1]` to take keys as they are."
        ),
    ),
    _output("out_rows"),
    (
        Attribute(
            "outside",
            ir.AttributeType.STRING,
            "What a tap that leaves the grid does. With `missing` it finds nothing. With `wrap` a "
            "negative key counts from the end and any other is an error, as in Gather.",
            default="missing",
            choices=("missing", "wrap"),
        ),
        Attribute(
            "max_rows",
            ir.AttributeType.INT,
            "More rows than this are an error. It records the reach of an unrolled search.",
            minimum=0,
        ),
    ),
    (_check_taps,),
)

_COORDINATE = Form(
    "coordinate",
    "Submanifold: tap `(t0, t1, t2)` of a voxel reads the voxel of the same batch item at "
    "`position + t * dilation - padding`. A repeated voxel is an error.",
    (*_LAYER, COORDS),
    _output("rows"),
    (
        BATCH_COLUMN,
        Attribute(
            "dilation",
            ir.AttributeType.INTS,
            "The distance between taps along each axis.",
            default=(1, 1, 1),
            length=3,
            minimum=1,
        ),
        Attribute(
            "padding",
            ir.AttributeType.INTS,
            "How far the first tap lies before the voxel. Omitted: `k // 2 * dilation`.",
            length=3,
        ),
        Attribute(
            "lower",
            ir.AttributeType.INTS,
            "The least value of each column of `coords`; less is an error. Omitted: no limit.",
        ),
        Attribute(
            "upper", ir.AttributeType.INTS, "One more than the greatest, given with `lower`."
        ),
    ),
    (check_columns, _check_grid),
)

SPARSE_CONV3D = Op(
    "SparseConv3D",
    since_version=1,
    doc="`output[m] = bias + sum over taps t of weight[:, t] @ features[neighbour(m, t)]`, where a "
    "missing neighbour adds nothing.",
    forms=(_INDEXED, _KEYED, _COORDINATE),
)
