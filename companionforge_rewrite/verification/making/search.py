"""Finding the widest plan whose inputs both models take.

A fused model refuses whatever its original was not built for, so it can be asked. That finds the
limits which no clue gives: those behind pooling or subdivision, of keys, and of index tables.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from companionforge_rewrite.verification.making.clues import Clues
from companionforge_rewrite.verification.making.plans import PROBE_ROWS, Column, Plan, Voxels
from companionforge_rewrite.verification.making.slots import Slot
from companionforge_rewrite.verification.models import Model

Accepts = Callable[[Plan], bool]

# A limit beyond this counts as none. A grid may be sized by the data, so a span with no limit is
# kept small.
_REACH, _BATCH_REACH = 4096, 33
_OPEN_AXIS, _OPEN_BATCH, _OPEN_LABELS = 24, 3, 4
_SETTINGS = (16, 64, 1, 0)


def beginnings(fused: Model[Any], slots: Sequence[Slot]) -> Iterator[tuple[Plan, Clues]]:
    """Plans for a few voxels close together, one for each guess at what the clues leave open."""
    has_settings = any(slot.is_integer and slot.is_setting for slot in slots)
    for setting in _SETTINGS if has_settings else _SETTINGS[:1]:
        clues = Clues(fused, slots, setting)
        taken = {column.slot for voxels in clues.lists for column in voxels.columns}
        others = [s for s in slots if s.is_integer and not s.is_setting and s not in taken]
        may_be_flat = any(voxels.batch is None for voxels in clues.lists)
        for is_flat, distinct, origin in itertools.product(
            (False, True)[: 1 + may_be_flat], (False, True)[: 1 + bool(others)], (None, 0, 1)
        ):
            spans = {Column(slot): range(1) for slot in others}
            for voxels in clues.lists:
                for column in voxels.columns:
                    start = _start(clues.limits.get(column), origin, column == voxels.batch)
                    spans[column] = range(start, start + 1)
                # Three columns may be a batch of flat images.
                _make_room(spans, voxels, clues, voxels.columns[0] if is_flat else voxels.batch)
            plan = Plan(slots, clues.lists, spans, clues.units, setting=setting, distinct=distinct)
            yield plan, clues


def _start(limit: range | None, origin: int | None, is_batch: bool) -> int:
    """With no `origin`, the first of the limit. If that is negative, a later layer may refuse."""
    guess = 0 if is_batch else origin or 0
    if limit and (guess not in limit or (origin is None and len(limit) <= _REACH)):
        return limit.start
    return guess


def _make_room(
    spans: dict[Column, range], voxels: Voxels, clues: Clues, batch: Column | None
) -> None:
    """Widen the shortest axis until the rows fit, which matters where their number is fixed."""

    def cost(column: Column) -> tuple[bool, bool, int]:
        span = spans[column]
        return span.stop >= _furthest(column, span, clues), column == batch, len(span)

    rows = voxels.axes[0].slot.rows(PROBE_ROWS)
    while math.prod(len(spans[column]) for column in voxels.columns) < rows:
        column = min(voxels.columns, key=cost)
        spans[column] = range(spans[column].start, spans[column].stop + 1)


def _furthest(column: Column, span: range, clues: Clues) -> int:
    stops = [span.start + min(_REACH, clues.extents.get(column, _REACH))]
    if column in clues.limits:
        stops.append(clues.limits[column].stop)
    if column.slot.is_integer:
        stops.append(int(np.iinfo(column.slot.dtype).max) + 1)
    return min(stops)


def widen(beginning: Plan, clues: Clues, fused_accepts: Accepts, both_accept: Accepts) -> Plan:
    """The fused model is asked first, as it needs no memory in proportion to a grid."""
    plan, batches = beginning, {voxels.batch for voxels in beginning.lists}
    for column, span in beginning.spans.items():
        reach = _BATCH_REACH if column in batches else _REACH
        furthest = min(span.start + reach, _furthest(column, span, clues))
        plan = _stretched(plan, column, furthest, fused_accepts)
        if len(plan.spans[column]) >= reach:
            size = _OPEN_BATCH if column in batches else _OPEN_AXIS
            size = _OPEN_LABELS if column.number is None else size
            plan = plan.with_span(column, range(span.start, span.start + max(size, len(span))))
    if not both_accept(plan):
        widest, plan = plan, beginning
        for column, span in widest.spans.items():
            plan = _stretched(plan, column, span.stop, both_accept)
    for column, span in plan.spans.items():
        # A table of rows, perhaps with a row of zeros. -1 is a missing neighbour in most.
        if column.number is None and span.stop - PROBE_ROWS in (0, 1):
            plan = dataclasses.replace(plan, row_indices=plan.row_indices | {column})
            with_missing = plan.with_span(column, range(-1, span.stop))
            if column.slot.dtype.kind == "i" and both_accept(with_missing):
                plan = with_missing
    return plan


def _stretched(plan: Plan, column: Column, furthest: int, accepts: Accepts) -> Plan:
    span = plan.spans[column]

    def is_refused(stop: int) -> bool:
        return not accepts(plan.with_span(column, range(span.start, stop)))

    if furthest <= span.stop:
        return plan
    if is_refused(furthest):
        furthest = span.stop + bisect.bisect(range(span.stop + 1, furthest), False, key=is_refused)
    return plan.with_span(column, range(span.start, furthest))
