"""Keeping a gather in range at the places for which the original never made it."""

from __future__ import annotations

from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.logic import all_, conjuncts, not_, select
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.analysis.transform import transform


def may_fail(expr: Expr) -> bool:
    """Whether a formula gathers at a place that data picks, which may be out of range."""
    return any(map(t.reads_data, t.find(t.Position, expr)))


def gathering_if(condition: Expr, expr: Expr) -> Expr:
    """The same where `condition` holds. Elsewhere, each index that may be out of range is 0."""
    guarded: set[Expr] = set()

    def guard(term: t.Term) -> Expr | None:
        if not isinstance(term, t.Position) or term in guarded or not t.reads_data(term):
            return None
        guarded.add(safe := t.Position(select(condition, term.operand, 0), term.size))
        return safe

    return transform(expr, {}, guard, skip=lambda term: term in (condition, not_(condition)))


def gathering_last(condition: Expr) -> Expr:
    """The same condition, with its gathers made only where its other parts hold."""
    plain = all_(part for part in conjuncts(condition) if not may_fail(part))
    return all_(gathering_if(plain, part) for part in conjuncts(condition))
