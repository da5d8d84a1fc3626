"""A plan says what values each input may hold, and makes inputs of any size from that."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from companionforge_rewrite.comparison import Array, is_float
from companionforge_rewrite.verification.making import patterns
from companionforge_rewrite.verification.making.slots import Slot
from companionforge_rewrite.verification.worker import Arrays

PROBE_ROWS = 21  # room for a box's 16 corners, and unlikely to be the length of a constant table
_MISSING_SHARE = 0.3


class Column(NamedTuple):
    """One column of an input, or with None all of it."""

    slot: Slot
    number: int | None = None


class Voxels(NamedTuple):
    """The columns, of one input or several, that together hold a list of voxels."""

    batch: Column | None
    axes: tuple[Column, ...]

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.axes if self.batch is None else (self.batch, *self.axes)


class Floats(NamedTuple):
    mean: float = 0.0
    spread: float = 1.0


@dataclass(frozen=True)
class Plan:
    slots: Sequence[Slot]
    lists: Sequence[Voxels] = ()
    spans: Mapping[Column, range] = dataclasses.field(default_factory=dict)
    units: Mapping[Column, float] = dataclasses.field(default_factory=dict)  # a cell, in floats
    row_indices: frozenset[Column] = frozenset()  # whose spans grow with the rows
    setting: int = 1
    distinct: bool = False  # whether integers that are not voxels must differ, as keys do

    def with_span(self, column: Column, span: range) -> Plan:
        return dataclasses.replace(self, spans={**self.spans, column: span})

    def box(self, voxels: Voxels) -> list[range]:
        batch = range(1) if voxels.batch is None else self.spans[voxels.batch]
        return [batch, *(self.spans[axis] for axis in voxels.axes)]

    def probe(self) -> Arrays:
        """A few rows that reach both ends of every span."""
        return self.feed(patterns.faces, PROBE_ROWS, np.random.default_rng(0), Floats())

    def feed(
        self, pattern: patterns.Pattern, rows: int, random: np.random.Generator, floats: Floats
    ) -> Arrays:
        feed = {slot.name: self._fill(slot, rows, random, floats) for slot in self.slots}
        for voxels in self.lists:
            count = voxels.axes[0].slot.rows(rows)
            cells = patterns.place(pattern, self.box(voxels), count, random)
            for column, values in zip(voxels.columns[::-1], cells.T[::-1], strict=False):
                slot, index = column
                if not slot.is_integer:  # clear of where flooring or rounding would change
                    values = (values + 0.25) * self.units.get(column, 1.0)
                assert index is not None
                feed[slot.name] = slot.with_column(feed[slot.name], index, values)
        return feed

    def with_repeats(self, feed: Arrays) -> Arrays:
        """The same, but the last third of the rows are at the voxels of the first third."""
        feed = dict(feed)
        for slot, index in (column for voxels in self.lists for column in voxels.columns):
            assert index is not None
            values = _repeating(slot.table(feed[slot.name])[:, index], 0)
            feed[slot.name] = slot.with_column(feed[slot.name], index, values)
        return feed

    def with_equal_rows(self, feed: Arrays) -> Arrays:
        """As `with_repeats`, but rows at one voxel are equal in every input."""
        listed = (slot for slot in self.slots if not slot.is_setting)
        return feed | {slot.name: _repeating(feed[slot.name], slot.row_axis) for slot in listed}

    def _fill(self, slot: Slot, rows: int, random: np.random.Generator, floats: Floats) -> Array:
        shape = slot.shape(rows)
        if is_float(slot.dtype):
            # A setting may be a scale or a divisor.
            values = np.full(shape, 0.5) if slot.is_setting else random.normal(*floats, shape)
        elif slot.dtype == bool:
            values = random.random(shape) < 0.5
        elif slot.is_setting:
            values = np.full(shape, self.setting)
        else:
            values = self._integers(Column(slot), rows, random)
        return np.asarray(values).astype(slot.dtype)

    def _integers(self, column: Column, rows: int, random: np.random.Generator) -> Array:
        shape, span = column.slot.shape(rows), self.spans.get(column, range(1))
        size = int(np.prod(shape))
        if self.distinct and column.slot.columns == 1:
            return random.permutation(2 * size)[:size].reshape(shape)
        stop = span.stop + (rows - PROBE_ROWS) * (column in self.row_indices)
        values = random.integers(0, stop, size)
        if span.start < 0:
            values[random.random(size) < _MISSING_SHARE] = span.start
        values[:2] = (stop - 1, span.start)[:size]
        return values.reshape(shape)


def _repeating(array: Array, axis: int) -> Array:
    rows = array.shape[axis]
    return np.asarray(array.take(np.arange(rows) % (rows - rows // 3), axis))
