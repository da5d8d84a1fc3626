"""Tracing index math with every kind of lookup read alike, as `Found` and `Row`.

Scatters into a grid and joins by Unique read so already. This adds searches of sorted keys, and
comparisons of all pairs.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError
from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import maximum
from companionforge_rewrite.analysis.logic import any_, at_least_zero, is_zero, not_, select
from companionforge_rewrite.analysis.operators.sorts import is_permutation, sorted_by
from companionforge_rewrite.analysis.pairs import equalities, expand_pairwise, pairwise_table
from companionforge_rewrite.analysis.terms import Expr, Index
from companionforge_rewrite.analysis.transform import substitute, substitution
from companionforge_rewrite.analysis.views import reduced_along, sliced_from
from companionforge_rewrite.ops import Repeats

from .searches import Search, sorted_key


class _Reading(NamedTuple):
    """A term in the words of a lookup. `repeats` is which row it gives, of several with one key."""

    term: Expr
    meaning: Expr
    repeats: Repeats | None = None


_Readings = Iterator[_Reading]


def trace_lookups(facts: Facts, exprs: Index, stop: ir.Value | None = None) -> Index:
    exprs = tuple(facts.trace(expr, stop) for expr in exprs)
    readings = (*_searches(facts, exprs, stop), *_matches(facts, exprs, stop))
    lookups = {reading.term: reading.meaning for reading in readings}
    return tuple(map(substitution(lookups), exprs)) if lookups else exprs


def repeats_of(facts: Facts, *lookups: tuple[t.Table, Expr]) -> Repeats:
    """What the graph reads at a repeated key, given each table and its formula for a row found."""
    ways = set[Repeats]()
    for lookup in lookups:
        ways |= facts.remember(("repeats", lookup), functools.partial(_ways, facts, *lookup))
    if len(ways) > 1:
        raise MatchFailureError("the lookups differ in which row they read at a repeated key")
    return ways.pop() if ways else "first"  # a Unique's keys have no repeats


def _ways(facts: Facts, table: t.Table, row: Expr) -> set[Repeats]:
    row = facts.trace(row)
    if any(found.table == table for found in t.find(t.Row, row)):  # a scatter, or a sum of matches
        return {"sum" if table.allows_repeats else "equal"}
    readings = (*_searches(facts, (row,), None), *_matches(facts, (row,), None))
    # A search that only tests for the key has no say.
    tests = {reading.term: reading.meaning for reading in readings if not reading.repeats}
    elements = t.find(t.Load, substitute(row, tests))
    return {
        repeats
        for term, meaning, repeats in readings
        if repeats and term in elements
        if any(found.table == table for found in t.find(t.Row, meaning))
    }


def _searches(facts: Facts, exprs: Index, stop: ir.Value | None) -> _Readings:
    """What a graph may make of a search's result, in terms of whether the key is there."""
    loads, tests = t.find(t.Load, *exprs), t.find(t.Condition, *exprs)
    results = [_Result(facts, e, stop) for e in loads if isinstance(_meaning(e), Search)]
    loads_in = functools.cache(functools.partial(t.find, t.Load))
    for result in results:
        for wanted, hit, repeats in result.readings():
            found, row = t.Found(result.table, (wanted,)), t.Row(result.table, (wanted,))
            given = substitution({result.element: hit})
            entries = [
                e
                for e in loads
                if e.value is result.order and loads_in(*e.index) == loads_in(result.element)
                if given(e.index[0]) == result.table.row
            ]
            for entry in entries:
                yield _Reading(is_zero(facts.trace(sorted_key(entry) or 0, stop) - wanted), found)
                if is_permutation(entry):
                    yield _Reading(entry, select(found, row, entry), repeats)
            if entries and not is_permutation(entries[0]):
                yield _Reading(
                    result.element,
                    select(found, substitute(hit, {result.table.row: row}), result.element),
                )
            # A test that the place is in range adds nothing where the key is found.
            for test in tests if entries else ():
                if loads_in(test) == loads_in(result.element) and given(test) == 1:
                    yield _Reading(test, any_((found, test)))
    # The counts of the keys below one and up to it differ just if it is there.
    counts = [result for result in results if result.is_complete_count]
    for lower, upper in itertools.permutations(counts, 2):
        if (lower.table, lower.bound + 1) == (upper.table, upper.bound):
            found, gap = t.Found(upper.table, (upper.bound,)), upper.element - lower.element
            yield _Reading(at_least_zero(gap - 1), found)
            yield _Reading(is_zero(gap), not_(found))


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

    def readings(self) -> Iterator[tuple[Expr, Expr, Repeats]]:
        """Each key that it may find, its value if that key is at `table.row`, and which of equals.

        TopK keeps equal keys in the order of their rows.
        """
        is_count = self._search.is_count
        yield self.bound + is_count, self.table.row, "first" if is_count else "last"
        if self.is_complete_count:
            yield self.bound, self.table.row + 1, "last"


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
            if node.op_type == "ArgMax":
                yield _Reading(element, select(found, t.Row(table, query), 0), "first")
            elif node.op_type == "ReduceSum":  # a repeated key counts more than once
                yield _Reading(element, select(found, maximum(element, 1), 0))
            else:
                yield _Reading(element, found)
