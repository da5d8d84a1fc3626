"""Clearing up around fused nodes."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from companionforge_rewrite import Stage, StagedRule, any_node, ops, rule_per_op
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis.algebra import variable
from companionforge_rewrite.analysis.terms import Found, Load, find
from companionforge_rewrite.analysis.views import viewed
from companionforge_rewrite.graphs import ancestors
from companionforge_rewrite.registry import DOMAIN

from .canonicalise.primitives import WAS_BRANCH
from .lookup.coords import columns_of, is_coords


def layout(op: Any, out: ir.Value) -> ir.Value | None:
    """The layout changes after a fused op, which mostly undo each other, are merged."""
    facts = Facts.of(out)
    axes = facts.axes(out)
    if axes is None or out.dtype is None:
        return None
    element, steps = Load(out, axes), 0
    while (earlier := viewed(facts, element)) is not None:
        element, steps = earlier, steps + 1
    source = element.value.producer()
    if steps < (1 if WAS_BRANCH in out.meta else 2) or source is None or source.domain != DOMAIN:
        return None
    merged = Glue(facts).tensor(element, axes, out.dtype)
    # A layout that takes an index for each element is cheaper as the steps that it was.
    return None if any(node.op_type == "Range" for node in ops.nodes_of(merged)) else merged


def shape(op: Any, out: ir.Value) -> ir.Value | None:
    """The shape of a tensor that fusion did away with is taken from tensors that remain."""
    facts = Facts.of(out)

    def is_only_measured(value: ir.Value) -> bool:
        return value is out or value.graph is None or value.producer() in facts.measured_only

    sizes = facts.items(out)
    if not sizes or all(node.graph is not None for node in ancestors([out], is_only_measured)):
        return None
    glue = Glue(facts)
    result = glue.reshape(glue.vector(sizes), glue.shape(out))
    return None if out.producer() in ancestors([result], lambda _: True) else result


def slice_update(op: Any, out: ir.Value) -> ir.Value | None:
    """Coords that are updated a slice at a time on their way to a fused op need no ScatterND."""
    facts = Facts.of(out)
    if not is_coords(facts, out) or not _feeds_fused_op(facts, out):
        return None
    row = variable("row", (facts.shape(out) or ())[0])
    columns = [facts.trace(column) for column in columns_of(facts, out, row)]
    if find(Found, *columns) or out in (element.value for element in find(Load, *columns)):
        return None
    assert out.dtype is not None
    return Glue(facts).stack(columns, (row,), out.dtype)


def _transposed_scatter(op: Any) -> Any:
    return op.Transpose(op.ScatterND(_allow_other_inputs=True), _outputs=["out"])


def _feeds_fused_op(facts: Facts, value: ir.Value) -> bool:
    pending = [value]
    seen: set[ir.Node] = set()
    while pending:
        for user in set(facts.consumers(pending.pop())) - seen:
            if user.domain == DOMAIN:
                return True
            seen.add(user)
            pending += [v for v in user.outputs if v.dtype is not None and v.dtype.is_integer()]
    return False


_LAYOUT_OPS = ("Flatten", "Gather", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")

RULES = [
    *rule_per_op("tidy.layout", Stage.TIDY, _LAYOUT_OPS, layout),
    *rule_per_op("tidy", Stage.TIDY, ("Shape", "Size"), shape),
    StagedRule("tidy.slice_update.direct", Stage.TIDY, any_node("ScatterND"), slice_update),
    StagedRule("tidy.slice_update.transposed", Stage.TIDY, _transposed_scatter, slice_update),
]
