"""Opening the bodies of If, Loop and Scan, so that what is in them can be run and watched."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from companionforge_rewrite.graphs import needed_nodes, subgraphs
from companionforge_rewrite.verification.models import Model, constant_of, fused_within, names
from companionforge_rewrite.verification.pairs import Pair
from companionforge_rewrite.verification.worker import Arrays

_BRANCHES = {True: "then_branch", False: "else_branch"}
_BODIES = {"If": tuple(_BRANCHES.values()), "Loop": ("body",), "Scan": ("body",)}
_PASSING_ON = {"Cast", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
_COMPARISONS = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}


class Body(NamedTuple):
    owner: ir.Node
    attribute: str

    @property
    def graph(self) -> ir.Graph:
        return self.owner.attributes[self.attribute].as_graph()


def bodies_in(graph: ir.Graph) -> list[Body]:
    owners = (node for node in graph if node.domain == "")
    return [Body(node, name) for node in owners for name in _BODIES.get(node.op_type, ())]


def alone(pair: Pair[Any], body: Body) -> tuple[Pair[Any], dict[ir.Node, ir.Node]] | None:
    """Both models up to a body, which runs once whatever its condition and gives the outputs.

    With them comes the copy of each node of the fused one. None if the original has no such body.
    """
    if (other := _counterpart(pair, body)) is None:
        return None
    repeated, sides = _repeated(pair.original, pair.fused), []
    for model, (owner, attribute) in ((pair.original, other), (pair.fused, body)):
        clone, copies = _cloned(model)
        graph, label = clone.graph, _label(body)
        results = _hoist(Body(copies[owner], attribute), repeated, label)
        ends = [_identity(value, f"{label}/output {n}") for n, value in enumerate(results)]
        graph.extend(ends)
        graph.outputs.clear()
        graph.outputs.extend(node.outputs[0] for node in ends)
        needed = needed_nodes(graph)
        graph.remove([node for node in graph if node not in needed])
        sides.append(_edited(model, clone))
    return pair.of(*sides), copies


def along(pair: Pair[Any], feed: Arrays) -> Pair[Any]:
    """Both models, with each If at which they go the same way replaced by that branch."""
    while True:
        theirs, ours = (_taken(model, feed) for model in (pair.original, pair.fused))
        shared = {body: other for body in ours if (other := _counterpart(pair, body)) in theirs}
        if not shared:
            return pair
        repeated, labels = _repeated(pair.original, pair.fused), [*map(_label, shared)]
        pair = pair.of(
            _inlined(pair.original, [*filter(None, shared.values())], repeated, labels),
            _inlined(pair.fused, [*shared], repeated, labels),
        )


def with_rows(model: Model[Any]) -> Model[Any]:
    """The model past its guards for no rows."""
    while usual := [
        body
        for body in bodies_in(model.graph)
        if (guard := guard_of(body.owner)) and guard.attribute != body.attribute
    ]:
        model = _inlined(model, usual, _repeated(model), [*map(_label, usual)])
    return model


class Guard(NamedTuple):
    """The branch of an If that is taken only when `tensor` is empty."""

    attribute: str
    tensor: ir.Value


def guard_of(node: ir.Node) -> Guard | None:
    if node.op_type != "If":
        return None
    test, is_negated = _source(node.inputs[0]), False
    while test is not None and test.op_type == "Not":
        test, is_negated = _source(test.inputs[0]), not is_negated
    holds = [False, True, True]  # for 0, 1 and 2 rows, if the count is itself the condition
    if test is not None and (compare := _COMPARISONS.get(test.op_type)):
        left, right = map(_number, test.inputs)
        if (left is None) == (right is None):
            return None
        holds = [compare(n, right) if left is None else compare(left, n) for n in range(3)]
        test = _source(test.inputs[left is not None])
    if test is None or test.op_type not in ("Shape", "Size") or holds[0] in holds[1:]:
        return None
    assert test.inputs[0] is not None
    return Guard(_BRANCHES[holds[0] != is_negated], test.inputs[0])


def _source(value: ir.Value | None) -> ir.Node | None:
    while value is not None and (node := value.producer()) is not None:
        if node.op_type not in _PASSING_ON:
            return node
        value = node.inputs[0]
    return None


def _number(value: ir.Value | None) -> Any:
    array = constant_of(value)
    return array.item() if array is not None and array.size == 1 else None


def _taken(model: Model[Any], feed: Arrays) -> list[Body]:
    tests = {node: names(node.inputs)[0] for node in model.graph if node.op_type == "If"}
    known = feed | model.compute(sorted({*tests.values()} - {*feed}), feed)
    return [Body(node, _BRANCHES[bool(known[test].item())]) for node, test in tests.items()]


def _counterpart(pair: Pair[Any], body: Body) -> Body | None:
    """The original's body that shares most names with this one, or else its only such body."""

    def signature(each: Body) -> object:
        return each.owner.op_type, each.attribute, len(each.graph.inputs), len(each.graph.outputs)

    def likeness(other: Body) -> tuple[int, int]:
        outer = {*names(other.owner.outputs)} & {*names(body.owner.outputs)}
        return len(outer), len(inner.intersection(names(_values_in(other.graph))))

    inner = {*names(_values_in(body.graph))}
    kin = [each for each in bodies_in(pair.original.graph) if signature(each) == signature(body)]
    best = max(kin, key=likeness, default=None)
    return best if best and (len(kin) == 1 or any(likeness(best))) else None


def _label(body: Body) -> str:
    return f"{names(body.owner.outputs)[0]}/{body.attribute}"


def _values_in(graph: ir.Graph) -> Iterator[ir.Value]:
    yield from dict.fromkeys((*graph.inputs, *graph.initializers.values()))
    for node in graph:
        yield from node.outputs
        for inner in subgraphs(node):
            yield from _values_in(inner)


def _repeated(*models: Model[Any]) -> set[str | None]:
    """The names that several scopes use. Both models must give up the same ones to keep twins."""
    counts = (Counter(value.name for value in _values_in(model.graph)) for model in models)
    return {name for each in counts for name, count in each.items() if name and count > 1}


def _cloned(model: Model[Any]) -> tuple[ir.Model, dict[ir.Node, ir.Node]]:
    clone = model.ir.clone()
    return clone, dict(zip(model.graph.all_nodes(), clone.graph.all_nodes(), strict=True))


def _inlined(
    model: Model[Any], branches: Sequence[Body], repeated: Container[object], labels: Sequence[str]
) -> Model[Any]:
    clone, copies = _cloned(model)
    for (original, attribute), label in zip(branches, labels, strict=True):
        owner = copies[original]
        results = _hoist(Body(owner, attribute), repeated, label)
        ends = [_identity(new, old.name) for old, new in zip(owner.outputs, results, strict=True)]
        ir.convenience.replace_nodes_and_values(
            clone.graph, owner, [owner], ends, owner.outputs, [end.outputs[0] for end in ends]
        )
    return _edited(model, clone)


def _edited(model: Model[Any], clone: ir.Model) -> Model[Any]:
    taken = set()
    for node in sorted(clone.graph, key=lambda node: not fused_within(node)):
        if node.name in taken:  # onnxruntime refuses two nodes of one name
            node.name = ""
        taken.add(node.name)
    return model.edited(clone)


def _identity(value: ir.Value | None, name: str | None) -> ir.Node:
    return ir.node("Identity", [value], outputs=[ir.Value(name=name)])


def _hoist(body: Body, repeated: Container[object], label: str) -> list[ir.Value]:
    """Move a body's nodes in front of its owner, as its first trip, and return their results."""
    inner, outer, tape = body.graph, body.owner.graph, ir.tape.Tape()
    assert outer is not None
    nodes, weights = list(inner), list(inner.initializers.values())
    inner.initializers.clear()
    for value in {*inner.inputs, *weights, *(x for node in nodes for x in node.outputs)}:
        if value.name in repeated:
            value.name = f"{label}/{value.name}"
    for formal, actual in zip(inner.inputs, _first_arguments(body, tape), strict=True):
        bound = tape.op("Identity", [actual], output=ir.Value(name=formal.name))
        formal.replace_all_uses_with(bound, replace_graph_outputs=True)
    for number, value in enumerate(x for node in tape.nodes for x in node.outputs):
        value.name = value.name or f"{label}/argument {number}"
    results = list(inner.outputs)
    inner.outputs.clear()
    inner.remove(nodes)
    for value in weights:
        outer.register_initializer(value)
    outer.insert_before(body.owner, [*tape.nodes, *nodes])
    return results


def _first_arguments(body: Body, tape: ir.tape.Tape) -> Sequence[ir.Value | None]:
    def constant(number: int | bool, like: ir.Value | None = None) -> ir.Value:
        rank = len(like.shape or ()) if like else 0
        return tape.op("Constant", [], {"value": ir.tensor(np.full([1] * rank, number))})

    node = body.owner
    if node.op_type == "Loop":
        trip, goes_on = body.graph.inputs[:2]
        return [constant(0, trip), constant(True, goes_on), *node.inputs[2:]]
    if node.op_type == "Scan":
        count = node.attributes.get_int("num_scan_inputs", 0)
        axes = node.attributes.get_ints("scan_input_axes", [0] * count)
        scanned = zip(node.inputs[-count:], axes, strict=True)
        firsts = [tape.op("Gather", [x, constant(0)], {"axis": axis}) for x, axis in scanned]
        return [*node.inputs[:-count], *firsts]
    return []
