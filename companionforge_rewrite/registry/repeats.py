"""What a lookup makes of rows that share a voxel or a key, as the rows of padded input do."""

import math
from dataclasses import replace

import onnx_ir as ir

from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.registry.spec import Attribute, Attributes, Form, Sizes

_MEANINGS = {
    "error": "an `error`",
    "first": "the `first` is read",
    "last": "the `last` is read",
    "equal": "with `equal`, the last is read, and it is an error if another has other values",
    "sum": "their `sum` is read",
}
ONE_ROW = ("first", "last", "equal")

_OWN_TAPS = Attribute(
    "own_taps",
    ir.AttributeType.INTS,
    "The taps that read the output's own row if any is repeated, or lies below `lower`.",
    minimum=0,
)


def repeats(*choices: str) -> Attribute:
    choices = ("error", *choices)
    doc = f"Where rows share a voxel or a key: {'; '.join(_MEANINGS[name] for name in choices)}."
    return Attribute("repeats", ir.AttributeType.STRING, doc, default="error", choices=choices)


def with_own_taps(form: Form) -> Form:
    """For a form whose original may take a row's own values with no lookup."""
    return replace(
        form, attributes=(*form.attributes, _OWN_TAPS), checks=(*form.checks, _check_own_taps)
    )


def _check_own_taps(attributes: Attributes, sizes: Sizes) -> None:
    if not (own_taps := attributes["own_taps"]):
        return
    counts = {sizes[axis] for axis in ("rows", "out_rows") if axis in sizes}
    if len(counts) > 1 and attributes.get("reads") != "parents":
        raise ContractError("attribute own_taps calls for as many output rows as rows")
    if max(own_taps) >= (taps := _tap_count(attributes, sizes)):
        raise ContractError(f"attribute own_taps has tap {max(own_taps)}, but there are {taps}")


def _tap_count(attributes: Attributes, sizes: Sizes) -> float:
    if "rings" in attributes:
        return len(attributes["rings"]) // 3
    kernel = [sizes.get(f"k{axis}") for axis in range(3)]
    return sizes.get("taps", math.inf) if None in kernel else math.prod(kernel)  # type: ignore[arg-type]
