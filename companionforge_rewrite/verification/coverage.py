"""Whether the comparison has seen each fused node at work.

Outputs that agree say nothing of a node that did not run, had no rows, or was multiplied by zero.
So a node counts as seen only if its layer agrees with the original's, and changes when the node's
features are blanked. Bodies are run alone, as no input may lead into them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from companionforge_rewrite import registry
from companionforge_rewrite.comparison import compare
from companionforge_rewrite.errors import InputError, ModelError, RunError
from companionforge_rewrite.graphs import ancestors, reads
from companionforge_rewrite.verification import bodies, locating, trials
from companionforge_rewrite.verification.bodies import Body
from companionforge_rewrite.verification.feeds import Case
from companionforge_rewrite.verification.locating import Fault
from companionforge_rewrite.verification.models import Model, constant_of, fused_within, operands_of
from companionforge_rewrite.verification.pairs import Pair
from companionforge_rewrite.verification.worker import Arrays

# The operand that each op's first output is made of.
_MATERIAL = ("features", "value", "flags", "cases", "inside")
_NEGLIGIBLE_WEIGHT = 1e-6


@dataclass
class Coverage:
    """`make_up` gives inputs for a body that the model's own do not suit."""

    make_up: Callable[[Pair[Any]], Sequence[Case]]
    strict: bool

    def unseen(
        self, pair: Pair[Any], nodes: Collection[ir.Node], cases: Sequence[Case]
    ) -> list[ir.Node]:
        """Those of `nodes` that these cases show nothing of. Raises Fault if one is wrong."""
        left = set(nodes)
        for body in bodies.bodies_in(pair.fused.graph):
            if inside := left.intersection(body.graph.all_nodes()):
                left -= inside - self._unseen_in(pair, body, inside, cases)
        if left:
            # A node that one case shows to be right may still be wrong on another.
            for case in cases:
                left -= _seen(pair, left, case.feed)
        return [node for node in nodes if node in left]

    def _unseen_in(
        self, pair: Pair[Any], body: Body, nodes: set[ir.Node], cases: Sequence[Case]
    ) -> set[ir.Node]:
        needing_rows = {node for node in nodes if not _never_has_rows(node, body)}
        if (opened := bodies.alone(pair, body)) is None:
            return needing_rows
        inner, copies = opened
        suitable = self._agreeing(inner, cases)
        left = self.unseen(inner, [copies[node] for node in nodes], suitable)
        if needing_rows and len(suitable) < len(cases):
            with contextlib.suppress(InputError, ModelError):
                suitable = self._agreeing(inner, self.make_up(inner))
                still = self.unseen(inner, [copies[node] for node in nodes], suitable)
                left = [node for node in left if node in still]
        return {node for node in needing_rows if copies[node] in left}

    def _agreeing(self, pair: Pair[Any], cases: Iterable[Case]) -> list[Case]:
        """A body that is run out of turn may meet input that it was not built for."""
        agreeing = []
        for case in cases:
            with contextlib.suppress(RunError, ModelError):
                _, fault = trials.attempt(pair, case, self.strict)
                if fault is None:
                    agreeing.append(case)
                elif not fault.is_refusal:
                    raise fault
        return agreeing


def _never_has_rows(node: ir.Node, body: Body) -> bool:
    """Whether it works on a tensor that is empty whenever its branch is taken."""
    guard = bodies.guard_of(body.owner)
    if guard is None or guard.attribute != body.attribute:
        return False
    return any(guard.tensor in reads(each) for each in ancestors(node.outputs, lambda _: True))


def _seen(pair: Pair[Any], nodes: set[ir.Node], feed: Arrays) -> set[ir.Node]:
    known = {*pair.twins, *feed}
    regions = [(x.results, pair.fused.region(x.results, known)) for x in pair.layers(known)]
    results = [name for wanted, _ in regions for name in wanted]
    watched = sorted({*results, *(name for _, x in regions for name in x.inputs)} - {*feed})
    try:
        expected = pair.original.compute(results, feed)
        actual = pair.fused.compute(watched, feed)
        if differing := pair.differences(actual, expected).keys():
            values = locating.original_values(pair, feed)
            if culprit := locating.diverging_layer(pair, values, with_bodies=False):
                if _names_agree(pair, feed, {x: actual[x] for x in results if x in actual}):
                    raise Fault(pair, feed, culprit)
                return _seen(pair.without_twins(), nodes, feed)
        on_cpu = pair.fused.using("cpu")
        before = feed | (actual if pair.fused.backend == "cpu" else on_cpu.compute(watched, feed))
    except (RunError, ModelError):
        return set()
    seen: set[ir.Node] = set()
    for wanted, region in regions:
        is_compared_alone = not any(fused_within(x) not in ([], [x]) for x in region.nodes)
        if is_compared_alone or differing.isdisjoint(wanted):
            for node in (part for each in region.nodes for part in fused_within(each)):
                if node in nodes and node not in seen and _matters(on_cpu, node, wanted, before):
                    seen.add(node)
    return seen


def _names_agree(pair: Pair[Any], feed: Arrays, values: Arrays) -> bool:
    """Whether the fused model's `values` are what the original means by their names.

    If so, they take the original to the fused model's outputs. After renaming they need not be.
    """
    if not (inner := {name: x for name, x in values.items() if name not in pair.original.outputs}):
        return True
    try:
        substituted = pair.original.compute(pair.original.outputs, feed | inner)
    except (RunError, ModelError):
        return False
    return not pair.differences(pair.fused.run(feed), substituted)


def _matters(model: Model[Any], node: ir.Node, results: list[str], before: Arrays) -> bool:
    given = {name: array for name, array in before.items() if name not in results}
    try:
        with _spoilt(node):
            after = model.compute(results, given)
    except RunError:
        return True
    changes = (compare(name, x, before[name], 0) for name, x in after.items() if name in before)
    return any(c.difference and c.error != 0 and 0 not in c.shape for c in changes)


@contextlib.contextmanager
def _spoilt(node: ir.Node) -> Iterator[None]:
    """For the time being, the node reads zeros in place of what it works on."""
    slot, is_bias = _material(node)
    value, graph, tape = node.inputs[slot], node.graph, ir.tape.Tape()
    assert value is not None
    assert graph is not None
    is_bfloat16 = value.dtype == ir.DataType.BFLOAT16  # onnxruntime has no arithmetic for it
    wide = tape.op("Cast", [value], {"to": ir.DataType.FLOAT}) if is_bfloat16 else value
    other = tape.op("Cos", [wide]) if is_bias else tape.op("Sub", [wide, wide])
    if is_bfloat16:
        other = tape.op("Cast", [other], {"to": ir.DataType.BFLOAT16})
    for number, new in enumerate(tape.nodes):
        new.name = new.outputs[0].name = f"{value.name}/spoilt {number}"
    graph.insert_before(node, tape.nodes)
    node.replace_input_with(slot, other)
    try:
        yield
    finally:
        node.replace_input_with(slot, value)
        graph.remove(tape.nodes, safe=True)


def _material(node: ir.Node) -> tuple[int, bool]:
    """Which input to spoil, and whether it is a bias, which may be zero already."""
    (form, _), operands, result = registry.form_of(node), operands_of(node), node.outputs[0]
    is_read = result.uses() or result.is_graph_output()
    if form.outputs[0].dtypes == registry.FLOATS and not is_read:  # it is there for its coords
        return next(n for n, x in enumerate(form.inputs) if x.dtypes != registry.FLOATS), False
    weight = constant_of(node.inputs[operands.index("weight")]) if "weight" in operands else None
    # The last layer of a residual block often starts at zero.
    if weight is not None and np.abs(weight).max(initial=0) < _NEGLIGIBLE_WEIGHT:
        return operands.index("bias"), True
    return next(n for n, name in enumerate(operands) if name in _MATERIAL), False
