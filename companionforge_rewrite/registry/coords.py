"""What the ops' coordinate forms have in common."""

import onnx_ir as ir

from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.registry.spec import INTEGERS, Attribute, Attributes, Operand, Sizes

COORDS = Operand(
    "coords",
    INTEGERS,
    ("rows", "columns"),
    "Each row's voxel. The columns other than `batch_column` are the three axes, in order.",
)
FINE_COORDS = Operand("fine_coords", INTEGERS, ("out_rows", "columns"), "Each output row's voxel.")
BATCH_COLUMN = Attribute(
    "batch_column",
    ir.AttributeType.INT,
    "The column of `coords` that holds the batch item, or -1 if there is none.",
    default=0,
    minimum=-1,
)
FACTOR = Attribute(
    "factor",
    ir.AttributeType.INTS,
    "How many fine voxels a coarse one spans along each axis.",
    default=(2, 2, 2),
    length=3,
    minimum=1,
)


def limits(subject: str = "`coords`") -> tuple[Attribute, Attribute]:
    """The attributes that record the original's lookup grid."""
    return (
        Attribute(
            "lower",
            ir.AttributeType.INTS,
            f"The least value of each column of {subject}; less is an error. Omitted: no limit.",
        ),
        Attribute(
            "upper", ir.AttributeType.INTS, "One more than the greatest, given with `lower`."
        ),
    )


def column_count(attributes: Attributes) -> int:
    return 3 if attributes["batch_column"] < 0 else 4


def check_columns(attributes: Attributes, sizes: Sizes) -> None:
    batch_column, columns = attributes["batch_column"], column_count(attributes)
    if batch_column >= columns:
        raise ContractError(f"attribute batch_column takes -1 to 3, not {batch_column}")
    if sizes.get("columns", columns) != columns:
        raise ContractError(
            f"coords has {sizes['columns']} columns, but batch_column={batch_column} "
            f"calls for {columns}"
        )


def check_limits(attributes: Attributes, _: Sizes) -> None:
    lower, upper, columns = attributes["lower"], attributes["upper"], column_count(attributes)
    if lower is None and upper is None:
        return
    if lower is None or upper is None or not len(lower) == len(upper) == columns:
        raise ContractError(f"attributes lower and upper take {columns} integers each")
    if any(low >= high for low, high in zip(lower, upper, strict=True)):
        raise ContractError(f"attribute lower={list(lower)} is not below upper={list(upper)}")
