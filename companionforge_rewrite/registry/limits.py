"""The limits that a fused node records, in words."""

import math

import onnx_ir as ir

from companionforge_rewrite.registry.nodes import form_of


def limits_of(node: ir.Node) -> list[str]:
    """What the node's kernel requires of its input, beyond shapes and indices in range."""
    form, attributes = form_of(node)
    limits = []
    # The forms that can record a grid look rows up, all but pooling.
    if "lower" in attributes and "reduction" not in attributes:
        limits.append("no voxel is repeated")
    if "outside" in attributes:
        limits.append("no key is repeated, or outside the original's grid")
    if form.name in ("searched", "dual_marching"):
        limits.append("no key is repeated")
    if attributes.get("lower") is not None:
        limits.append(
            f"coords run from {list(attributes['lower'])} to below {list(attributes['upper'])}"
        )
    if attributes.get("max_rows") is not None:
        limits.append(f"there are at most {attributes['max_rows']} rows, which the search covers")
    if attributes.get("max_window") is not None:
        limits.append(f"a window has at most {attributes['max_window']} rows")
    if attributes.get("last_digit") == "slot":
        limits.append("no two rows share a slot")
    if math.isfinite(attributes.get("mask_value", math.inf)):
        limits.append(f"scores do not overcome the mask of {attributes['mask_value']:g}")
    return limits
