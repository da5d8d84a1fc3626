"""Telling a fault from a logit that rounds across a threshold, and so changes a whole mesh.

A divisor near zero is of the same kind: a vertex between two such logits may land anywhere.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

import onnx_ir as ir

from companionforge_rewrite.comparison import Comparison, compare, first_place, is_float
from companionforge_rewrite.verification.models import describe, names
from companionforge_rewrite.verification.outcome import Crossing
from companionforge_rewrite.verification.pairs import Pair
from companionforge_rewrite.verification.worker import Arrays

_DIVISIONS = {"Div", "Reciprocal"}
_STEPS = {
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "Sign", "NonZero"),
    *("Round", "Floor", "Ceil", "ArgMax", "ArgMin", "Hardmax", "TopK", "ThresholdedRelu"),
    *("QuantizeLinear", "DynamicQuantizeLinear"),
}


class _Decision(NamedTuple):
    """A twin that a step function makes from the twins `sources`."""

    result: str
    node: ir.Node
    sources: list[str]


def _is_step(node: ir.Node, varying: Container[str]) -> bool:
    if node.op_type in _DIVISIONS:
        return names(node.inputs)[-1] in varying
    if node.op_type == "Cast":
        return node.attributes.get_int("to") not in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
    return node.op_type in _STEPS


def _decisions(pair: Pair[Any]) -> list[_Decision]:
    twins, varying, found = set(pair.twins), set(pair.fused.varying), []
    for name in pair.twins:
        nodes, sources = pair.fused.region([name], twins)
        if sources and (steps := [node for node in nodes if _is_step(node, varying)]):
            found.append(_Decision(name, steps[0], sources))
    return found


def explain(pair: Pair[Any], feed: Arrays) -> tuple[list[Comparison], list[Crossing]] | None:
    """The crossings that alone make the outputs differ, and the outputs' errors without them.

    Where a decision differs though its floats agree, the fused model goes on from the original's
    floats. So everything before and after a crossing is still compared. No more values than these
    are looked at, since making a value an output can change how onnxruntime rounds it.
    """
    if not (decisions := _decisions(pair)):
        return None
    outputs = pair.original.outputs
    watched = list(dict.fromkeys(outputs + [n for d in decisions for n in (*d.sources, d.result)]))
    expected = pair.original.compute(watched, feed)
    hidden = set(watched) - set(outputs)
    pinned: Arrays = {}
    actual: Arrays = {}
    crossings: list[Crossing] = []
    while True:
        actual |= pair.fused.compute([n for n in watched if n not in pinned], feed | pinned)
        comparisons = pair.compare(actual, expected)
        results = [c for c in comparisons if c.name not in hidden]
        if not any(result.difference for result in results):
            return (results, crossings) if crossings else None
        differing = {c.name: c.difference for c in comparisons if c.difference}
        # A step of a narrow float is within its own tolerance, but not within that of the outputs.
        stepped = (d for d in decisions if _has_stepped(d, pinned, actual, expected))
        decision = next((d for d in decisions if d.result in differing), None)
        if decision is None or differing.keys() & decision.sources:
            decision = next(stepped, None)
        if decision is None or differing.keys() & decision.sources:
            return None
        unpinned = (name for name in decision.sources if name in expected and name not in pinned)
        if not (floats := [name for name in unpinned if is_float(expected[name].dtype)]):
            return None
        if decision.node.op_type in _DIVISIONS:
            kind, detail = "division", differing[decision.result]
        else:
            kind, detail = "threshold", _example(decision, floats[0], actual, expected)
        crossings.append(Crossing(kind, describe(decision.node), tuple(floats), detail))
        pinned |= {name: expected[name] for name in floats}


def _has_stepped(decision: _Decision, pinned: Arrays, actual: Arrays, expected: Arrays) -> bool:
    result, node, sources = decision
    is_open = (
        node.op_type not in _DIVISIONS
        and result in expected
        and pinned.keys() < {*pinned, *sources}
    )
    return is_open and bool(compare(result, actual[result], expected[result], 0).difference)


def _example(decision: _Decision, source: str, actual: Arrays, expected: Arrays) -> str:
    now, before = actual[decision.result], expected[decision.result]
    is_direct = decision.result in names(decision.node.outputs)
    if not is_direct or not now.shape == before.shape == expected[source].shape:
        return ""
    place = first_place(now != before)
    return (
        f"{source}{list(place)} is {actual[source][place]!s}, not {expected[source][place]!s}, "
        f"and {(now != before).sum()} of {now.size} decisions change"
    )
