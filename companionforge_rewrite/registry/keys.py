"""What the keyed forms of the ops that look up neighbours have in common."""

import onnx_ir as ir

from companionforge_rewrite.registry.spec import INT64, Attribute, Operand


def key_inputs(query_rows: str) -> tuple[Operand, ...]:
    return (
        Operand(
            "keys",
            INT64,
            ("rows", "digits"),
            "Each row's cell in `grid`, as ScatterND takes it: a negative digit counts from the "
            "end, and one outside the grid is an error. The key is the cell's row-major number.",
        ),
        Operand("queries", INT64, (query_rows,), "The key that each search starts from."),
        Operand("steps", INT64, ("taps",), "What each tap adds to it, wrapping as int64 does."),
        Operand(
            "grid", INT64, ("digits",), "The grid's shape, or `[-1]` to take keys as they are."
        ),
    )


MAX_ROWS = Attribute(
    "max_rows",
    ir.AttributeType.INT,
    "More rows than this are an error. It records the reach of an unrolled search.",
    minimum=0,
)
KEY_ATTRIBUTES = (
    Attribute(
        "outside",
        ir.AttributeType.STRING,
        "What a tap that leaves the grid does. With `missing` it finds nothing. With `wrap` a "
        "negative key counts from the end and any other is an error, as in Gather.",
        default="missing",
        choices=("missing", "wrap"),
    ),
    MAX_ROWS,
)
