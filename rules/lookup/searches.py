"""Searches of sorted keys, which have to be written out as ONNX has no searchsorted.

A search is lifted to an internal node that promises only this: if the key is there, the result is
its place. Whatever else it gives, the graph's test of the key found there then rejects.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import Stage, any_node, rule
from companionforge_rewrite.analysis import Facts, Glue, Source
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import extents, minimum, position, quotient, wrap
from companionforge_rewrite.analysis.logic import at_least_zero, not_
from companionforge_rewrite.analysis.operators.sorts import (
    KEYS,
    is_permutation,
    is_sorted,
    sorted_by,
    unique_behind,
)
from companionforge_rewrite.analysis.terms import Expr, Index
from companionforge_rewrite.analysis.transform import substitute, substitution
from companionforge_rewrite.analysis.views import reduced_along
from companionforge_rewrite.registry import INT32_RANGE, INTEGERS

INT64 = ir.DataType.INT64


@dataclass(frozen=True)
class Search:
    """What a Search node gives: the place of `bound` in `order`, or a count of keys up to it."""

    order: ir.Value  # an argsort, or the keys of a Unique
    axes: Index
    bound: Expr
    is_count: bool = False
    reach: int | None = None  # the most rows that its steps cover, unless it tests every key

    @property
    def max_rows(self) -> int | None:
        return self.reach if self.reach is not None and self.reach in INT32_RANGE else None


@dataclass(frozen=True)
class _Test:
    """`condition` says that the key at `place` in sorted order is at most `bound`."""

    condition: Expr
    order: ir.Value
    place: Expr
    bound: Expr
    rows: Expr


def _is_choice(element: t.Load) -> bool:
    node = element.value.producer()
    return node is not None and node.op_type == "Where" and element.value.dtype in INTEGERS


def _up_to_choices(facts: Facts, expr: Expr, along: t.Var | None = None) -> Expr:
    """Index math as far back as the Wheres of the step before: all, or what varies `along`."""

    def through(element: t.Load) -> bool:
        is_wanted = along is None or along in element.variables
        return (
            is_wanted and facts.source(element.value) <= Source.INDICES and not _is_choice(element)
        )

    return facts.expand(expr, through, ("up to choices", along))


def is_sorted_key(element: t.Load) -> bool:
    """Whether this is a key of a Unique that sorts integers."""
    unique = unique_behind(element, KEYS) if len(element.index) == 1 else None
    return unique is not None and is_sorted(unique) and element.value.dtype in INTEGERS


def sorted_key(entry: t.Load) -> Expr | None:
    """The key for an element of a Search's `order`."""
    return sorted_by(entry, entry) if is_permutation(entry) else entry


def _test_in(facts: Facts, *exprs: Expr, along: t.Var | None = None) -> _Test | None:
    """The one comparison of a sorted key in some formulas."""
    tests = set()
    for found in t.find(t.AtLeastZero, *exprs):
        loads = [e for e in t.find(t.Load, found) if along is None or along in e.variables]
        entries = list(filter(is_permutation, loads)) or list(filter(is_sorted_key, loads))
        key = sorted_key(entries[0]) if len(entries) == 1 else None
        for test in (found, not_(found)) if key is not None else ():
            assert isinstance(test, t.AtLeastZero)
            bound, (entry,) = test.operand + _up_to_choices(facts, key or 0, along), entries
            if entry not in t.find(t.Load, bound):
                (rows,) = facts.shape(entry.value) or ()
                tests.add(_Test(test, entry.value, entry.index[0], bound, rows))
    return tests.pop() if len(tests) == 1 else None


def _given(expr: Expr, test: _Test, outcome: int) -> Expr:
    return substitute(expr, {test.condition: outcome, not_(test.condition): 1 - outcome})


def _lift(
    facts: Facts, out: ir.Value, tests: list[_Test], axes: Index, **kind: Any
) -> ir.Value | None:
    if len({(test.order, test.bound) for test in tests}) != 1:
        return None
    search = Search(tests[0].order, axes, tests[0].bound, **kind)
    return Glue(facts).idiom(
        "Search", [search.order], extents(axes), search, (search.bound,), out.dtype
    )


def _may_be_a_search(facts: Facts, out: ir.Value) -> bool:
    has_sorted_keys = not facts.op_types.isdisjoint(("TopK", "Unique"))
    return has_sorted_keys and out.dtype in INTEGERS and not facts.is_static(out)


def _steps_of(facts: Facts, *elements: Expr) -> list[Expr]:
    definitions = (facts.definition(e) if isinstance(e, t.Load) else None for e in elements)
    return [_up_to_choices(facts, definition or 0) for definition in definitions]


@rule("lookup.search.by_bits", Stage.LIFT, any_node("Where"))
def by_bits(op: Any, out: ir.Value) -> ir.Value | None:
    """Steps of halving powers of two, each taken if its key is not past the one wanted, search."""
    facts = Facts.of(out)
    axes = facts.axes(out)
    if axes is None or out.dtype is None or not _may_be_a_search(facts, out):
        return None
    place: Expr = t.Load(out, axes)
    tests: list[_Test] = []
    while isinstance(place, t.Load):
        (step,) = _steps_of(facts, place)
        if (test := _test_in(facts, step)) is None:
            return None
        place = _given(step, test, 0)
        probe = minimum(wrap(place + 2 ** len(tests), out.dtype), test.rows - 1)
        if (_given(step, test, 1), test.place) != (probe, position(probe, test.rows)):
            return None
        tests.append(test)
    return _lift(facts, out, tests, axes, reach=2 ** len(tests)) if place == 0 else None


def _halves(steps: list[Expr], test: _Test, given: dict[Expr, Expr], low: Expr, high: Expr) -> bool:
    """Whether a step from `low` and `high` keeps the half with the first key past the bound."""
    at = substitution(given)
    middle, rows = at(quotient(low + high, 2)), at(test.rows)
    places = (position(place, rows) for place in (middle, minimum(middle, rows - 1)))
    # Once the ends meet, the key there is past the bound.
    wanted = {0: (at(low), middle)} | ({1: (middle + 1, at(high))} if at(high - low) != 0 else {})
    return at(test.place) in places and all(
        at(_given(step, test, outcome)) == end
        for outcome, new_ends in wanted.items()
        for step, end in zip(steps, new_ends, strict=False)
    )


@rule("lookup.search.by_halves", Stage.LIFT, any_node("Where"))
def by_halves(op: Any, out: ir.Value) -> ir.Value | None:
    """Halving the range from a low to a high end, by the key in the middle, is a search."""
    facts = Facts.of(out)
    axes = facts.axes(out)
    if axes is None or not _may_be_a_search(facts, out):
        return None
    start, half = t.Var("start", t.MAX_SIZE), t.Var("half", t.MAX_SIZE)
    gaps = (0, 2 * half + 1, 2 * half + 2)  # every gap, in forms that halve exactly
    ends: tuple[t.Load, ...] = (t.Load(out, axes),)
    tests: list[_Test] = []
    while (test := _test_in(facts, *(steps := _steps_of(facts, *ends)))) is not None:
        tests.append(test)
        earlier = [element for element in t.find(t.Load, test.place) if _is_choice(element)]
        sizes = t.find(t.Size, test.rows)
        for last in () if earlier or len(sizes) > 1 else (test.rows - 1, test.rows):
            if all(_halves(steps, test, dict.fromkeys(sizes, 1 + gap), 0, last) for gap in gaps):
                reach = 2 ** len(tests) - (last == test.rows)
                return _lift(facts, out, tests, axes, is_count=True, reach=reach)
        ends = ()
        for low, high in itertools.permutations(earlier, 2):
            if all(
                _halves(steps, test, {low: start, high: start + gap}, low, high) for gap in gaps
            ):
                ends = (low, high)
    return None


@rule("lookup.search.by_count", Stage.LIFT, any_node("ReduceSum"))
def by_count(op: Any, out: ir.Value) -> ir.Value | None:
    """Counting the sorted keys below the one wanted, as `bucketize` exports, is a search."""
    facts = Facts.of(out)
    axes = facts.axes(out)
    reduced = reduced_along(facts, t.Load(out, axes)) if out.dtype in INTEGERS and axes else None
    if axes is None or reduced is None:
        return None
    place, summand = reduced[0], _up_to_choices(facts, reduced[1])
    test = _test_in(facts, summand)
    if test is None or (test.condition, test.place, test.rows) != (summand, place, place.extent):
        return None
    return (
        None if place in t.variables(test.bound) else _lift(facts, out, [test], axes, is_count=True)
    )


@rule("lookup.search.by_loop", Stage.CANONICALISE, any_node("Loop"))
def by_loop(op: Any, out: ir.Value) -> ir.Value | None:
    """A Loop that halves a length, and steps over the half whose keys are too low, is a search."""
    facts, node = Facts.of(out), out.producer()
    assert node is not None
    body = node.attributes["body"].as_graph()
    if [len(values) for values in (node.inputs, body.inputs, body.outputs)] != [4, 4, 3]:
        return None
    (trips, going, start, rows), (*_, low, length) = node.inputs, body.inputs
    if trips or not (going and start and rows) or out.index() != 0 or low.dtype != INT64:
        return None
    axes, own = facts.axes(start), facts.shape(low)
    if axes is None or own is None or len(own) != len(axes) or facts.shape(length) != ():
        return None
    # The body names the sizes of what it carries anew, and must keep them.
    resized = substitution(dict(zip(own, extents(axes), strict=True)))
    shapes = [facts.shape(value) for value in body.outputs]
    if [None if s is None else tuple(map(resized, s)) for s in shapes] != [(), extents(axes), ()]:
        return None
    first, left = t.Var("start", t.MAX_SIZE), t.Var("left", t.MAX_SIZE) + 1

    def next_value(value: ir.Value, index: Index = ()) -> Expr:
        inner = facts.expand(t.Load(value, index), lambda e: e.value.graph is body)
        given = {t.Load(low, axes): first, t.Load(length, ()): left}
        return _up_to_choices(facts, substitute(resized(inner), given), along=first)

    step, half = next_value(body.outputs[1], axes), quotient(left, 2)
    if (test := _test_in(facts, step, along=first)) is None:
        return None
    laws = [
        (facts.trace(t.Load(start, axes)), 0),
        (facts.items(rows), (test.rows,)),
        (facts.items(going), (at_least_zero(test.rows - 1),)),
        (test.place, position(first + half, test.rows)),
        (_given(step, test, 0), first),
        (_given(step, test, 1), first + left - half),
        (next_value(body.outputs[2]), half),
        (next_value(body.outputs[0]), at_least_zero(half - 1)),
    ]
    is_invariant = t.variables(test.bound) <= set(axes) and all(
        element.value.graph is not body for element in t.find(t.Load, test.bound)
    )
    if not is_invariant or any(found != wanted for found, wanted in laws):
        return None
    return _own_ranks(op, facts, test, axes) or _lift(facts, out, [test], axes, is_count=True)


def _own_ranks(op: Any, facts: Facts, test: _Test, axes: Index) -> ir.Value | None:
    """Searching a Unique's keys for the elements that it was given yields its inverse."""
    unique = test.order.producer()
    if not is_sorted_key(t.Load(test.order, (0,))) or unique is None or len(axes) != 1:
        return None
    given = unique.inputs[0]
    if given is None or facts.shape(given) != extents(axes):
        return None
    if facts.trace(t.Load(given, axes)) != facts.trace(test.bound + 1):
        return None
    keys, _, inverse = op.Unique(given, _outputs=3)  # the graph's own may not have an inverse
    facts.offer(test.order, keys)
    return inverse  # type: ignore[no-any-return]


RULES = [by_loop, by_bits, by_halves, by_count]
