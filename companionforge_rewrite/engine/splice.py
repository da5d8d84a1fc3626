"""Carrying fusions from the working copy back into the user's model.

Cuts are made only at values that the user's model has, and only what lies between two cuts is
copied. So no internal op or needless respelling reaches the model.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Set
from typing import NamedTuple

import onnx_ir as ir

from companionforge_rewrite.analysis import INTERNAL_DOMAIN
from companionforge_rewrite.analysis.builder import PREDECESSOR
from companionforge_rewrite.engine.editing import Names, remove, take_over, unused_nodes
from companionforge_rewrite.engine.working_copy import WorkingCopy
from companionforge_rewrite.graphs import ancestors, is_sorted, needed_nodes
from companionforge_rewrite.registry import DOMAIN


class Spliced(NamedTuple):
    copies: dict[ir.Node, ir.Node]  # of the working nodes that reached the model
    absorbed: dict[ir.Node, list[ir.Node]]


def splice(model: ir.Model, copy: WorkingCopy, wanted: Set[ir.Node], *, lazy: bool) -> Spliced:
    """Replace each value that a `wanted` node now computes."""
    regions = {user: _region(copy, value) for user, value in copy.replaced.items()}
    regions = {
        user: nodes
        for user, nodes in regions.items()
        if not wanted.isdisjoint(nodes) and all(node.domain != INTERNAL_DOMAIN for node in nodes)
    }
    if not regions:
        return Spliced({}, {})
    needed, copier = needed_nodes(model.graph), _Copier(model, copy, lazy)
    for nodes in regions.values():
        for node in nodes:
            copier.add(node)
    for user in regions:
        take_over(user, copier.values[copy.replaced[user]])
    made = set(copier.nodes.values())
    unused = unused_nodes(model.graph, needed | made)
    cuts = [(user, copier.values[copy.replaced[user]]) for user in regions]
    absorbed = _absorbed(cuts, made, [node for node in unused if node not in made])
    remove(unused)
    if not is_sorted(model.graph):  # a fused op may now give what earlier nodes read
        model.graph.sort()
    kept = {source: node for source, node in copier.nodes.items() if node.graph is not None}
    for source, node in kept.items():
        if (first := source.meta.get(PREDECESSOR)) is not None:
            node.metadata_props.clear()
            node.metadata_props.update(first.metadata_props)
            node.name = first.name if copy.anchor[first].graph is None else node.name
        model.opset_imports.setdefault(node.domain, copy.model.opset_imports[node.domain])
    return Spliced(kept, absorbed)


def _absorbed(
    cuts: list[tuple[ir.Value, ir.Value]], made: Set[ir.Node], unused: list[ir.Node]
) -> dict[ir.Node, list[ir.Node]]:
    """The user's nodes that each fused node does away with. Shared ones go to the first."""
    place = {node: number for number, node in enumerate(unused)}
    left = set(unused)
    absorbed: dict[ir.Node, list[ir.Node]] = defaultdict(list)
    for old, new in sorted(cuts, key=lambda cut: place.get(cut[0].producer(), 0)):  # type: ignore[arg-type]
        nodes = ancestors([old], lambda value: value.producer() in left)
        left.difference_update(nodes)
        pending = [new.producer()]
        for node in pending:  # breadth first, to the nearest fused node
            if node is not None and node.domain == DOMAIN:
                absorbed[node] += nodes
                break
            pending += [
                v.producer() for v in (node.inputs if node else ()) if v and v.producer() in made
            ]
    return absorbed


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
        shape = None if value.shape is None or value.type is None else ir.Shape(dims)
        return ir.Value(name=self._names.fresh(stem), type=value.type, shape=shape)
