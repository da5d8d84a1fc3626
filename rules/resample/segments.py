"""Lifting: a reducing scatter of rows, and any division by their count, is a segment reduction."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import onnx_ir as ir

from companionforge_rewrite import Stage, near_miss, ops, rule_per_op
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import constant_part, unwrap, variable
from companionforge_rewrite.analysis.logic import never_negative, within
from companionforge_rewrite.analysis.operators.sorts import (
    COUNTS,
    INVERSE,
    ranked_by,
    unique_behind,
)
from companionforge_rewrite.analysis.pairs import equalities
from companionforge_rewrite.analysis.terms import Expr, variables
from companionforge_rewrite.analysis.transform import substitute
from companionforge_rewrite.analysis.views import behind_views, sliced_from, unfold
from companionforge_rewrite.registry import FLOATS, INTEGERS


@dataclass(frozen=True)
class Segments:
    """The meaning of a SegmentReduce node: `row` goes to the group `parent`."""

    row: t.Var
    parent: Expr
    reduction: ops.Reduction
    empty: float


@dataclass(frozen=True)
class _Scatter:
    """`update` of each `row` whose `parent` is the group, reduced onto `base`."""

    reduction: str
    base: Expr
    row: t.Var
    parent: Expr
    update: Expr
    groups: Expr


def _scatter(facts: Facts, element: Expr, group: t.Var) -> _Scatter | None:
    found = facts.scattered(behind_views(facts, element))
    pairs = found and found.row and equalities(found.hit, found.row)
    if not (found and found.row and pairs) or len(pairs) != 1 or pairs[0][1] != group:
        return None
    row = t.Var("row", found.row.extent)
    parent, update = (substitute(e, {found.row: row}) for e in (pairs[0][0], found.update))
    if within(parent, group.extent):
        groups = group.extent
    elif isinstance(parent, t.Position) and never_negative(parent.size - group.extent):
        groups = parent.size  # the result is sliced, as a spare last row collects what is unwanted
    else:
        return None
    return _Scatter(found.reduction, found.base, row, parent, update, groups)


def _same_groups(facts: Facts, first: _Scatter, second: _Scatter | None) -> bool:
    return second is not None and facts.trace(first.parent) == facts.trace(second.parent)


def _count(facts: Facts, term: Expr, total: _Scatter, group: t.Var) -> tuple[float, float] | None:
    """Read a term as `max(count + extra, least)` for the count of the group's rows."""
    term = behind_views(facts, term)
    if isinstance(term, t.Load):
        unique = unique_behind(facts.trace(total.parent), INVERSE)
        if unique is not None and unique_behind(term, COUNTS) is unique and term.index == (group,):
            is_whole = facts.trace(total.parent) == t.Load(unique.outputs[INVERSE], (total.row,))
            return (
                (0, 0)
                if is_whole and facts.shape(unique.outputs[INVERSE]) == (total.row.extent,)
                else None
            )
        ones = _scatter(facts, term, group)
        if ones is not None:
            is_count = ones.reduction == "add" and ones.update == 1 and ones.row == total.row
            is_count &= term.value.dtype in (*FLOATS, *INTEGERS, ir.DataType.DOUBLE)
            is_known = not isinstance(ones.base, t.Term) and _same_groups(facts, total, ones)
            return (ones.base, 0) if is_count and is_known else None  # type: ignore[return-value]
        term = unfold(facts, term) or 0
    match term:
        case t.Apply("Cast", dtype, (inner,)) if dtype in FLOATS:
            return _count(facts, inner, total, group)
        case t.Maximum(inner, int(least)) | t.Apply("Max", _, (inner, int() | float() as least)):
            found = _count(facts, inner, total, group)
            return found and (found[0], max(found[1], least))
        case t.Apply(
            "Add", _, (inner, int() | float() as extra) | (int() | float() as extra, inner)
        ):
            found = _count(facts, inner, total, group)
            return found and (found[0] + extra, found[1] + extra)
        case t.Poly() | t.Wrap():
            extra = constant_part(plain := unwrap(term))
            found = _count(facts, plain - extra, total, group) if extra else None
            return found and (found[0] + extra, found[1] + extra)
    return None


def _mean(facts: Facts, total: _Scatter, divisor: Expr, group: t.Var) -> Segments | None:
    count = _count(facts, divisor, total, group)
    if count is None or total.reduction != "add" or total.base != 0:
        return None
    extra, least = count
    # A guard against dividing by zero that float32 rounds away when there is a row.
    is_plain = 0 <= extra < 2**-24
    if least > 1 + extra or not (is_plain or extra == 1):
        return None
    empty = 0.0 if max(extra, least) > 0 else math.nan
    return Segments(total.row, total.parent, "mean" if is_plain else "mean_with_self", empty)


def is_lowest(number: float, like: ir.Value) -> bool:
    """Whether a maximum that starts from it is that of the finite rows alone."""
    assert like.dtype is not None
    return number <= float(ml_dtypes.finfo(like.dtype.numpy()).min)


def _sum_or_max(facts: Facts, scatter: _Scatter, group: t.Var, out: ir.Value) -> Segments | None:
    segments = Segments(scatter.row, scatter.parent, "sum", 0.0)
    if scatter.reduction == "add" and scatter.base == 0:
        return segments
    if scatter.reduction != "max":
        if scatter.reduction != "mul" or not unique_behind(facts.trace(scatter.parent), INVERSE):
            return None
        raise near_miss(
            "the rows of each group are multiplied, which no fused op does",
            "For positive rows, sum their logarithms.",
            out,
        )
    start = empty = scatter.base
    # `include_self=False` exports as first lowering every group that has a row.
    cleared = _scatter(facts, scatter.base, group)
    if (
        cleared
        and cleared.reduction == "min"
        and cleared.row == scatter.row
        and _same_groups(facts, scatter, cleared)
    ):
        start, empty = cleared.update, cleared.base
    if isinstance(start, t.Term) or isinstance(empty, t.Term) or not is_lowest(start, out):
        return None
    return replace(segments, reduction="max", empty=empty)


def _explain_overwrite(facts: Facts, out: ir.Value, element: Expr) -> None:
    """Two exporters lose a scatter's reduction, and leave this."""
    found = facts.scattered(element)
    if found and isinstance(found.hit, t.Found) and t.reads_data(found.update):
        rank = facts.trace(found.hit.table.keys[0])
        if unique_behind(rank, INVERSE) is not None and not t.find(
            t.Kept, *map(facts.trace, ranked_by(facts, rank) or ())
        ):
            raise near_miss(
                "the scatter has no reduction, so only the last row of each group is kept. The "
                "dynamo exporter makes this of scatter_reduce 'mean', and TorchScript of index_add",
                "Use scatter_add, and divide by the counts for a mean.",
                out,
            )


def segment_reduce(op: Any, out: ir.Value) -> ir.Value | None:
    """A scatter that sums, averages or takes the maximum of rows becomes SegmentReduce."""
    facts, node = Facts.of(out), out.producer()
    shape = facts.shape(out) or ()
    if out.dtype not in FLOATS or len(shape) != 2 or shape[0] == 1 or node is None:
        return None
    group, channel = t.Var("group", shape[0]), variable("channel", shape[1])
    element: Expr = t.Load(out, (group, channel))
    divisor = None
    if node.op_type == "Div" and isinstance(
        ratio := unfold(facts, t.Load(out, (group, channel))), t.Apply
    ):
        element, divisor = ratio.operands
    scatter = _scatter(facts, element, group)
    if scatter is None and divisor is None:
        _explain_overwrite(facts, out, element)
    if (
        scatter is None
        or not t.reads_data(scatter.update)
        or variables(scatter.update) != variables(scatter.row, channel)
    ):
        return None
    if variables(scatter.parent) != {scatter.row}:
        raise near_miss(
            "the group of a row differs between channels",
            "Expand one index per row over the channels.",
            out,
        )
    if divisor is None:
        segments = _sum_or_max(facts, scatter, group, out)
    else:
        segments = _mean(facts, scatter, divisor, group)
    if segments is None:
        return None
    glue = Glue(facts)
    features = glue.like(out, sliced_from(facts, scatter.update), (scatter.row, channel))
    whole = (scatter.groups, shape[1])
    reduced = glue.idiom("SegmentReduce", [features], whole, segments, (segments.parent,))
    return glue.like(out, t.Load(reduced, (group, channel)), (group, channel))


RULES = rule_per_op(
    "downsample.segments", Stage.LIFT, ("Div", "ScatterND", "ScatterElements"), segment_reduce
)
