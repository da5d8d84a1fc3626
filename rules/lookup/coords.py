"""Finding the coords that some index math starts from."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError
from companionforge_rewrite.analysis import Facts, Source
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.analysis.views import viewed
from companionforge_rewrite.registry import INTEGERS

T = TypeVar("T")

# Coords that were derived from other coords are tried before those, but not without end.
MAX_CANDIDATES = 4


class NotCoordsError(MatchFailureError):
    """A tensor only looked like the coords, so another's failure is the one to report."""


def columns_of(facts: Facts, coords: ir.Value, row: Expr) -> tuple[t.Load, ...]:
    count = (facts.shape(coords) or ())[1]
    assert isinstance(count, int)
    return tuple(t.Load(coords, (row, column)) for column in range(count))


def is_coords(facts: Facts, value: ir.Value) -> bool:
    return (facts.shape(value) or ())[1:] in ((3,), (4,)) and value.dtype in INTEGERS


def on_some_coords(facts: Facts, exprs: Sequence[Expr], prove: Callable[[ir.Value], T]) -> T:
    """The first proof that succeeds with one of the latest tensors behind `exprs` as the coords."""
    failures = []
    for coords in itertools.islice(coords_behind(facts, exprs), MAX_CANDIDATES):
        try:
            return prove(coords)
        except MatchFailureError as error:
            failures.append(error)
    none = MatchFailureError("the indices do not come from one tensor of coords")
    raise min(failures, key=lambda failure: isinstance(failure, NotCoordsError), default=none)


def coords_behind(facts: Facts, exprs: Sequence[Expr]) -> Iterator[ir.Value]:
    """The [rows, 3 or 4] integer tensors that all the rows in `exprs` come from, latest first."""
    exprs = [*exprs, *(key for found in t.find(t.Found, *exprs) for key in found.table.keys)]
    seen: set[ir.Value] = set()
    frontier: list[tuple[int, ir.Value]] = []

    def reach(values: Sequence[ir.Value | None]) -> None:
        for value in values:
            if value is not None and value not in seen and _has_rows(facts, value):
                seen.add(value)
                heapq.heappush(frontier, (-facts.order(value), value))

    reach([element.value for element in t.find(t.Load, *exprs)])
    while frontier:
        _, value = heapq.heappop(frontier)
        node = value.producer()
        if value.dtype is None or facts.source(value) > Source.INDICES:
            return
        if not frontier and is_coords(facts, value) and not is_copy(facts, value):
            yield value
        if node is None:
            return
        reach(node.inputs)


def _has_rows(facts: Facts, value: ir.Value) -> bool:
    """False for constants, and for a few numbers such as the extents of a grid."""
    shape = facts.shape(value)
    is_short = shape is not None and len(shape) < 2 and t.bounds(t.product(shape))[1] <= 4
    return not (is_short or facts.is_static(value))


def is_copy(facts: Facts, value: ir.Value) -> bool:
    """Whether an earlier tensor of a supported dtype holds the same numbers in the same places."""
    axes = facts.axes(value) or ()
    earlier = viewed(facts, t.Load(value, axes))
    is_same = earlier is not None and earlier.index == axes and earlier.value.dtype in INTEGERS
    return is_same and facts.shape(earlier.value) == facts.shape(value)  # type: ignore[union-attr]
