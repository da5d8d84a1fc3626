"""The declaration of SparseWindowAttention."""

import math

import onnx_ir as ir

from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.registry.coords import BATCH_COLUMN, COORDS, check_columns
from companionforge_rewrite.registry.repeats import repeats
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

_LAYER = (
    Operand("query", FLOATS, ("rows", "heads", "head_channels"), "One row per voxel."),
    Operand("key", FLOATS, ("rows", "heads", "head_channels"), "Of the same voxels."),
    Operand("value", FLOATS, ("rows", "heads", "value_channels"), "Of the same voxels."),
)
_OUTPUT = (
    Operand("output", FLOATS, ("rows", "heads", "value_channels"), "In the order of the inputs."),
)
_KEEP = switch("keep_windows", "1 to give the windows, so that later layers need not find them.")
_WINDOWS = Operand(
    "windows", INT64, ("rows",), "The first row of each row's window.", when=_KEEP.name
)
_SCORES = (
    Attribute(
        "scale",
        ir.AttributeType.FLOAT,
        "The factor on the scores. Omitted: `head_channels ** -0.5`.",
    ),
    Attribute(
        "mask_value",
        ir.AttributeType.FLOAT,
        "The mask that the original put on other windows. If it is finite, scores large enough "
        "to have let another window in are an error.",
        default=-math.inf,
    ),
    Attribute(
        "mask_mode",
        ir.AttributeType.STRING,
        "Whether the original added `mask_value` to those scores or wrote it over them.",
        default="add",
        choices=("add", "fill"),
    ),
)


def _check_scores(attributes: Attributes, _: Sizes) -> None:
    if not attributes["mask_value"] < 0:
        raise ContractError(
            f"attribute mask_value must be negative, not {attributes['mask_value']}"
        )
    if attributes["scale"] is not None and not math.isfinite(attributes["scale"]):
        raise ContractError("attribute scale must be finite")


def _check_slot(attributes: Attributes, sizes: Sizes) -> None:
    if attributes["last_digit"] == "slot" and sizes.get("digits") == 0:
        raise ContractError("groups has no column to hold the slot")


_INDEXED = Form(
    "indexed",
    "Rows share a window if they name the same row. A negative one counts from the end.",
    (
        *_LAYER,
        Operand("windows", INTEGERS, ("rows",), "For each row, one that stands for its window."),
    ),
    _OUTPUT,
    _SCORES,
    (_check_scores,),
)

_KEYED = Form(
    "keyed",
    "Rows share a window if their rows of `groups` are equal.",
    (
        *_LAYER,
        Operand("groups", INTEGERS, ("rows", "digits"), "Window ids, keys or cells, of any value."),
    ),
    (*_OUTPUT, _WINDOWS),
    (
        *_SCORES,
        _KEEP,
        Attribute(
            "last_digit",
            ir.AttributeType.STRING,
            "With `slot`, the last column of `groups` is no part of the window but the row's "
            "place in it. That and the window are the row's key, and rows with one key count once.",
            default="window",
            choices=("window", "slot"),
        ),
        Attribute(
            "max_window",
            ir.AttributeType.INT,
            "More rows in a window than this are an error. It records the original's padding.",
            minimum=0,
        ),
        repeats("equal"),
    ),
    (_check_scores, _check_slot),
)

_COORDINATE = Form(
    "coordinate",
    "Rows share a window if they agree on the batch item and on "
    "`floor((position + shift) / window)`, whose sum wraps in the dtype of `coords`.",
    (*_LAYER, COORDS),
    (*_OUTPUT, _WINDOWS),
    (
        *_SCORES,
        _KEEP,
        BATCH_COLUMN,
        Attribute(
            "window",
            ir.AttributeType.INTS,
            "The window's size along each axis, or 0 for the whole axis.",
            required=True,
            length=3,
            minimum=0,
        ),
        Attribute(
            "shift",
            ir.AttributeType.INTS,
            "What is added to each axis first.",
            default=(0, 0, 0),
            length=3,
        ),
    ),
    (_check_scores, check_columns),
)

SPARSE_WINDOW_ATTENTION = Op(
    "SparseWindowAttention",
    since_version=1,
    doc="`softmax(scale * query @ key.T) @ value` for each head, among the rows of each window.",
    forms=(_INDEXED, _KEYED, _COORDINATE),
)
