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
from companionforge_rewrite.verification.making.plans import PROBE_ROWS, Column, Plan
from companionforge_rewrite.verification.making.slots import Slot
from companionforge_rewrite.verification.models import Model

Accepts = Callable[[Plan], bool]

# A limit beyond this counts as none. A grid may be sized by the data, so a span with no limit is
# kept small.
_REACH = 4096
_OPEN_AXIS, _OPEN_BATCH, _OPEN_LABELS = 24, 3, 4
_SETTINGS = (16, 64, 1, 0)


def beginnings(fused: Model[Any], slots: Sequence[Slot]) -> Iterator[tuple[Plan, Clues]]:
    """Plans for a few voxels close together, one for each guess at what the clues leave open."""
    has_settings = any(slot.is_integer and slot.is_setting for slot in slots)
    for setting in _SETTINGS if has_settings else _SETTINGS[:1]:
        clues = Clues(fused, slots, setting)
        taken = {column.slot for voxels in clues.lists for column in voxels.columns}
        others = [s for s in slots if s.is_integer and not s.is_setting and s not in taken]
        for distinct, origin in itertools.product((False, True)[: 1 + bool(others)], (0, 1)):
            spans = {Column(slot): range(1) for slot in others}
            for voxels in clues.lists:
                for column in voxels.columns:
                    is_axis = column != voxels.batch
                    limit = clues.limits.get(column)
                    is_near = limit is not None and (limit.start > 0 or len(limit) <= _REACH)
                    start = limit.start if limit and is_near else origin * is_axis
                    spans[column] = range(start, start + 1)
                _make_room(spans, voxels.columns[::-1], voxels.batch, clues)
            yield (
                Plan(slots, clues.lists, spans, clues.units, frozenset(), setting, distinct),
                clues,
            )


def _make_room(
    spans: dict[Column, range], columns: Sequence[Column], batch: Column | None, clues: Clues
) -> None:
    """Widen the shortest axis until the rows fit, which matters where their number is fixed."""
    while math.prod(len(spans[column]) for column in columns) < columns[0].slot.rows(PROBE_ROWS):

        def cost(column: Column) -> tuple[bool, bool, int]:
            span = spans[column]
            return span.stop >= _furthest(column, span, clues), column == batch, len(span)

        column = min(columns, key=cost)
        spans[column] = range(spans[column].start, spans[column].stop + 1)


def _furthest(column: Column, span: range, clues: Clues) -> int:
    stops = [span.start + _REACH, span.start + clues.extents.get(column, _REACH)]
    if column in clues.limits:
        stops.append(clues.limits[column].stop)
    if column.slot.is_integer:
        stops.append(int(np.iinfo(column.slot.dtype).max) + 1)
    return min(stops)


def widen(beginning: Plan, clues: Clues, fused_accepts: Accepts, both_accept: Accepts) -> Plan:
    """The fused model is asked first, as it needs no memory in proportion to a grid."""
    plan, batches = beginning, {voxels.batch for voxels in beginning.lists}
    for column, span in beginning.spans.items():
        plan = _stretched(plan, column, _furthest(column, span, clues), fused_accepts)
        if len(plan.spans[column]) >= _REACH:
            size = _OPEN_BATCH if column in batches else _OPEN_AXIS
            size = _OPEN_LABELS if column.index is None else size
            plan = plan.with_span(column, range(span.start, span.start + max(size, len(span))))
    if not both_accept(plan):
        widest, plan = plan, beginning
        for column, span in widest.spans.items():
            plan = _stretched(plan, column, span.stop, both_accept)
    for column, span in plan.spans.items():
        # A table of rows, perhaps with a row of zeros. -1 is a missing neighbour in most.
        if column.index is None and span.stop - PROBE_ROWS in (0, 1):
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
