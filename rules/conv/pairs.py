"""Convolutions by pair lists, in which each pair's product is added to its target row.

out[m, o] = bias[o] + sum over pairs p with target(p) == m, and channels c, of
            features[source(p), c] * weight[o, tap(p), c]
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import (
    MatchFailureError,
    Stage,
    check_shape,
    ops,
    rule,
    rule_per_op,
)
from companionforge_rewrite.analysis import INTERNAL_DOMAIN, Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import as_given, variable
from companionforge_rewrite.analysis.logic import within
from companionforge_rewrite.analysis.pairs import equalities
from companionforge_rewrite.analysis.terms import Expr, reads_data, variables
from companionforge_rewrite.analysis.transform import assume, substitute
from companionforge_rewrite.analysis.views import sliced_from, without_views
from companionforge_rewrite.registry import FLOATS

from ..lookup.strides import Striding, striding_of_pairs
from .kernel import kernel_weight
from .strided import fuse_inverse, fuse_strided
from .sums import Summand, float_sum, summands_with
from .taps import MAX_TAPS, Features

INT64 = ir.DataType.INT64


@dataclass(frozen=True)
class Pairs:
    """One list. `weight` is in terms of `tap_axis`, of which each pair takes `tap`."""

    pair: t.Var
    source: Expr
    tap: Expr
    target: Expr
    features: Features
    tap_axis: Expr
    weight: Expr

    @property
    def tap_count(self) -> Expr:
        return t.bounds(self.tap_axis)[1] + 1


def _picked(facts: Facts, element: Expr, pair: t.Var, name: str) -> tuple[Expr, Expr, Expr] | None:
    """An element in which each pair picks at most one index: it, an axis for that, and the pick."""
    while (
        isinstance(element, t.Load) and pair in element.variables and not reads_data(*element.index)
    ):
        earlier = facts.definition(element)
        if not isinstance(earlier, t.Load):
            break  # each row is a pair, as where a strided convolution has one parent
        element = earlier
    if not isinstance(element, t.Load):
        return None
    parts = (t.polynomial({m: 1}) for digit in element.index for m, _ in t.monomials(digit))
    match [part for part in dict.fromkeys(parts) if pair in variables(part)]:
        case []:
            return element, 0, 0
        case [t.Term() as pick] if pick.variables == {pair} and pick.low >= 0:
            sizes = dict(zip(element.index, facts.shape(element.value) or (), strict=True))
            whole = variable(
                name, sizes.get(pick) or pick.limit() or int(min(pick.high, MAX_TAPS)) + 1
            )
            return substitute(element, {pick: whole}), whole, pick
    return None


def _read(facts: Facts, term: Expr, row: t.Var, out: Expr) -> Pairs | None:
    match term:
        case t.Sum(pair, t.Select(hit, update, 0)):
            targets = equalities(hit, pair) or []
        case _:  # one pair for each output row, as where an inverse convolution has one parent
            pair, update, targets = row, term, [(row, row)]
    while isinstance(update, t.Load) and (update is term or facts.is_private(update.value)):
        update = facts.definition(update) or 0  # unsettled, so that a weight keeps its tap axis
    match update, targets:
        case t.Sum(inner, t.Apply("Mul", _, factors)), [(target, at)] if at == row:
            rows, weights = sorted(factors, key=lambda factor: out in variables(factor))
        case _:
            return None
    if not within(target, row.extent):
        return None  # a slice of a longer result, whose last row may collect what is unwanted
    channel = variable("channel", inner.extent)
    source = _picked(facts, substitute(rows, {inner: channel}), pair, "source")
    weight = _picked(facts, substitute(weights, {inner: channel}), pair, "tap")
    if (
        not source
        or not weight
        or source[1] == 0
        or variables(source[0]) != variables(source[1], channel)
    ):
        return None
    if t.bounds(weight[1])[1] >= MAX_TAPS or (
        weight[1] == 0 and (pair is row or source[2] is pair)
    ):
        return None
    features = Features(sliced_from(facts, facts.settle(source[0])), source[1], channel)
    read, tap, target = (without_views(facts, pick) for pick in (source[2], weight[2], target))
    return Pairs(pair, read, tap, target, features, weight[1], facts.settle(weight[0]))


def _is_pairs(term: Pairs | Expr) -> bool:
    return isinstance(term, Pairs)


def pair_sum(op: Any, out: ir.Value) -> ir.Value | None:
    """Products that are scatter-added by pair lists become PairSum(features, weight, bias)."""
    facts = Facts.of(out)
    shape = facts.shape(out) or ()
    if out.dtype not in FLOATS or len(shape) != 2 or shape[0] == 1 or not isinstance(shape[1], int):
        return None
    row, channel = t.Var("row", shape[0]), variable("out", shape[1])

    def read(summand: Summand) -> Pairs | Expr:
        is_bias = row not in variables(summand.term)
        return (None if is_bias else _read(facts, summand.term, row, channel)) or summand.term

    terms = summands_with(facts, t.Load(out, (row, channel)), read, _is_pairs)
    lists = tuple(term for term in terms if isinstance(term, Pairs))
    bias = [term for term in terms if not isinstance(term, Pairs)]
    taps = t.total(pairs.tap_count for pairs in lists)
    if row in variables(*bias) or len({pairs.features for pairs in lists}) != 1 or taps == 1:
        return None
    glue, features = Glue(facts), lists[0].features
    if not reads_data(features.element):
        return None
    weights = [glue.like(out, p.weight, (channel, p.tap_axis, features.channel)) for p in lists]
    operands = [
        glue.like(out, features.element, (features.row, features.channel)),
        glue.concat(weights, axis=1),
        glue.like(out, float_sum(out.dtype, bias), (channel,)),
    ]
    reads = tuple(part for pairs in lists for part in (pairs.source, pairs.tap, pairs.target))
    return glue.idiom("PairSum", operands, shape, lists, reads)


def _pair_sum(op: Any, features: Any, weight: Any, bias: Any) -> Any:
    return op.PairSum(
        features, weight, bias, _domain=INTERNAL_DOMAIN, _allow_other_inputs=True, _outputs=["out"]
    )


def _striding(facts: Facts, pairs: Pairs, coarse: Expr, fine: Expr) -> Striding | None:
    striding = striding_of_pairs(facts, pairs.pair, coarse, fine)
    if striding and (pairs.tap_count, assume([], facts.trace(pairs.tap))) != (
        len(striding.offsets),
        striding.row_and_tap(t.Kept(striding.selection, pairs.pair))[1],
    ):
        raise MatchFailureError("the pairs are not the taps that made the output sites")
    return striding


@rule("conv.pairs.strided", Stage.FUSE, _pair_sum)
def strided(
    op: Any, out: ir.Value, features: ir.Value, weight: ir.Value, bias: ir.Value
) -> ir.Value | None:
    """Pairs that join each voxel to the sites that its taps reach are a strided or inverse form."""
    (pairs, *others), facts = out.meta["meaning"], Facts.of(out)
    glue, layer = Glue(facts, features), (features, weight, bias)
    forward = None if others else _striding(facts, pairs, pairs.target, pairs.source)
    striding = forward or (None if others else _striding(facts, pairs, pairs.source, pairs.target))
    if striding is None:
        return None
    rows = glue.shape(out)[0]
    if rows != glue.shape(striding.unique.outputs[0] if forward else striding.coords)[0]:
        raise MatchFailureError("the output has other rows than the pairs reach")
    if not forward:
        return fuse_inverse(glue, layer, striding)
    row = t.Var("row", rows)
    sites = striding.sites(None, row)
    return fuse_strided(glue, layer, striding, striding.offsets, sites, row, repeats="sum")


@rule("conv.pairs.indexed", Stage.FUSE, _pair_sum)
def indexed(
    op: Any, out: ir.Value, features: ir.Value, weight: ir.Value, bias: ir.Value
) -> ir.Value:
    """Any other PairSum becomes a SparseConv3D that takes the graph's lists."""
    lists, glue = out.meta["meaning"], Glue(Facts.of(out), features)
    dims: dict[str, Any] = {}
    check_shape(dims, features, ["rows", "in"])
    check_shape(dims, weight, ["out", "taps", "in"])
    check_shape(dims, bias, ["out"])

    def joined(entries: list[Expr]) -> ir.Value:
        columns = zip(entries, lists, strict=True)
        return glue.concat([glue.tensor(entry, (p.pair,), INT64) for entry, p in columns], 0)

    rows, out_rows = glue.shape(features)[0], glue.shape(out)[0]
    firsts = [t.total(p.tap_count for p in lists[:n]) for n in range(len(lists))]
    fused = ops.sparse_conv3d(
        features,
        kernel_weight(glue, weight),
        bias,
        sources=joined([as_given(pairs.source, rows) for pairs in lists]),
        taps=joined([pairs.tap + first for pairs, first in zip(lists, firsts, strict=True)]),
        targets=joined([as_given(pairs.target, out_rows) for pairs in lists]),
        out_rows=glue.tensor(out_rows, (), INT64),
    )
    return glue.adopt(fused, glue.shape(out))


_LAST_OPS = ("Add", "Einsum", "Gather", "GatherND", "ScatterND", "ScatterElements", "Squeeze")

RULES = [
    *rule_per_op("conv.pair_sum", Stage.LIFT, _LAST_OPS, pair_sum),
    strided,
    indexed,
]
