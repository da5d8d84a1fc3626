"""What a lookup makes of voxels below its grid, as where input is padded with rows of -1."""

from dataclasses import replace

import onnx_ir as ir

from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.registry.coords import column_count
from companionforge_rewrite.registry.spec import Attribute, Attributes, Form, Sizes, switch

STRAY_ATTRIBUTES = (
    Attribute(
        "least",
        ir.AttributeType.INTS,
        "Each column may go below `lower`, down to this. If one does, voxels are found by "
        "`key_digits`. If that is omitted, such a column counts back from `upper`.",
    ),
    Attribute(
        "key_digits",
        ir.AttributeType.INTS,
        "The original's key. For each digit: a stride for each column, a constant, and the size "
        "from which a negative digit counts back, or 0 for a lone digit with no bounds.",
    ),
    Attribute(
        "checked_columns",
        ir.AttributeType.INTS,
        "With `key_digits`: those along which a tap finds nothing outside `lower` and `upper`.",
        minimum=0,
    ),
    switch("clamp_queries", "With `key_digits`: 1 if a tap reads 0 for a negative digit."),
)


def with_strays(form: Form) -> Form:
    attributes = (*form.attributes, *STRAY_ATTRIBUTES)
    return replace(form, attributes=attributes, checks=(*form.checks, _check_strays))


def _check_strays(attributes: Attributes, _: Sizes) -> None:
    least, digits, columns = attributes["least"], attributes["key_digits"], column_count(attributes)
    if least is not None and (attributes["lower"] is None or len(least) != columns):
        raise ContractError(f"attribute least takes {columns} integers, and goes with lower")
    if digits is not None:
        sizes = digits[columns + 1 :: columns + 2]
        if len(digits) % (columns + 2) or (sizes != (0,) and min(sizes, default=0) < 1):
            raise ContractError(
                f"attribute key_digits takes {columns} strides, a constant and a size per digit"
            )
    if max(attributes["checked_columns"] or (0,)) >= columns:
        raise ContractError(f"attribute checked_columns takes columns below {columns}")
