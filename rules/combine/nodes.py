"""Finding fused nodes from the values round them."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from companionforge_rewrite import registry
from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis.terms import Load
from companionforge_rewrite.analysis.views import viewed


class Fused:
    """A fused node, whose inputs and attributes are found by name."""

    def __init__(self, node: ir.Node) -> None:
        self.node = node
        form, self.attributes = registry.form_of(node)
        self.form = form.name
        self.inputs: dict[str, Any] = {
            operand.name: value for operand, value in zip(form.inputs, node.inputs, strict=True)
        }

    @classmethod
    def giving(cls, value: ir.Value, *op_types: str, output: int = 0) -> Fused | None:
        node = value.producer()
        if node is None or node.domain != registry.DOMAIN or node.op_type not in op_types:
            return None
        return cls(node) if value.index() == output else None

    def can_follow(self, *values: ir.Value) -> bool:
        """Whether its successor may read these: none is made from an output after its first."""
        others = [output for output in self.node.outputs[1:] if readers(output)]
        return all(Facts.of(v).can_feed(v, output) for output in others for v in values)


def producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def readers(value: ir.Value) -> set[ir.Node | None]:
    """All that need a value or its shape. None stands for the caller of its graph."""
    nodes = Facts.of(value).consumers(value, or_shape=True)
    return {*nodes, None} if value.is_graph_output() else {*nodes}


def is_only_for(value: ir.Value, *nodes: ir.Node) -> bool:
    """Whether the work that makes a value can merge with these nodes, and be done just as often."""
    return readers(value) <= set(nodes) and all(node.graph is value.graph for node in nodes)


def copied_from(value: ir.Value) -> ir.Value | None:
    """The input of the node that makes `value`, if that node changes nothing."""
    facts, node = Facts.of(value), value.producer()
    if node is None or node.op_type not in ("Cast", "Identity", "Reshape", "Flatten", "Expand"):
        return None
    source, axes = node.inputs[0], facts.axes(value)
    if source is None or axes is None or source.dtype != value.dtype:
        return None
    is_same = viewed(facts, Load(value, axes)) == Load(source, axes)
    return source if is_same and facts.shape(source) == facts.shape(value) else None
