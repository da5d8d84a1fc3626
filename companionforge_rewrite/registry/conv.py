"""The declaration of SparseConv3D."""

import math
from dataclasses import replace

import onnx_ir as ir

from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.registry.children import CHILDREN, check_children, child_count, is_whole
from companionforge_rewrite.registry.coords import (
    COORDS,
    FINE_COORDS,
    check_columns,
    check_limits,
    limits,
)
from companionforge_rewrite.registry.keys import KEY_ATTRIBUTES, MAX_ROWS, key_inputs
from companionforge_rewrite.registry.repeats import ONE_ROW, repeats, with_own_taps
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
    switch,
)
from companionforge_rewrite.registry.strays import with_strays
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

ACTIVATIONS = ("none", "relu", "leaky_relu", "sigmoid", "silu")
_ACTIVATION = (
    Attribute(
        "activation",
        ir.AttributeType.STRING,
        "`relu`, `leaky_relu`, `sigmoid` or `silu`, applied to each output, or `none`.",
        default="none",
        choices=ACTIVATIONS,
    ),
    Attribute("slope", ir.AttributeType.FLOAT, "Of `leaky_relu`, below zero.", default=0.01),
)
_REPEATS = repeats(*ONE_ROW, "sum")
_ADD_RESIDUAL = Attribute(
    "add_residual",
    ir.AttributeType.STRING,
    "Whether `residual` is added `before` the activation or `after` it, or there is `none`.",
    default="none",
    choices=("none", "before", "after"),
)


def _with_residual(form: Form) -> Form:
    residual = replace(form.outputs[0], name="residual", doc="Is added.", when=_ADD_RESIDUAL.name)
    return replace(
        form, inputs=(*form.inputs, residual), attributes=(*form.attributes, _ADD_RESIDUAL)
    )


def _with_table(form: Form) -> Form:
    """For a form that searches, so that later layers need not."""
    keep = switch("keep_neighbours", "1 to give the table that the search makes.")
    axes, doc = (form.outputs[0].axes[0], "taps"), "The row that each tap reads, or -1."
    return replace(
        form,
        outputs=(*form.outputs, Operand("neighbours", INTEGERS[:1], axes, doc, when=keep.name)),
        attributes=(*form.attributes, keep),
        derive=_count_taps,
    )


def _output(rows: str) -> tuple[Operand]:
    return (Operand("output", FLOATS, (rows, "out_channels"), "The convolved features."),)


def _count_taps(_: Attributes, sizes: Sizes) -> Sizes:
    is_known = sizes.keys() >= set(_KERNEL_AXES)
    return {"taps": math.prod(sizes[axis] for axis in _KERNEL_AXES)} if is_known else {}


def _check_taps(attributes: Attributes, sizes: Sizes) -> None:
    taps = _count_taps(attributes, sizes).get("taps")
    if taps is not None and taps != sizes.get("taps", taps):
        raise ContractError(f"weight has {taps} taps, but the indices have {sizes['taps']}")


def _check_families(attributes: Attributes, sizes: Sizes) -> None:
    count, rows = child_count(attributes), sizes.get("out_rows")
    if rows is not None and rows % count:
        raise ContractError(f"coords has {rows} rows, which is not {count} for each parent")
    wanted = rows and rows // (count if attributes["reads"] == "parents" else 1)
    if wanted is not None and sizes.get("rows", wanted) != wanted:
        raise ContractError(f"features has {sizes['rows']} rows, but coords calls for {wanted}")


def _check_whole(attributes: Attributes, _: Sizes) -> None:
    if not is_whole(attributes):
        raise ContractError("attribute children must list every child of a voxel once")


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
    (*KEY_ATTRIBUTES, _REPEATS),
    (_check_taps,),
)

_SEARCHED = Form(
    "searched",
    "Tap `t` of output row `m` reads the row whose key is `queries[m, t]`, if it is wanted.",
    (
        *_LAYER,
        Operand("keys", INT64, ("rows",), "Each row's key."),
        Operand("queries", INT64, ("out_rows", "taps"), "The key that each tap looks for."),
        Operand("wanted", INTEGERS, ("out_rows", "taps"), "0 for a tap that finds nothing."),
    ),
    _output("out_rows"),
    (MAX_ROWS, _REPEATS),
    (_check_taps,),
)

_COORDINATE = Form(
    "coordinate",
    "Submanifold: tap `(t0, t1, t2)` of a voxel reads the voxel of the same batch item at "
    "`position + t * dilation - padding`.",
    (*_LAYER, COORDS),
    _output("rows"),
    (*GEOMETRY, *limits(), _REPEATS),
    (check_columns, check_limits),
)

_SUBDIVIDED = Form(
    "subdivided",
    "As `coordinate`, on the voxels that a SparseSubdivide has made of all the children. Only the "
    "parents are searched. Where it reads their features too, the taps that meet one parent are "
    "summed first: 8 products a child replace 27.",
    (
        *_LAYER,
        Operand(
            "coords",
            INTEGERS,
            ("out_rows", "columns"),
            "All the children of one parent after another. Any other order is an error.",
        ),
    ),
    _output("out_rows"),
    (
        *GEOMETRY,
        *CHILDREN,
        Attribute(
            "reads",
            ir.AttributeType.STRING,
            "Whether `features` has a row for each of the `children`, or one for each of the "
            "`parents`, which its children share.",
            default="parents",
            choices=("parents", "children"),
        ),
        *limits(),
        _REPEATS,
    ),
    (check_columns, check_limits, check_children, _check_whole, _check_families),
)

_STRIDED = Form(
    "strided",
    SITES_DOC,
    (*_LAYER, COORDS, OUT_SHAPE),
    (*_output("out_rows"), SITES, SITE_COUNT),
    (*SITES_ATTRIBUTES, _REPEATS),
    SITES_CHECKS,
)

_INVERSE = Form(
    "inverse",
    "The transpose of `strided`: tap `t` of a fine voxel reads the site of `coords` for which "
    "`site * stride + t * dilation - padding` is that voxel.",
    (*_LAYER, COORDS, FINE_COORDS),
    _output("out_rows"),
    (*GEOMETRY, STRIDE, *limits("`fine_coords`"), _REPEATS),
    (check_columns, check_limits),
)

SPARSE_CONV3D = Op(
    "SparseConv3D",
    since_version=1,
    doc="`output[m] = bias + sum over taps t of weight[:, t] @ features[neighbour(m, t)]`, where a "
    "missing neighbour adds nothing. The activation and the residual follow.",
    forms=tuple(
        replace(form, attributes=(*form.attributes, *_ACTIVATION))
        for form in (
            _with_residual(_INDEXED),
            _PAIRS,
            _with_residual(_with_table(with_own_taps(_KEYED))),
            _with_residual(_with_table(_SEARCHED)),
            _with_residual(_with_table(with_own_taps(with_strays(_COORDINATE)))),
            _with_residual(with_own_taps(with_strays(_SUBDIVIDED))),
            with_strays(_STRIDED),
            _with_residual(_with_table(_INVERSE)),
        )
    ),
)
