"""Tracing index math with every kind of lookup read alike, as `Found` and `Row`.

Scatters into a grid and joins by Unique read so already. This adds searches of sorted keys, and
comparisons of all pairs.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.logic import any_, is_zero, select
from companionforge_rewrite.analysis.operators.sorts import is_permutation, sorted_by
from companionforge_rewrite.analysis.pairs import equalities, expand_pairwise, pairwise_table
from companionforge_rewrite.analysis.terms import Expr, Index
from companionforge_rewrite.analysis.transform import substitute, substitution
from companionforge_rewrite.analysis.views import reduced_along

from .searches import Search

_Readings = Iterator[tuple[Expr, Expr]]


def trace_lookups(facts: Facts, exprs: Index, stop: ir.Value | None = None) -> Index:
    exprs = tuple(facts.trace(expr, stop) for expr in exprs)
    lookups = dict((*_searches(facts, exprs, stop), *_matches(facts, exprs, stop)))
    return tuple(map(substitution(lookups), exprs)) if lookups else exprs


def _searches(facts: Facts, exprs: Index, stop: ir.Value | None) -> _Readings:
    """The key that a search found is tested, and its row is read."""
    tests = set(t.find(t.IsZero, *exprs))
    for row in filter(is_permutation, t.find(t.Load, *tests)):
        loads = t.find(t.Load, *row.index)
        results = [e for e in loads if isinstance(e.value.meta.get("meaning"), Search)]
        if len(results) != 1 or (search := results[0].value.meta["meaning"]).order is not row.value:
            continue
        (rows,) = facts.shape(row.value) or ()
        hit, at = t.Var("hit", rows), dict(zip(search.axes, results[0].index, strict=True))
        bound = facts.trace(substitute(search.bound, at), stop)
        # A count is the place of `bound + 1`. If complete, it is one past the place of `bound`.
        readings: list[tuple[Expr, Expr]] = (
            [(bound + 1, hit)] if search.is_count else [(bound, hit)]
        )
        readings += [(bound, hit + 1)] if search.is_count and search.reach is None else []
        for wanted, result in readings:
            test = is_zero(facts.trace(sorted_by(row, row) or 0, stop) - wanted)
            if test in tests and substitute(row.index[0], {results[0]: result}) == hit:
                table = t.Table(hit, (sorted_by(row, hit) or 0,), None, search.max_rows)
                found = t.Found(table, (wanted,))
                yield from ((test, found), (row, t.Row(table, (wanted,))))
                # A test that the place is in range adds nothing where the key is found.
                for check in t.find(t.AtLeastZero, *exprs):
                    is_about_place = t.find(t.Load, check) == t.find(t.Load, results[0])
                    if is_about_place and substitute(check, {results[0]: result}) == 1:
                        yield check, any_((found, check))


def _matches(facts: Facts, exprs: Index, stop: ir.Value | None) -> _Readings:
    """All keys are compared with a query, and the matches are reduced by `any` or `argmax`."""
    for element in t.find(t.Load, *exprs):
        node, reduced = element.value.producer(), reduced_along(facts, element)
        if node is None or reduced is None or node.attributes.get_int("select_last_index"):
            continue
        other = reduced[0]
        match: Expr = reduced[1]
        for row in element.variables:
            match = expand_pairwise(facts, match, row, other)
        if isinstance(match, t.Select) and match.args[1:] == (1, 0):
            match = match.condition
        if pairs := equalities(match, other):
            table, query = pairwise_table(pairs, other)
            query = tuple(facts.trace(digit, stop) for digit in query)
            found = t.Found(table, query)
            yield (
                element,
                select(found, t.Row(table, query), 0) if node.op_type == "ArgMax" else found,
            )
