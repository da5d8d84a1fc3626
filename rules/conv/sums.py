"""Taking a sum apart, however it is bracketed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import onnx_ir as ir

from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import apply
from companionforge_rewrite.analysis.logic import never_negative, select
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.analysis.views import behind_views, unfold, viewed

T = TypeVar("T")


class Summand(NamedTuple):
    term: Expr
    side: int  # of the last Add
    is_private: bool


def summands_with(
    facts: Facts, root: t.Load, read: Callable[[Summand], T], is_wanted: Callable[[T], object]
) -> list[T]:
    """What `read` makes of each term of a sum, or nothing if no term is wanted."""
    # Each Add of a long sum comes here, and need not be read if the whole sum had nothing.
    barren: set[Expr] = facts.remember(("barren sums", is_wanted), set)
    if root in barren:
        return []
    opened: set[Expr] = set()
    terms = [read(summand) for summand in _summands(facts, unfold(facts, root), opened)]
    if any(map(is_wanted, terms)):
        return terms
    barren |= opened
    return []


def _summands(facts: Facts, root: Expr | None, opened: set[Expr]) -> Iterator[Summand]:
    """Open up the Adds that nothing else uses, noting on which side of the last each term lies."""
    root = _as_sum(facts, root)
    if not (isinstance(root, t.Apply) and root.op == "Add"):
        yield from () if root is None else (Summand(root, 0, True),)
        return
    pending = list(enumerate(root.operands))[::-1]
    while pending:
        side, term = pending.pop()
        element = term
        while isinstance(element, t.Load) and facts.is_private(element.value):
            earlier = viewed(facts, element)
            if earlier is None or _is_repeat(facts, element, earlier):
                break
            element = earlier
        is_private = not isinstance(element, t.Load) or _is_spent(facts, element.value)
        inner = unfold(facts, element) if is_private and isinstance(element, t.Load) else None
        inner = _as_sum(facts, inner)
        if isinstance(inner, t.Apply) and inner.op == "Add":
            pending += [(side, operand) for operand in inner.operands[::-1]]
            opened.add(element)
        else:
            yield Summand(term, side, is_private)


def _is_repeat(facts: Facts, copy: t.Load, source: t.Load) -> bool:
    """Whether a view has more elements than its source, as a subdivision has: a step of its own."""
    new, old = (t.product(facts.shape(element.value) or ()) for element in (copy, source))
    return new != old and never_negative(new - old)


def _is_spent(facts: Facts, value: ir.Value) -> bool:
    """Whether one node needs a value, or just the gather and the scatter of an update in place."""
    users = sorted(node.op_type for node in facts.consumers(value))
    is_updated = (
        len(users) == 2 and users[0].startswith("Gather") and users[1].startswith("Scatter")
    )
    return facts.is_private(value) or (is_updated and not value.is_graph_output())


def _as_sum(facts: Facts, term: Expr | None) -> Expr | None:
    """`out[mask] += x` reads as `out + x if mask else out`, which is `out + (x if mask else 0)`."""

    def moved_from(element: Expr) -> Expr:
        while isinstance(element, t.Load) and t.find(t.Rank, *map(facts.trace, element.index)):
            element = unfold(facts, element) or 0
        if isinstance(element, t.Load):
            return behind_views(
                facts, t.Load(element.value, tuple(map(facts.trace, element.index)))
            )
        return element

    if isinstance(term, t.Select) and t.find(t.Rank, term.then):
        match moved_from(term.then):
            case t.Apply("Add", dtype, operands):
                for before, added in (operands, operands[::-1]):
                    if moved_from(before) == behind_views(facts, term.otherwise):
                        return t.Apply(
                            "Add", dtype, (term.otherwise, select(term.condition, added, 0))
                        )
    return term


def float_sum(dtype: ir.DataType, terms: Iterable[Expr]) -> Expr:
    total: Expr = 0
    for term in terms:
        total = term if total == 0 else total if term == 0 else apply("Add", dtype, (total, term))
    return total
