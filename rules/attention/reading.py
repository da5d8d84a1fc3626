"""Reading a product as `softmax(scores) @ value`, whichever axes play which part."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError, near_miss
from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.pairs import expand_pairwise
from companionforge_rewrite.analysis.terms import Expr, variables
from companionforge_rewrite.analysis.views import behind_views, sliced_from, unfold
from companionforge_rewrite.graphs import ancestors
from companionforge_rewrite.registry import FLOATS

from .scores import Scores, read_scores


@dataclass(frozen=True)
class Attention:
    """`out[row, heads, channels] = sum over other of softmax(scores) * value`"""

    out: t.Load
    softmax: ir.Value
    row: t.Var
    other: t.Var
    heads: tuple[t.Var, ...]
    channels: tuple[t.Var, ...]
    scores: Scores
    value: Expr


def read_attention(facts: Facts, out: ir.Value, *, needs_mask: bool = True) -> Attention | None:
    """None unless `out` is attention, by default under a mask that data decides."""
    axes = facts.axes(out)
    if axes is None:
        return None
    match unfold(facts, t.Load(out, axes)):
        case t.Sum(other, t.Apply("Mul", _, factors)):
            for weights, value in (factors, factors[::-1]):
                if (softmax := _softmax_behind(facts, weights)) is not None:
                    return _read(facts, t.Load(out, axes), other, softmax, value, needs_mask)
    return None


def _softmax_behind(facts: Facts, element: Expr) -> t.Load | None:
    """The softmax that an element copies, past casts and the exporters' guard against NaN."""
    while isinstance(element := behind_views(facts, element), t.Load):
        if _input_of("Softmax", element) is not None:
            return element
        match unfold(facts, element):
            case t.Apply("Cast", dtype, (inner,)) if dtype in FLOATS:
                element = inner
            # A row always attends to itself, so finite scores give no NaN.
            case t.Select(t.Load() as test, 0, inner) if tested := _input_of("IsNaN", test):
                if behind_views(facts, tested) != behind_views(facts, inner):
                    break
                element = inner
            case _:
                break
    return None


def _input_of(op_type: str, element: t.Load) -> t.Load | None:
    node = element.value.producer()
    if node is None or node.op_identifier() != ("", op_type, "") or node.inputs[0] is None:
        return None
    return t.Load(node.inputs[0], element.index)


def _read(
    facts: Facts, out: t.Load, other: t.Var, softmax: t.Load, value: Expr, needs_mask: bool
) -> Attention | None:
    axes = [axis for axis in out.index if isinstance(axis, t.Var)]
    rows = [axis for axis in axes if axis not in variables(value)]
    if len(rows) > 1:  # heads that share their values
        rows = [axis for axis in rows if axis.extent == other.extent]
    channels = [axis for axis in axes if axis not in softmax.variables]
    heads = [axis for axis in axes if axis not in rows + channels]
    logits, node = _input_of("Softmax", softmax), softmax.value.producer()
    if len(rows) != 1 or rows[0] in channels or logits is None or node is None:
        return None
    formula = expand_pairwise(facts, logits, rows[0], other)
    if (
        isinstance(formula, t.Apply)
        and formula.op == "Sub"
        and _is_row_maximum(formula.operands[1], other)
    ):
        formula = formula.operands[0]  # which a softmax takes no notice of
    conditions = [choice.condition for choice in t.find(t.Select, formula)]
    if needs_mask and not any(
        t.reads_data(condition) and other in variables(condition) for condition in conditions
    ):
        return None

    axis = node.attributes.get_int("axis", -1) % len(softmax.index)
    along = [number for number, digit in enumerate(softmax.index) if other in variables(digit)]
    is_whole = (
        softmax.index[axis] == other and (facts.shape(softmax.value) or ())[axis] == other.extent
    )
    if along != [axis] or not is_whole:
        raise near_miss(
            "the softmax does not run over all the keys of a query",
            "Take the softmax along the axis of the keys.",
            node,
        )
    if _is_used_elsewhere(facts, softmax.value, out.value):
        raise near_miss(
            "the attention weights are used elsewhere too",
            "Do not return or reuse the weights, so that they need not be made.",
            node,
        )
    scores = read_scores(formula, softmax.value).with_query_first(facts, other)
    if other in variables(scores.query) or rows[0] in variables(scores.key):
        raise MatchFailureError("the scores are not products of queries and keys", node)
    if not variables(scores.query, scores.key).isdisjoint(channels):
        raise MatchFailureError("the scores differ between output channels", node)
    value = sliced_from(facts, value)
    return Attention(
        out, softmax.value, rows[0], other, tuple(heads), tuple(channels), scores, value
    )


def _is_row_maximum(term: Expr, other: t.Var) -> bool:
    node = term.value.producer() if isinstance(term, t.Load) else None
    return node is not None and node.op_type == "ReduceMax" and other not in variables(term)


def _is_used_elsewhere(facts: Facts, softmax: ir.Value, out: ir.Value) -> bool:
    """If so the original has to stay, and a fused node would only add to the work."""
    between = set(ancestors([out], lambda value: facts.order(value) >= facts.order(softmax)))
    pending = [softmax]
    while pending:
        value = pending.pop()
        if value is not out:
            users = facts.consumers(value)
            if value.is_graph_output() or not between.issuperset(users):
                return True
            pending += [result for user in users for result in user.outputs]
    return False
