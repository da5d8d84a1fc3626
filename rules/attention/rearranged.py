"""Lifting: attention on rows that were sorted or padded into windows, and then put back.

Both rules start from the gather that puts the rows back. It says where each row went, and reading
the query, key and value at that place gives them on the rows as they first were. Projections that
ran on the rearranged rows move with them.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import Stage, rule_per_op
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.operators.sorts import (
    is_permutation,
)
from companionforge_rewrite.analysis.terms import Expr, reads_data, variables
from companionforge_rewrite.analysis.transform import substitute, transform
from companionforge_rewrite.analysis.views import sliced_from, unfold
from companionforge_rewrite.registry import FLOATS

from .grouped import grouped_attention
from .masked import compared_keys
from .reading import Attention, read_attention
from .slots import Padding


def _follow_rows(
    facts: Facts, expr: Expr, padding: Padding | None = None, *, from_start: bool = False
) -> Expr:
    """Read through the gathers, scatters and per-row linear steps at places that data picks."""

    def step(term: t.Term) -> Expr | None:
        if padding and isinstance(term, t.Found | t.Row):
            found = padding.own_row(facts, term.table, term.query)
            return found if found is None or isinstance(term, t.Row) else 1
        if not isinstance(term, t.Load):
            return None
        if term.value.dtype is not None and not term.value.dtype.is_floating_point():
            return None
        element = t.Load(term.value, tuple(map(facts.trace, term.index)))
        if not reads_data(*element.index) and not (from_start and term is expr):
            return None if element is term else element
        inner = unfold(facts, element)
        rows = [
            e
            for e in t.find(t.Load, inner or 0)
            if e.value.dtype == term.value.dtype and e.is_data()
        ]
        if inner is None or len(rows) > 1:
            return None if element is term else element
        return inner

    return transform(expr, {}, step)


def rearranged(op: Any, out: ir.Value) -> ir.Value | None:
    """Attention between a sort or a padding of the rows and its undoing is GroupedAttention."""
    facts = Facts.of(out)
    axes = facts.axes(out, "j") or ()  # apart from the attention's own
    if out.dtype is None or not out.dtype.is_floating_point() or facts.is_static(out):
        return None
    if not variables(*axes):
        return None
    formula = _follow_rows(facts, t.Load(out, axes), from_start=True)
    sources = [e for e in t.find(t.Load, formula) if e.is_data() and e.value.dtype in FLOATS]
    if len(sources) != 1:
        return None
    (source,) = sources
    rows = list(variables(*filter(reads_data, source.index)))
    if len(rows) != 1 or rows[0] not in axes:
        return None
    attention = read_attention(facts, source.value, needs_mask=False)
    result = _on_first_rows(facts, attention, source, rows[0]) if attention else None
    if result is None:
        return None
    return Glue(facts).like(out, substitute(formula, {source: result}), axes)


def _on_first_rows(facts: Facts, attention: Attention, element: t.Load, row: t.Var) -> Expr | None:
    digits = dict(zip(attention.out.index, element.index, strict=True))
    places = {axis: digit for axis, digit in digits.items() if reads_data(digit)}
    windows = [axis for axis in attention.heads if axis in places]
    if places.keys() != {attention.row, *windows} or attention.row.extent != attention.other.extent:
        return None
    place, padding = places[attention.row], None
    if not windows:
        if not (
            _is_reordering(facts, place, row)
            and attention.scores.masks
            and row.extent == attention.row.extent
        ):
            return None
        keys = tuple(
            _plain(facts, substitute(key, places)) for key in compared_keys(facts, attention)
        )
    elif len(windows) == 1:
        padding = Padding.of(facts, row, places[windows[0]], place, attention.other.extent)
        masks = padding.checked_masks(facts, attention, windows[0])
        attention = replace(attention, scores=replace(attention.scores, masks=masks))
        place, keys = padding.slot, (padding.window,)
        places = {windows[0]: padding.window, attention.row: place}
    else:
        return None

    def moved(operand: Expr) -> Expr:
        at_place = substitute(operand, places | {attention.other: place})
        formula = _follow_rows(facts, at_place, padding)
        return substitute(formula, {e: sliced_from(facts, e) for e in t.find(t.Load, formula)})

    scores = replace(
        attention.scores, query=moved(attention.scores.query), key=moved(attention.scores.key)
    )
    heads = tuple(axis for axis in attention.heads if axis not in windows)
    plain = replace(
        attention, row=row, other=row, heads=heads, scores=scores, value=moved(attention.value)
    )
    result = grouped_attention(facts, plain, keys, **(padding.limits if padding else {}))
    return substitute(result, {axis: digits[axis] for axis in (*heads, *attention.channels)})


def _is_reordering(facts: Facts, place: Expr, row: t.Var) -> bool:
    match place:
        case t.Unsorted(order, digit) | t.Load(order, (digit,)):
            is_whole = facts.shape(order) == (row.extent,)
            return digit == row and is_whole and is_permutation(t.Load(order, (row,)))
    return False


def _plain(facts: Facts, key: Expr) -> Expr:
    """A key of a row that data picks, read until the pick cancels."""

    def step(term: t.Term) -> Expr | None:
        if not isinstance(term, t.Load) or not reads_data(*term.index):
            return None
        element = t.Load(term.value, tuple(map(facts.trace, term.index)))
        return unfold(facts, term) if element is term else element

    return transform(key, {}, step)


_LAST_OPS = ("Gather", "GatherND", "GatherElements", "ScatterND", "ScatterElements")

RULES = rule_per_op("attention.rearranged", Stage.LIFT, _LAST_OPS, rearranged)
