"""Convolutions on the children of a full subdivision."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from companionforge_rewrite import Stage, any_node, registry, rule
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.registry.children import child_count, is_whole

from .nodes import Fused, copied_from, is_only_for, producer, readers

_MOST_CHILDREN = 64  # each has its own summed weights
_CONV = any_node("SparseConv3D", registry.DOMAIN)


def _subdivision_behind(conv: Fused) -> Fused | None:
    """The node that made all the children of some voxels, if they are the convolution's coords."""
    if conv.form not in ("coordinate", "subdivided") or len(conv.node.outputs) > 1:
        return None
    coords: ir.Value = conv.inputs["coords"]
    while (earlier := copied_from(coords) or _before_cast(coords)) is not None:
        coords = earlier
    found = Fused.giving(coords, "SparseSubdivide", output=1)
    if found is None or found.form != "coordinate" or not is_whole(found.attributes):
        return None
    return found if found.attributes["batch_column"] == conv.attributes["batch_column"] else None


def _before_cast(coords: ir.Value) -> ir.Value | None:
    node = coords.producer()
    is_cast = node is not None and node.op_identifier()[:2] == ("", "Cast")
    return producer(coords).inputs[0] if is_cast and coords.dtype in registry.INTEGERS else None


def _copier_of(conv: Fused, children: int) -> Fused | None:
    """The node that makes the convolution's features by copying each row that many times."""
    features: ir.Value = conv.inputs["features"]
    while (earlier := copied_from(features)) is not None:
        features = earlier
    found = Fused.giving(features, "SparseSubdivide")
    is_even = found and found.form == "coordinate" and child_count(found.attributes) == children
    return found if is_even else None


@rule("combine.subdivided", Stage.COMBINE, _CONV)
def subdivided(op: Any, out: ir.Value) -> ir.Value | None:
    """A convolution after a full subdivision searches the parents, and reads them if it can."""
    conv = Fused(producer(out))
    if conv.attributes.get("reads") == "parents" or not (made := _subdivision_behind(conv)):
        return None
    factor, count = made.attributes["factor"], child_count(made.attributes)
    # Coords that wrap in a Cast stay in whole families only if the factor divides their range.
    if conv.attributes["lower"] is None and count & (count - 1):
        return None
    changes = {"factor": factor, "children": made.attributes["children"], "reads": "children"}
    if copier := _copier_of(conv, count):
        changes |= {"features": copier.inputs["features"], "reads": "parents"}
    if changes["reads"] == conv.attributes.get("reads") or not 1 < count <= _MOST_CHILDREN:
        return None
    return Glue(Facts.of(out)).successor(conv.node, "subdivided", **changes).outputs[0]


@rule("combine.pointwise", Stage.COMBINE, _CONV)
def pointwise(op: Any, out: ir.Value) -> ir.Value | None:
    """A 1 x 1 x 1 convolution moves before the full subdivision that feeds it."""
    conv, facts = Fused(producer(out)), Facts.of(out)
    made, kernel = _subdivision_behind(conv), (facts.shape(conv.inputs["weight"]) or ())[1:4]
    if made is None or kernel != (1, 1, 1) or any(conv.attributes["padding"] or ()):
        return None
    lower, upper, copies = conv.attributes["lower"], conv.attributes["upper"], made.node.outputs[0]
    if conv.attributes["least"] is not None:  # its key is that of the children
        return None
    if lower is None or conv.form != "coordinate" or "residual" in conv.inputs:
        return None
    if conv.inputs["features"] is not copies or not is_only_for(copies, conv.node):
        return None
    if not made.can_follow(conv.inputs["weight"], conv.inputs["bias"]):
        return None
    factors = list(made.attributes["factor"])
    if (batch_column := made.attributes["batch_column"]) >= 0:
        factors.insert(batch_column, 1)
    lower = [-(-least // factor) for least, factor in zip(lower, factors, strict=True)]
    upper = [end // factor for end, factor in zip(upper, factors, strict=True)]
    if any(least >= end for least, end in zip(lower, upper, strict=True)):
        return None
    glue = Glue(facts)
    early = glue.successor(conv.node, **made.inputs, lower=lower, upper=upper).outputs[0]
    glue.adopt(early, (glue.shape(made.inputs["features"])[0], glue.shape(out)[1]))
    return glue.successor(made.node, features=early).outputs[0]


def _child_coords(op: Any, features: Any) -> Any:
    return op.SparseSubdivide(
        features, _domain=registry.DOMAIN, _allow_other_inputs=True, _outputs=["copies", "coords"]
    )[1]


@rule("combine.uncopied", Stage.COMBINE, _child_coords)
def uncopied(op: Any, features: ir.Value, copies: ir.Value, coords: ir.Value) -> ir.Value | None:
    """A subdivision whose copies are not read is given features with no channels."""
    facts = Facts.of(features)
    if readers(copies) or (facts.shape(features) or (0,))[-1] == 0:
        return None
    glue = Glue(facts)
    nothing = glue.node("Slice", features, *(glue.integers([bound]) for bound in (0, 0, 1)))
    return glue.successor(producer(coords), features=nothing).outputs[1]


RULES = [pointwise, subdivided, uncopied]
