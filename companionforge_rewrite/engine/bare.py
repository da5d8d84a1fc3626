"""Plain onnxscript rules, run on the model itself, behind guards against the matcher's faults."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import MatchResult, RewriteRule, RewriteRuleSet
from onnxscript.rewriter._rewrite_rule import ReplacementSubgraph
from onnxscript.rewriter.pattern import Constant

from companionforge_rewrite import ops
from companionforge_rewrite.engine.editing import Names, remove, unused_nodes
from companionforge_rewrite.engine.rule import root_of
from companionforge_rewrite.errors import RuleError
from companionforge_rewrite.graphs import all_nodes, ancestors, bodies, needed_nodes
from companionforge_rewrite.report import Layer

# A rule that fires this often for each node of the model is matching its own output.
REWRITES_PER_NODE = 32


class _Guarded:
    """Stands in for a rule in onnxscript's loop."""

    def __init__(self, rule: RewriteRule, names: Names, budget: int, log: list[Layer]) -> None:
        self._rule, self._root, self._names = rule, root_of(rule), names
        self._budget, self._log = budget, log

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rule, name)

    def try_rewrite(
        self, model: ir.Model, graph: ir.Graph | ir.Function, node: ir.Node, **options: Any
    ) -> ReplacementSubgraph | None:
        if self._root not in (None, node.op_identifier()):
            return None
        change = self._rule.try_rewrite(model, graph, node, **options)
        if change is None or options.get("tracer") or not _constants_hold(change.match):
            return None
        if _makes_cycle(change) or (change.new_initializers and isinstance(graph, ir.Function)):
            return None
        self._budget -= 1
        if self._budget < 0:
            raise RuleError(f"rule {self._rule} keeps matching its own output")
        for initializer in change.new_initializers:
            initializer.name = self._names.fresh(initializer.name or "constant")
        # onnxscript gives each result the name of what it replaces, even if it is a model's input.
        change.new_outputs = [
            ir.node("Identity", [value]).outputs[0]
            if value.graph or not value.producer()
            else value
            for value in change.new_outputs
        ]
        change.new_nodes = list(
            dict.fromkeys([*change.new_nodes, *ops.nodes_of(*change.new_outputs)])
        )
        for made in change.new_nodes:
            for imports in (graph.opset_imports, model.opset_imports):
                imports.setdefault(made.domain, 1)
        self._log.append(Layer.of(str(self._rule), change.new_nodes, node, change.match.nodes))
        return change


def _constants_hold(match: MatchResult) -> bool:
    """Whether no caller can override the pattern's constants, and its integers match exactly."""
    for pattern, value in match.value_bindings.items():
        if isinstance(pattern, Constant):
            assert value.const_value is not None
            is_integer = value.const_value.dtype.is_integer()
            if value.is_graph_input() or (
                is_integer and value.const_value.numpy().tolist() != pattern.value
            ):
                return False
    return True


def _makes_cycle(change: ReplacementSubgraph) -> bool:
    """Whether a rule with several results needs, as an input, something computed from one."""
    results = set(change.match.outputs)
    if len(results) < 2:
        return False
    behind = ancestors(change.new_outputs, lambda _: True)
    return any(not results.isdisjoint(node.inputs) for node in behind)


def apply_bare_rules(model: ir.Model, rules: Sequence[RewriteRule], **options: Any) -> list[Layer]:
    """`options` are those of `RewriteRuleSet.apply_to_model`."""
    if not rules:
        return []
    rules = list(RewriteRuleSet(rules, commute=options.pop("commute", False)))
    log: list[Layer] = []
    names, budget = Names(model), REWRITES_PER_NODE * sum(1 for _ in all_nodes(model))
    guarded = RewriteRuleSet([_Guarded(rule, names, budget, log) for rule in rules])  # type: ignore[misc]
    guarded.remove_unused_nodes = False
    needed = needed_nodes(model.graph)
    if guarded.apply_to_model(model, **options):
        for graph in bodies(model):
            graph.sort()
        remove(unused_nodes(model.graph, needed))
    return log
