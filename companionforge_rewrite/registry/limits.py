"""The limits that a fused node records, in words."""

import math

import onnx_ir as ir

from companionforge_rewrite.registry.nodes import form_of


def limits_of(node: ir.Node) -> list[str]:
    """What the node's kernel requires of its input, beyond shapes and indices in range."""
    _, attributes = form_of(node)
    limits = []
    repeats, noun = attributes.get("repeats"), "voxel" if "lower" in attributes else "key"
    if attributes.get("last_digit") != "window" and repeats in ("error", "equal"):
        noun = "slot" if "last_digit" in attributes else noun
        limits.append(
            f"no {noun} is repeated" if repeats == "error" else f"rows with one {noun} are equal"
        )
    if "outside" in attributes:
        limits.append("no key is outside the original's grid")
    if attributes.get("lower") is not None:
        limits.append(
            f"coords run from {list(attributes['lower'])} to below {list(attributes['upper'])}"
        )
    if attributes.get("batch_limits") and attributes["batch_column"] >= 0:
        limits.append("batch items run from {} to {}".format(*attributes["batch_limits"]))
    if attributes.get("max_rows") is not None:
        limits.append(f"there are at most {attributes['max_rows']} rows, which the search covers")
    if attributes.get("max_window") is not None:
        limits.append(f"a window has at most {attributes['max_window']} rows")
    if math.isfinite(attributes.get("mask_value", math.inf)):
        limits.append(f"scores do not overcome the mask of {attributes['mask_value']:g}")
    return limits
