"""A copy of the model's graph for rules to rewrite freely. It shares the weights."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import ops
from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis.terms import Expr, IsZero, Not, Poly
from companionforge_rewrite.assertions import is_assertion
from companionforge_rewrite.engine.checks import Belief, ValueAxis
from companionforge_rewrite.engine.trust import NOTHING, InputSizes, Trust
from companionforge_rewrite.files import SparseTensor
from companionforge_rewrite.graphs import needed_nodes, subgraphs
from companionforge_rewrite.registry import DOMAIN, VERSION


class WorkingCopy:
    """The copy, and a record of what each part of it stands for in the user's model.

    A node that is no longer needed leaves the graph but keeps its inputs, so that formulas which
    mention it stay true and a later rule can bring it back. Being asked for a shape is a need
    only with `keep_measured`, which is for stages that no tidying follows.
    """

    def __init__(
        self, model: ir.Model, trust: Trust = NOTHING, *, keep_measured: bool = False
    ) -> None:
        self._ties, self._keep_measured = trust.ties, keep_measured
        graph = model.graph.clone()
        graph.opset_imports.setdefault(DOMAIN, VERSION)
        self.model = ir.Model(graph, ir_version=model.ir_version)
        self.facts = Facts(graph)
        self.facts.functions = model.functions
        self.user_value: dict[ir.Value, ir.Value] = {}
        self.anchor: dict[ir.Node, ir.Node] = {}  # the user's node that each one stands in for
        self.replaced: dict[ir.Value, ir.Value] = {}  # the user's values, and what now equals them
        self._pair(graph, model.graph, ())
        fed = set(graph.inputs)
        for value, user in self.user_value.items():
            value.shape = trust.shape_of(user, is_fed=value in fed)
        needed = needed_nodes(graph)
        for node in list(self.anchor)[::-1]:
            if node not in needed:
                self._remove_if_unused(node)

    def _pair(self, clone: ir.Graph, original: ir.Graph, around: tuple[ir.Node, ...]) -> None:
        self.facts.enclosing[clone] = around
        self.user_value.update(zip(clone.inputs, original.inputs, strict=True))
        self.user_value.update((v, original.initializers[n]) for n, v in clone.initializers.items())
        for value in clone.inputs:
            value.const_value = None  # a caller can override an initializer that is an input
        for value in clone.initializers.values():
            if isinstance(value.const_value, SparseTensor):
                value.const_value = None  # folded into new weights, it would not stay sparse
        for node, source in zip(clone, original, strict=True):
            self.anchor[node] = source
            self.user_value.update(zip(node.outputs, source.outputs, strict=True))
            for value in node.outputs:
                value.const_value = None
            for pair in zip(subgraphs(node), subgraphs(source), strict=True):
                self._pair(*pair, (*around, node))

    def learn(self) -> Iterator[ir.Node]:
        """Yield each node once the facts of its outputs are known."""
        graph = self.model.graph
        self._learn_inputs(graph)
        self.inputs = InputSizes(self.facts, graph)
        for tie in self._ties:
            first, second = self.inputs.lengths(tie)
            self.facts.sizes.equate(first, second, graph)
        return self._learn_nodes(graph)

    def _learn_inputs(self, graph: ir.Graph) -> None:
        for value in dict.fromkeys((*graph.inputs, *graph.initializers.values())):
            self.facts.add_input(value)

    def _learn_nodes(self, graph: ir.Graph) -> Iterator[ir.Node]:
        for node in list(graph):
            for subgraph in subgraphs(node):
                self._learn_inputs(subgraph)
                yield from self._learn_nodes(subgraph)
            self.facts.add_node(node)
            if self._keep_measured and is_assertion(node):  # tidying would make it say nothing
                self._learn_asserted(node)
            yield node

    def _learn_asserted(self, assertion: ir.Node) -> None:
        fails = assertion.inputs[1] and self.facts.items(assertion.inputs[1])
        match fails:
            case (Not(IsZero(Poly((((first,), -1), ((second,), 1))))),):
                self.facts.sizes.equate(first, second, assertion.graph)

    def beliefs(self) -> list[Belief]:
        """The declared shapes of the user's values that the analysis had to rely on."""
        sizes, given = self.facts.sizes, set(self.model.graph.inputs)

        def dim(value: ir.Value, axis: int, size: Expr) -> int | ValueAxis | None:
            if isinstance(size, int):
                return size
            owner, number = sizes.first_declared[size]
            return None if (owner, number) == (value, axis) else (self.user_value[owner], number)

        return [
            Belief(user, tuple(dim(value, axis, size) for axis, size in enumerate(shape)))
            for value, shape in sizes.declarations.items()
            if (user := self.user_value.get(value)) and value not in given
            if not user.is_initializer()
        ]

    def onto(self, twin: Mapping[Any, Any]) -> WorkingCopy:
        """The same, as a copy of a clone of the user's model, whose parts `twin` gives."""
        other = copy.copy(self)
        other.user_value = {value: twin[user] for value, user in self.user_value.items()}
        other.anchor = {node: twin[user] for node, user in self.anchor.items()}
        other.replaced = {twin[user]: value for user, value in self.replaced.items()}
        return other

    def settle(self) -> None:
        """Record what can be known only once every node has been learned."""
        self.facts.end_canonicalising()
        self.facts.publish_all()
        for node in list(self.model.graph.all_nodes())[::-1]:
            if not self._is_in_use(node):
                self.facts.measured_only.add(node)

    def replace(
        self, root: ir.Node, old: Sequence[ir.Value], new: Sequence[ir.Value]
    ) -> list[ir.Node]:
        """Put `new`, and the nodes behind it, in place of `old`. Return those not seen before."""
        # Each of the user's values needs a node of its own to hand its name to.
        new = [ir.node("Identity", [v]).outputs[0] if v in self.user_value else v for v in new]
        nodes = ops.nodes_of(*new)
        made = [node for node in nodes if node not in self.anchor]
        assert root.graph is not None
        root.graph.insert_before(root, nodes)
        for node in nodes:
            self.anchor.setdefault(node, self.anchor[root])
            self.facts.add_node(node)
        for before, after in zip(old, new, strict=True):
            self.facts.replace(before, after)
            before.replace_all_uses_with(after, replace_graph_outputs=True)
            if (user := self.user_value.get(before)) is not None:
                self.user_value[after], self.replaced[user] = user, after
        pending = [value.producer() for value in old]
        while pending:
            if (unused := pending.pop()) is not None:
                removed = self._remove_if_unused(unused)
                pending += [value.producer() for node in removed for value in node.inputs if value]
        return made

    def accept_offers(self) -> list[ir.Node]:
        """Switch to the values that rules have offered, where that makes no cycle."""
        made = []
        for old, (new, is_safe) in self.facts.offers.items():
            node = old.producer()
            if node is None or node.graph is None or not (old.uses() or old.is_graph_output()):
                continue
            if is_safe or self.facts.can_feed(new, old):
                made += self.replace(node, [old], [new])
        self.facts.offers.clear()
        return made

    def _remove_if_unused(self, node: ir.Node) -> list[ir.Node]:
        """A Shape node may still ask after what is removed; the tidy stage sees to that."""
        if node.graph is None or self._is_in_use(node):
            return []
        inner = [part for subgraph in subgraphs(node) for part in subgraph.all_nodes()]
        self.facts.measured_only.update(inner)  # they stay in their graph, but need nothing
        node.graph.remove(node)
        return [node, *inner]

    def _is_in_use(self, node: ir.Node) -> bool:
        return any(
            v.is_graph_output() or self.facts.consumers(v, or_shape=self._keep_measured)
            for v in node.outputs
        )
