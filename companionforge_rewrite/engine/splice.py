"""Carrying fusions from the working copy back into the user's model.

Cuts are made only at values that the user's model has, and only what lies between two cuts is
copied. So no internal op or needless respelling reaches the model.
"""

from __future__ import annotations

from collections.abc import Set

import onnx_ir as ir

from companionforge_rewrite.analysis import INTERNAL_DOMAIN
from companionforge_rewrite.engine.editing import Names, remove_unused, take_over
from companionforge_rewrite.engine.working_copy import WorkingCopy
from companionforge_rewrite.graphs import ancestors, is_sorted, needed_nodes
from companionforge_rewrite.registry import DOMAIN


def splice(
    model: ir.Model, copy: WorkingCopy, wanted: Set[ir.Node], *, lazy: bool
) -> dict[ir.Node, ir.Node]:
    """Replace each value that a `wanted` node now computes. Return the copy of each node used."""
    regions = {user: _region(copy, value) for user, value in copy.replaced.items()}
    regions = {
        user: nodes
        for user, nodes in regions.items()
        if not wanted.isdisjoint(nodes) and all(node.domain != INTERNAL_DOMAIN for node in nodes)
    }
    if not regions:
        return {}
    needed, copier = needed_nodes(model.graph), _Copier(model, copy, lazy)
    for nodes in regions.values():
        for node in nodes:
            copier.add(node)
    for user in regions:
        take_over(user, copier.values[copy.replaced[user]])
    remove_unused(model.graph, needed | set(copier.nodes.values()))
    if not is_sorted(model.graph):  # a fused op may now give what earlier nodes read
        model.graph.sort()
    kept = {source: node for source, node in copier.nodes.items() if node.graph is not None}
    for node in kept.values():
        model.opset_imports.setdefault(node.domain, copy.model.opset_imports[node.domain])
    return kept


def _region(copy: WorkingCopy, result: ir.Value) -> list[ir.Node]:
    """The nodes between `result` and the user's values behind it, inputs first."""
    return ancestors([result], lambda value: value is result or value not in copy.user_value)


class _Copier:
    """Inserts copies of working nodes into the user's graph, each before the node it replaces."""

    def __init__(self, model: ir.Model, copy: WorkingCopy, lazy: bool) -> None:
        self._copy, self._names, self._lazy = copy, Names(model), lazy
        self.nodes: dict[ir.Node, ir.Node] = {}
        self.values: dict[ir.Value, ir.Value] = {}

    def add(self, node: ir.Node) -> None:
        if node.outputs[0] in self.values:
            return
        anchor = self._copy.anchor[node]
        assert anchor.graph is not None
        name = self._names.fresh(f"{anchor.name}/{node.op_type}" if anchor.name else node.op_type)
        for slot, value in enumerate(node.outputs):
            self.values[value] = self._value(value, f"{name}_output_{slot}")
        tensor = node.outputs[0].const_value
        if (
            tensor is not None
            and tensor.dtype.is_floating_point()
            and node.outputs[0] not in self._copy.user_value
        ):
            weight = self.values[node.outputs[0]]
            weight.const_value = tensor if self._lazy else ir.Tensor(tensor.numpy(), tensor.dtype)
            weight.const_value.name = weight.name
            anchor.graph.register_initializer(weight)
            return
        inputs = [v and (self._copy.user_value.get(v) or self.values[v]) for v in node.inputs]
        self.nodes[node] = ir.Node(
            node.domain,
            node.op_type,
            inputs,
            list(node.attributes.values()),
            outputs=[self.values[value] for value in node.outputs],
            name=name,
            metadata_props=dict(anchor.metadata_props) if node.domain == DOMAIN else None,
        )
        anchor.graph.insert_before(anchor, self.nodes[node])

    def _value(self, value: ir.Value, stem: str) -> ir.Value:
        # The analysis's names for sizes mean nothing in the model.
        dims = (dim if isinstance(dim, int) else None for dim in value.shape or ())
        shape = None if value.shape is None else ir.Shape(dims)
        return ir.Value(name=self._names.fresh(stem), type=value.type, shape=shape)
