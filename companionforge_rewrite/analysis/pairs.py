"""Conditions on pairs of rows, such as an N x N mask, read as equalities between keys."""

from __future__ import annotations

from collections.abc import Sequence

from companionforge_rewrite.analysis.facts import Facts
from companionforge_rewrite.analysis.logic import conjuncts
from companionforge_rewrite.analysis.terms import (
    Expr,
    Index,
    IsZero,
    Load,
    Table,
    Var,
    find,
    monomials,
    polynomial,
    variables,
)
from companionforge_rewrite.analysis.transform import substitute
from companionforge_rewrite.analysis.views import as_choice, is_view


def expand_pairwise(facts: Facts, expr: Expr, first: Var, second: Var) -> Expr:
    """Read through everything that depends on both rows, down to tensors with one row each."""

    def through(element: Load) -> bool:
        return {first, second} <= element.variables or is_view(facts, element)

    expr = facts.expand(expr, through, ("pairwise", first, second))
    choices = {element: as_choice(facts, element) for element in find(Load, expr)}
    return substitute(expr, {element: choice for element, choice in choices.items() if choice})


def equalities(condition: Expr, row: Var) -> list[tuple[Expr, Expr]] | None:
    """Write a condition as `key(row) == query` for some keys, and queries free of `row`."""
    found = []
    for part in conjuncts(condition):
        if not isinstance(part, IsZero):
            return None
        own = {m: count for m, count in monomials(part.operand) if row in variables(*m)}
        key = polynomial(own)
        if variables(key) != {row}:
            return None
        query = key - part.operand
        found.append((key, query) if next(iter(own.values())) > 0 else (-key, -query))
    return found


def pairwise_table(pairs: Sequence[tuple[Expr, Expr]], row: Var) -> tuple[Table, Index]:
    """The table and the query of a comparison with every `row`, given as `equalities`."""
    voxel = Var("voxel", row.extent)  # one name, so that equal tables are one
    keys = tuple(substitute(key, {row: voxel}) for key, _ in pairs)
    return Table(voxel, keys, None, allows_repeats=True), tuple(query for _, query in pairs)
