"""Clearing up around fused nodes."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from companionforge_rewrite import Stage, StagedRule, any_node
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis.terms import Load
from companionforge_rewrite.analysis.views import viewed
from companionforge_rewrite.graphs import ancestors
from companionforge_rewrite.registry import DOMAIN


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
    if steps < 2 or source is None or source.domain != DOMAIN:
        return None
    return Glue(facts).tensor(element, axes, out.dtype)


def shape(op: Any, out: ir.Value) -> ir.Value | None:
    """The shape of a tensor that fusion did away with is taken from tensors that remain."""
    facts = Facts.of(out)

    def is_only_measured(value: ir.Value) -> bool:
        return value is out or value.graph is None or value.producer() in facts.measured_only

    sizes = facts.items(out)
    if not sizes or all(node.graph is not None for node in ancestors([out], is_only_measured)):
        return None
    glue = Glue(facts)
    return glue.reshape(glue.vector(sizes), glue.shape(out))


_LAYOUT_OPS = ("Flatten", "Gather", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")

RULES = [
    *(
        StagedRule(f"tidy.layout.{op.lower()}", Stage.TIDY, any_node(op), layout)
        for op in _LAYOUT_OPS
    ),
    *(
        StagedRule(f"tidy.{op.lower()}", Stage.TIDY, any_node(op), shape)
        for op in ("Shape", "Size")
    ),
]
