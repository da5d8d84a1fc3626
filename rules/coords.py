"""Finding the coords that some index math starts from."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from companionforge_rewrite.analysis import Facts, Source
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.analysis.views import viewed
from companionforge_rewrite.registry import INTEGERS


def coords_behind(facts: Facts, exprs: Sequence[Expr]) -> Iterator[ir.Value]:
    """The [rows, 3 or 4] integer tensors that all the data in `exprs` comes from, latest first."""
    exprs = [*exprs, *(key for found in t.find(t.Found, *exprs) for key in found.table.keys)]
    seen: set[ir.Value] = set()
    frontier: list[tuple[int, ir.Value]] = []

    def reach(values: Sequence[ir.Value | None]) -> None:
        for value in values:
            if value is not None and value not in seen and not facts.is_static(value):
                seen.add(value)
                heapq.heappush(frontier, (-facts.order(value), value))

    reach([element.value for element in t.find(t.Load, *exprs)])
    while frontier:
        _, value = heapq.heappop(frontier)
        node, shape = value.producer(), facts.shape(value) or ()
        if value.dtype is None or facts.source(value) > Source.INDICES:
            return
        is_coords = len(shape) == 2 and shape[1] in (3, 4) and value.dtype in INTEGERS
        if not frontier and is_coords and not _is_copy(facts, value):
            yield value
        if node is None:
            return
        reach(node.inputs)


def _is_copy(facts: Facts, value: ir.Value) -> bool:
    """Whether an earlier tensor of a supported dtype holds the same numbers in the same places."""
    axes = facts.axes(value) or ()
    earlier = viewed(facts, t.Load(value, axes))
    is_same = earlier is not None and earlier.index == axes and earlier.value.dtype in INTEGERS
    return is_same and facts.shape(earlier.value) == facts.shape(value)  # type: ignore[union-attr]
