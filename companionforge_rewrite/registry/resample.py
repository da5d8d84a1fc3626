"""The declarations of SparseDownsample, SparseUpsample and SparseSubdivide."""

import onnx_ir as ir

from companionforge_rewrite.registry.children import CHILDREN, check_children, child_count
from companionforge_rewrite.registry.coords import (
    BATCH_COLUMN,
    COORDS,
    FACTOR,
    FINE_COORDS,
    check_columns,
    check_limits,
    limits,
)
from companionforge_rewrite.registry.repeats import ONE_ROW, repeats
from companionforge_rewrite.registry.spec import (
    FLOATS,
    INT64,
    INTEGERS,
    Attribute,
    Form,
    Op,
    Operand,
    size_of,
)
from companionforge_rewrite.registry.strays import with_strays
from companionforge_rewrite.registry.strides import (
    OUT_SHAPE,
    SITE_COUNT,
    SITES,
    SITES_ATTRIBUTES,
    SITES_CHECKS,
    SITES_DOC,
    triple,
)

_FEATURES = Operand("features", FLOATS, ("rows", "channels"), "One row per voxel.")
_OUTPUT = Operand("output", FLOATS, ("out_rows", "channels"), "One row per new voxel.")

_REDUCTION = Attribute(
    "reduction",
    ir.AttributeType.STRING,
    "`sum`, `mean`, `max`, or `mean_with_self`, which is TRELLIS's: it divides by count + 1.",
    default="mean",
    choices=("sum", "mean", "mean_with_self", "max"),
)
_COUNTS = Operand("counts", INT64, ("out_rows",), "The number of input rows in each output row.")
_GROUPING = (
    Operand("parents", INT64, ("rows",), "The output row of each input row."),
    _COUNTS,
    size_of("out_rows", "rows"),
)

SPARSE_DOWNSAMPLE = Op(
    "SparseDownsample",
    since_version=1,
    doc="Reduces each group of rows to one row.",
    forms=(
        Form(
            "indexed",
            "The groups are given. A negative parent counts from the end.",
            (
                _FEATURES,
                Operand("parents", INTEGERS, ("rows",), "The output row of each input row."),
                Operand("out_rows", INT64, (), "The number of output rows."),
            ),
            (_OUTPUT,),
            (
                _REDUCTION,
                Attribute(
                    "empty", ir.AttributeType.FLOAT, "The result for a group with no rows.", 0.0
                ),
            ),
        ),
        Form(
            "keyed",
            "Rows with equal keys form a group. Groups are sorted by key, as Unique sorts them.",
            (_FEATURES, Operand("keys", INTEGERS, ("rows", "digits"), "Of any value.")),
            (
                _OUTPUT,
                Operand("out_keys", INT64, ("out_rows", "digits"), "Each group's."),
                *_GROUPING,
            ),
            (_REDUCTION,),
        ),
        Form(
            "coordinate",
            "As `keyed`, with the batch item and `floor(position / factor)` as the key.",
            (_FEATURES, COORDS),
            (
                _OUTPUT,
                Operand("out_coords", INT64, ("out_rows", "columns"), "The coarse voxels."),
                *_GROUPING,
            ),
            (_REDUCTION, BATCH_COLUMN, FACTOR),
            (check_columns,),
        ),
        Form(
            "strided",
            f"Pooling, as in spconv: a group is what the taps of a site find. {SITES_DOC}",
            (_FEATURES, COORDS, OUT_SHAPE),
            (
                _OUTPUT,
                SITES,
                Operand("parents", INT64, ("rows",), "The last output row of each row, or -1."),
                _COUNTS,
                SITE_COUNT,
            ),
            (
                _REDUCTION,
                triple("kernel", "The taps along each axis.", required=True, minimum=1),
                *SITES_ATTRIBUTES,
            ),
            SITES_CHECKS,
        ),
    ),
)

SPARSE_UPSAMPLE = Op(
    "SparseUpsample",
    since_version=1,
    doc="Gives each fine voxel a copy of its parent's row.",
    forms=(
        Form(
            "indexed",
            "The parents are given. A negative one counts from the end.",
            (_FEATURES, Operand("parents", INTEGERS, ("out_rows",), "The row that each copies.")),
            (_OUTPUT,),
            (),
        ),
        with_strays(
            Form(
                "coordinate",
                "The parent is the voxel of `coords` at `floor(position / factor)` in the same "
                "batch item.",
                (_FEATURES, COORDS, FINE_COORDS),
                (_OUTPUT,),
                (
                    BATCH_COLUMN,
                    FACTOR,
                    Attribute(
                        "orphans",
                        ir.AttributeType.STRING,
                        "What a voxel with no parent gets: `zero`s, the `first` row or the `last`.",
                        default="zero",
                        choices=("zero", "first", "last"),
                    ),
                    *limits("`coords` and of the parents looked for"),
                    repeats(*ONE_ROW),
                ),
                (check_columns, check_limits),
            )
        ),
    ),
)


_CHILD_COORDS = Operand("out_coords", INT64, ("out_rows", "columns"), "The children's voxels.")

SPARSE_SUBDIVIDE = Op(
    "SparseSubdivide",
    since_version=1,
    doc="Splits each voxel into children at `position * factor + offset`, which wraps as int64 "
    "does. Each gets a copy of its parent's row, and they come in the order of their parents.",
    forms=(
        Form(
            "coordinate",
            "Every child is made.",
            (_FEATURES, COORDS),
            (_OUTPUT, _CHILD_COORDS),
            (BATCH_COLUMN, *CHILDREN),
            (check_columns, check_children),
            lambda attributes, sizes: (
                {"out_rows": sizes["rows"] * child_count(attributes)} if "rows" in sizes else {}
            ),
        ),
        Form(
            "masked",
            "Only the children that `keep` marks are made.",
            (
                _FEATURES,
                COORDS,
                Operand("keep", INTEGERS, ("rows", "children"), "0 drops a child."),
            ),
            (_OUTPUT, _CHILD_COORDS, size_of("out_rows", "rows times children")),
            (BATCH_COLUMN, *CHILDREN),
            (check_columns, check_children),
        ),
    ),
)
