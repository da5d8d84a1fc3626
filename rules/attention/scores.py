"""Reading the input of a softmax as scaled dot products under a mask."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

import onnx_ir as ir

from companionforge_rewrite import near_miss
from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.logic import not_
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.analysis.views import sliced_from, unfold
from companionforge_rewrite.registry import FLOATS


@dataclass(frozen=True)
class Mask:
    """Where `keep` fails, `value` is added to the score or written over it."""

    keep: Expr
    value: float
    mode: Literal["add", "fill"]


@dataclass(frozen=True)
class Scores:
    """`scale * sum over channel of query * key`, under some masks."""

    channel: Expr
    query: Expr
    key: Expr
    scale: float = 1.0
    masks: tuple[Mask, ...] = ()
    gains: tuple[tuple[ir.DataType, Expr], ...] = ()  # factors that vary, as by head

    def scaled(self, factor: float) -> Scores:
        masks = tuple(replace(mask, value=mask.value * factor) for mask in self.masks)
        return replace(self, scale=self.scale * factor, masks=masks)

    def masked(self, mask: Mask) -> Scores:
        match self.masks:
            case (*earlier, Mask(keep, value, "fill")) if mask.mode == "add" and keep == mask.keep:
                return replace(self, masks=(*earlier, Mask(keep, value + mask.value, "fill")))
        return replace(self, masks=(*self.masks, mask))

    def with_query_first(self, facts: Facts, other: t.Var) -> Scores:
        """Tell the factors apart by the row that is attended to, and take the scale off them."""
        factors = sorted((self.query, self.key), key=lambda factor: other in t.variables(factor))
        (query, first), (key, second) = (_unscaled(facts, factor) for factor in factors)
        for dtype, gain in self.gains:
            query = t.Apply("Mul", dtype, (query, gain))
        return replace(self, query=query, key=key, scale=self.scale * first * second, gains=())


def scaling(term: Expr | None) -> tuple[Expr, float] | None:
    """Split a term into what is scaled and a finite factor."""
    match term:
        case t.Apply("Mul", _, (int() | float() as factor, x) | (x, int() | float() as factor)):
            return (x, factor) if math.isfinite(factor) and factor else None
        case t.Apply("Div", _, (x, int() | float() as divisor)):
            return (x, 1 / divisor) if math.isfinite(divisor) and divisor else None
    return None


def _added_mask(term: Expr) -> Mask | None:
    match term:
        case t.Select(keep, 0, int() | float() as value):
            return Mask(keep, value, "add")
        case t.Select(drop, int() | float() as value, 0):
            return Mask(not_(drop), value, "add")
    return None


def read_scores(term: Expr, softmax: ir.Value) -> Scores:
    if scaled := scaling(term):
        return read_scores(scaled[0], softmax).scaled(scaled[1])
    match term:
        case t.Sum(channel, t.Apply("Mul", _, (first, second))):
            return Scores(channel, first, second)
        case t.Apply("Mul", _, (t.Load() as first, t.Load() as second)):
            return Scores(0, first, second)
        case t.Apply(
            "Mul",
            dtype,
            (t.Sum() | t.Apply() as inner, t.Load() as gain)
            | (t.Load() as gain, t.Sum() | t.Apply() as inner),
        ):
            if not (found := read_scores(inner, softmax)).masks:
                return replace(found, gains=(*found.gains, (dtype, gain)))
        case t.Apply("Cast", dtype, (scores,)) if dtype in FLOATS:
            return read_scores(scores, softmax)
        case t.Apply("Add", _, (scores, 0) | (0, scores)):
            return read_scores(scores, softmax)
        case t.Select(keep, scores, int() | float() as value):
            return read_scores(scores, softmax).masked(Mask(keep, value, "fill"))
        case t.Select(drop, int() | float() as value, scores):
            return read_scores(scores, softmax).masked(Mask(not_(drop), value, "fill"))
        case t.Apply("Add", _, (first, second)):
            for scores, bias in ((first, second), (second, first)):
                if mask := _added_mask(bias):
                    return read_scores(scores, softmax).masked(mask)
        case t.Apply("Sub", _, (scores, bias)):
            if mask := _added_mask(bias):
                return read_scores(scores, softmax).masked(replace(mask, value=-mask.value))
    raise near_miss(
        "the scores are more than scaled dot products and a mask",
        "Put the scale on the queries, and leave out any bias, such as a relative position table.",
        softmax,
    )


def _unscaled(facts: Facts, element: Expr) -> tuple[Expr, float]:
    """An element without the constant factors on it, and their product."""
    factor = 1.0
    while isinstance(element := sliced_from(facts, element), t.Load):
        if (scaled := scaling(unfold(facts, element))) is None:
            break
        element, factor = scaled[0], factor * scaled[1]
    return element, factor
