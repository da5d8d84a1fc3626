"""Proving that padded windows hold each row once, and that their mask hides just the padding."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError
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
from companionforge_rewrite.analysis.transform import substitute

from .reading import Attention

# The kernel does not see the padding's own scores. None in float32 can matter against this.
STRONG_MASK = -1e8


def own_row(facts: Facts, table: t.Table, query: Index, row: t.Var) -> Expr | None:
    """The table's row that stands for `row`, if `query` is its key."""
    wanted = tuple(map(facts.trace, query))
    if facts.sizes.resolve(table.row.extent) != row.extent:
        return None
    for own in (row, *(place for place in t.find(t.Unsorted, *wanted) if place.row == row)):
        keys = tuple(facts.trace(substitute(key, {table.row: own})) for key in table.keys)
        if keys == wanted or (
            table.grid and flatten(keys, table.grid) == flatten(wanted, table.grid)
        ):
            return own
    return None


def unflattened(facts: Facts, window: Expr, slot: Expr, row: t.Var) -> tuple[Expr, Expr]:
    """Take `window * slots + slot` apart, where only the way slots count up keeps them in range."""
    match window, slot:
        case t.Quotient(t.Position(flat, _) as place, slots), t.Remainder() if slot.args == (
            place,
            slots,
        ):
            whole, rest = divide_evenly(unwrap(flat), slots)
            if _counts_up(facts, whole, rest, row):
                return whole, position(wrap(rest, ir.DataType.INT64), slots)
    return window, slot


def check_padding_mask(
    facts: Facts, attention: Attention, axis: t.Var, window: Expr, slot: Expr, row: t.Var
) -> tuple[Attention, Expr | None]:
    """Return the attention with its masks as the kernel can check them, and the slot to check."""
    masks, other = attention.scores.masks, attention.other
    if any(mask.mode == "add" and mask.value > STRONG_MASK for mask in masks):
        raise MatchFailureError("the padding may overcome its mask: use -inf", attention.softmax)
    attention = replace(
        attention,
        scores=replace(attention.scores, masks=tuple(replace(m, mode="fill") for m in masks)),
    )
    keep = facts.trace(all_(mask.keep for mask in masks))
    if _counts_up(facts, window, slot, row):
        counts = unique_behind(window, INVERSE).outputs[COUNTS]  # type: ignore[union-attr]
        if keep == at_least_zero(t.Load(counts, (axis,)) - other - 1):
            return attention, None
    if isinstance(keep, t.Found) and keep.table.grid:
        is_whole = flatten(keep.query, keep.table.grid) == axis * other.extent + other
        query = tuple(substitute(digit, {axis: window, other: slot}) for digit in keep.query)
        if is_whole and own_row(facts, keep.table, query, row) is not None:
            return attention, slot
    raise MatchFailureError("the mask does not hide exactly the empty slots", attention.softmax)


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
