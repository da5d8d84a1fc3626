"""Searches of sorted keys, which have to be written out as ONNX has no searchsorted.

A search is lifted to an internal node that promises only this: if the key is there, the result is
its place. Whatever else it gives, the graph's test of the key found there then rejects.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import Stage, any_node, rule
from companionforge_rewrite.analysis import Facts, Glue, Source
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import minimum, position, wrap
from companionforge_rewrite.analysis.glue import extents
from companionforge_rewrite.analysis.logic import is_zero
from companionforge_rewrite.analysis.operators.sorts import is_permutation, sorted_by
from companionforge_rewrite.analysis.terms import Expr, Index
from companionforge_rewrite.analysis.transform import substitute
from companionforge_rewrite.analysis.views import counted_along
from companionforge_rewrite.registry import INTEGERS


@dataclass(frozen=True)
class Search:
    """What a Search node gives: the place of `wanted` in `order`, or a count of keys up to it."""

    order: ir.Value
    axes: Index
    wanted: Expr
    is_count: bool = False
    reach: int | None = None


def _up_to_choices(facts: Facts, element: Expr) -> Expr:
    def through(element: t.Load) -> bool:
        node = element.value.producer()
        is_index = facts.source(element.value) <= Source.INDICES
        return is_index and node is not None and node.op_type != "Where"

    return facts.expand(element, through, "up to choices")


def _compared(facts: Facts, test: Expr, place: Expr) -> tuple[ir.Value, Expr] | None:
    """The order and the bound in a test `sorted[place] <= bound`."""
    for element in t.find(t.Load, test):
        if (
            isinstance(test, t.AtLeastZero)
            and is_permutation(element)
            and element.index == (place,)
        ):
            key = sorted_by(element, element)
            bound = None if key is None else test.operand + _up_to_choices(facts, key)
            if bound is not None and element not in t.find(t.Load, bound):
                return element.value, bound
    return None


def _lift(facts: Facts, out: ir.Value, search: Search) -> ir.Value:
    reads = (search.wanted,)
    return Glue(facts).idiom(
        "Search", [search.order], extents(search.axes), search, reads, out.dtype
    )


@rule("lookup.bisect", Stage.LIFT, any_node("Where"))
def bisect(op: Any, out: ir.Value) -> ir.Value | None:
    """Steps of halving powers of two, each taken if its key is not past the one wanted, search."""
    facts = Facts.of(out)
    axes = facts.axes(out)
    if axes is None or out.dtype is None or not out.dtype.is_integer() or facts.is_static(out):
        return None
    place: Expr = t.Load(out, axes)
    step = 1
    found: set[tuple[ir.Value, Expr] | None] = set()
    while isinstance(place, t.Load) and len(found) < 2:
        match _up_to_choices(facts, facts.definition(place) or 0):
            case t.Select(test, probe, place) if orders := list(
                filter(is_permutation, t.find(t.Load, test))
            ):
                (rows,) = facts.shape(orders[-1].value) or ()
                if probe != minimum(wrap(place + step, out.dtype), rows - 1):
                    return None
                found.add(_compared(facts, test, position(probe, rows)))
                step *= 2
            case _:
                return None
    if place != 0 or len(found) != 1 or (compared := found.pop()) is None:
        return None
    return _lift(
        facts, out, Search(compared[0], axes, compared[1], reach=step if step < 2**31 else None)
    )


@rule("lookup.count", Stage.LIFT, any_node("ReduceSum"))
def count(op: Any, out: ir.Value) -> ir.Value | None:
    """Counting the sorted keys below the one wanted, as `bucketize` exports, is a search."""
    facts = Facts.of(out)
    if out.dtype not in INTEGERS or (counted := counted_along(facts, out)) is None:
        return None
    axes, place, test = counted
    compared = _compared(facts, _up_to_choices(facts, test), place)
    if (
        compared is None
        or place in t.variables(compared[1])
        or facts.shape(compared[0]) != extents([place])
    ):
        return None
    return _lift(facts, out, Search(compared[0], axes, compared[1], is_count=True))


def trace_lookups(facts: Facts, exprs: Index, stop: ir.Value | None = None) -> Index:
    """`Facts.trace`, with each search whose result is tested read as `Found` and `Row`."""
    exprs = tuple(facts.trace(expr, stop) for expr in exprs)
    tests = set(t.find(t.IsZero, *exprs))
    lookups: dict[Expr, Expr] = {}
    for row in filter(is_permutation, t.find(t.Load, *tests)):
        results = [
            e for e in t.find(t.Load, *row.index) if isinstance(e.value.meta.get("meaning"), Search)
        ]
        if len(results) != 1 or (search := results[0].value.meta["meaning"]).order is not row.value:
            continue
        (rows,) = facts.shape(row.value) or ()
        hit, key = t.Var("hit", rows), sorted_by(row, row)
        assert key is not None
        bound = facts.trace(
            substitute(search.wanted, dict(zip(search.axes, results[0].index, strict=True))), stop
        )
        # A count is the place of `bound + 1`, and one more than the place of `bound`.
        for wanted, result in (
            ((bound + 1, hit), (bound, hit + 1)) if search.is_count else ((bound, hit),)
        ):
            test = is_zero(facts.trace(key, stop) - wanted)
            if test in tests and substitute(row.index[0], {results[0]: result}) == hit:
                table = t.Table(hit, (sorted_by(row, hit) or 0,), None, search.reach)
                lookups |= {test: t.Found(table, (wanted,)), row: t.Row(table, (wanted,))}
    return tuple(substitute(expr, lookups) for expr in exprs) if lookups else exprs


RULES = [bisect, count]
