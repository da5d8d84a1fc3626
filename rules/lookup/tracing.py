"""Tracing index math with every kind of lookup read alike, as `Found` and `Row`.

Scatters into a grid and joins by Unique read so already. This adds searches of sorted keys, and
comparisons of all pairs.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.logic import any_, at_least_zero, is_zero, not_, select
from companionforge_rewrite.analysis.operators.sorts import is_permutation, sorted_by
from companionforge_rewrite.analysis.pairs import equalities, expand_pairwise, pairwise_table
from companionforge_rewrite.analysis.terms import Expr, Index
from companionforge_rewrite.analysis.transform import substitute, substitution
from companionforge_rewrite.analysis.views import reduced_along, sliced_from

from .searches import Search, sorted_key

_Readings = Iterator[tuple[Expr, Expr]]


def trace_lookups(facts: Facts, exprs: Index, stop: ir.Value | None = None) -> Index:
    exprs = tuple(facts.trace(expr, stop) for expr in exprs)
    lookups = dict((*_searches(facts, exprs, stop), *_matches(facts, exprs, stop)))
    return tuple(map(substitution(lookups), exprs)) if lookups else exprs


def _searches(facts: Facts, exprs: Index, stop: ir.Value | None) -> _Readings:
    """What a graph may make of a search's result, in terms of whether the key is there."""
    loads, tests = t.find(t.Load, *exprs), t.find(t.Condition, *exprs)
    results = [_Result(facts, e, stop) for e in loads if isinstance(_meaning(e), Search)]
    loads_in = functools.cache(functools.partial(t.find, t.Load))
    for result in results:
        for wanted, hit in result.readings():
            found, row = t.Found(result.table, (wanted,)), t.Row(result.table, (wanted,))
            given = substitution({result.element: hit})
            entries = [
                e
                for e in loads
                if e.value is result.order and loads_in(*e.index) == loads_in(result.element)
                if given(e.index[0]) == result.table.row
            ]
            for entry in entries:
                yield is_zero(facts.trace(sorted_key(entry) or 0, stop) - wanted), found
                if is_permutation(entry):
                    yield entry, select(found, row, entry)
            if entries and not is_permutation(entries[0]):
                yield (
                    result.element,
                    select(found, substitute(hit, {result.table.row: row}), result.element),
                )
            # A test that the place is in range adds nothing where the key is found.
            for test in tests if entries else ():
                if loads_in(test) == loads_in(result.element) and given(test) == 1:
                    yield test, any_((found, test))
    # The counts of the keys below one and up to it differ just if it is there.
    counts = [result for result in results if result.is_complete_count]
    for lower, upper in itertools.permutations(counts, 2):
        if (lower.table, lower.bound + 1) == (upper.table, upper.bound):
            found, gap = t.Found(upper.table, (upper.bound,)), upper.element - lower.element
            yield from ((at_least_zero(gap - 1), found), (is_zero(gap), not_(found)))


def _meaning(element: t.Load) -> Any:
    return element.value.meta.get("meaning")


class _Result:
    """An element of a Search."""

    def __init__(self, facts: Facts, element: t.Load, stop: ir.Value | None) -> None:
        self._search: Search = _meaning(element)
        self.element, self.order = element, self._search.order
        self.is_complete_count = self._search.is_count and self._search.reach is None
        at = dict(zip(self._search.axes, element.index, strict=True))
        self.bound = facts.trace(substitute(self._search.bound, at), stop)
        hit = t.Var("hit", (facts.shape(self.order) or ())[0])
        entry = t.Load(self.order, (hit,))
        # Sorts of one tensor, as `isin` and a search each make, are one table.
        key = sliced_from(facts, sorted_by(entry, hit) or 0) if is_permutation(entry) else entry
        self.table = t.Table(hit, (key,), None, self._search.max_rows)

    def readings(self) -> _Readings:
        """Each key that it may find, and its value if that key is at the place `table.row`."""
        yield self.bound + self._search.is_count, self.table.row
        if self.is_complete_count:
            yield self.bound, self.table.row + 1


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
