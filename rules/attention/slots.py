"""Proving that padded windows hold each row once, and that their mask hides just the padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import near_miss
from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import divide_evenly, flatten, position, unwrap, wrap
from companionforge_rewrite.analysis.logic import all_, at_least_zero
from companionforge_rewrite.analysis.operators.sorts import (
    COUNTS,
    INVERSE,
    is_permutation,
    is_sorted,
    ranked_by,
    sorted_by,
    unique_behind,
)
from companionforge_rewrite.analysis.terms import Expr, Index
from companionforge_rewrite.analysis.transform import substitute, transform
from companionforge_rewrite.registry import INTEGERS

from .reading import Attention
from .scores import Mask

# The kernel does not see the padding's own scores. None in float32 can matter against this.
STRONG_MASK = -1e8


@dataclass(frozen=True)
class Padding:
    """Each `row` goes to a `slot` of its `window`. Counted slots run from 0 with no gap."""

    row: t.Var
    window: Expr
    slot: Expr
    slots: Expr
    is_counted: bool

    @classmethod
    def of(cls, facts: Facts, row: t.Var, window: Expr, slot: Expr, slots: Expr) -> Padding:
        match window, slot:
            # Only the way that slots count up shows that `window * slots + slot` comes apart.
            case t.Quotient(t.Position(flat, _) as place, _), t.Remainder() if (
                window.args == slot.args == (place, slots)
            ):
                whole, rest = divide_evenly(unwrap(flat), slots)
                if _counts_up(facts, whole, rest, row):
                    window, slot = whole, position(wrap(rest, ir.DataType.INT64), slots)
        is_counted = _counts_up(facts, window, slot, row) and _holds_any_window(
            facts, window, slots
        )
        return cls(row, window, slot, slots, is_counted)

    @property
    def limits(self) -> dict[str, Any]:
        """What the fused op must check, as the original's scatter would go wrong otherwise."""
        if not self.is_counted:
            return {"slot": self.slot}
        return {"max_window": self.slots} if isinstance(self.slots, int) else {}

    def own_row(self, facts: Facts, table: t.Table, query: Index) -> Expr | None:
        """The table's row that stands for `row`, if `query` is its key."""
        wanted = tuple(map(facts.trace, query))
        if facts.sizes.resolve(table.row.extent) != self.row.extent or table.grid is None:
            return None
        for own in (self.row, *(p for p in t.find(t.Unsorted, *wanted) if p.row == self.row)):
            keys = [facts.trace(substitute(key, {table.row: own})) for key in table.keys]
            if len({self._number(digits, table.grid) for digits in (keys, wanted)}) == 1:
                return own
        return None

    def _number(self, digits: Sequence[Expr], grid: Index) -> Expr:
        def in_range(term: t.Term) -> Expr | None:
            # A count of rows may overflow a narrow dtype, so that Wrap stays.
            is_wide = isinstance(term, t.Wrap) and term.dtype in INTEGERS
            is_guard = (is_wide or isinstance(term, t.Position)) and t.find(t.Unsorted, term)
            return term.args[0] if self.is_counted and is_guard else None

        return flatten([transform(digit, {}, in_range) for digit in digits], grid)

    def checked_masks(self, facts: Facts, attention: Attention, axis: t.Var) -> tuple[Mask, ...]:
        """The masks, as the kernel can check them, if they hide just the slots that are empty."""
        masks, other, softmax = attention.scores.masks, attention.other, attention.softmax
        if not masks:
            raise near_miss(
                "the windows are padded, and no mask keeps the padding out of the softmax",
                "Mask the keys of the empty slots.",
                softmax,
            )
        if any(mask.mode == "add" and mask.value > STRONG_MASK for mask in masks):
            raise near_miss("the padding may overcome its mask", "Mask with -inf.", softmax)
        keep, unique = (
            facts.trace(all_(mask.keep for mask in masks)),
            unique_behind(self.window, INVERSE),
        )
        is_exact = False
        if self.is_counted and unique is not None:
            is_exact = keep == at_least_zero(t.Load(unique.outputs[COUNTS], (axis,)) - other - 1)
        if isinstance(keep, t.Found) and keep.table.grid:
            is_whole = flatten(keep.query, keep.table.grid) == axis * other.extent + other
            query = tuple(substitute(d, {axis: self.window, other: self.slot}) for d in keep.query)
            is_exact = is_whole and self.own_row(facts, keep.table, query) is not None
        if not is_exact:
            raise near_miss(
                "the mask is not proven to hide exactly the empty slots",
                "Make the mask by the same scatter as the rows, with True for each.",
                softmax,
            )
        return tuple(replace(mask, mode="fill") for mask in masks)


def _holds_any_window(facts: Facts, window: Expr, slots: Expr) -> bool:
    """Whether the slots are as many as the fullest window has rows, or a number to check."""
    most, unique = facts.sizes.computed_from.get(slots), unique_behind(window, INVERSE)
    node = most.value.producer() if isinstance(most, t.Load) else None
    if node is None or node.op_type != "ReduceMax" or node.inputs[0] is None or unique is None:
        return isinstance(slots, int)
    counts, each = unique.outputs[COUNTS], facts.axes(node.inputs[0]) or ()
    is_whole = facts.shape(node.inputs[0]) == facts.shape(counts) and not t.variables(most or 0)
    return is_whole and facts.trace(t.Load(node.inputs[0], each)) == t.Load(counts, each)


def _counts_up(facts: Facts, window: Expr, slot: Expr, row: t.Var) -> bool:
    """Whether `slot` is the row's place in sorted order, less the rows of earlier windows."""
    unique = unique_behind(window, INVERSE)
    slot = unwrap(slot.operand if isinstance(slot, t.Position) else slot)
    if (
        unique is None
        or len(unique.outputs) <= COUNTS
        or window != t.Load(unique.outputs[INVERSE], (row,))
    ):
        return False
    places = [place for place in t.find(t.Unsorted, slot) if place.row == row]
    if len(places) != 1 or facts.shape(places[0].order) != facts.shape(unique.outputs[INVERSE]):
        return False
    order = t.Load(places[0].order, (row,))
    sorts = sorted_by(order, row) if is_permutation(order) else None
    # Sorting by a window's rank is sorting by its key, if Unique sorts too.
    keys = ranked_by(facts, window) or ()
    alike = (window, *(keys if len(keys) == 1 and is_sorted(unique) else ()))
    if sorts is None or facts.trace(sorts) not in map(facts.trace, alike):
        return False
    return _is_rows_before(facts, places[0] - slot, t.Load(unique.outputs[COUNTS], (window,)))


def _is_rows_before(facts: Facts, start: Expr, count: t.Load) -> bool:
    """Whether `start` is the sum of the counts before this one."""
    for total in t.find(t.Load, start):
        node = total.value.producer()
        if node is None or node.op_type != "CumSum" or node.attributes.get_int("reverse"):
            continue
        if facts.shape(total.value) == facts.shape(count.value) and total.index == count.index:
            each = facts.axes(total.value) or ()
            if facts.trace(t.Load(node.inputs[0], each)) == t.Load(count.value, each):  # type: ignore[arg-type]
                return start == (total if node.attributes.get_int("exclusive") else total - count)
    return False
