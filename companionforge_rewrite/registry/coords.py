"""How the coordinate forms take their voxels."""

import onnx_ir as ir

from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.registry.spec import INTEGERS, Attribute, Attributes, Operand, Sizes

COORDS = Operand(
    "coords",
    INTEGERS,
    ("rows", "columns"),
    "Each row's voxel. The columns other than `batch_column` are the three axes, in order.",
)
BATCH_COLUMN = Attribute(
    "batch_column",
    ir.AttributeType.INT,
    "The column of `coords` that holds the batch item, or -1 if there is none.",
    default=0,
    minimum=-1,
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
