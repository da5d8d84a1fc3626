"""What the fused nodes say of the model's inputs.

Coords reach a node through any arithmetic. Rather than read it, this moves each column of the
inputs and watches how the node's operand moves. A slope and an offset then carry the node's
attributes back to that column. These are only clues: the search tries them on both models.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from companionforge_rewrite import registry
from companionforge_rewrite.comparison import Array
from companionforge_rewrite.errors import ModelError, RunError
from companionforge_rewrite.graphs import ancestors, reads
from companionforge_rewrite.verification.making.patterns import Window
from companionforge_rewrite.verification.making.plans import Column, Plan, Voxels
from companionforge_rewrite.verification.making.slots import Slot
from companionforge_rewrite.verification.models import Model, fused_within

_STEP = 64  # a multiple of the usual windows and factors, so that dividing by them is exact
_MAX_COLUMNS = 128
# Nothing behind these is an index: only its size or its sign is used.
_BARRIERS = {"Shape", "Size", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Sign"}
# A table that has passed only through these is still a table.
_TIDYING = {
    *("Cast", "CastLike", "Identity", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze"),
    *("Where", "Add", "Sub", "Max", "Min", "Clip", "Equal", "Not", "Constant"),
}


class Use(NamedTuple):
    """An integer operand of a fused node, and the model's inputs that it is made from."""

    value: ir.Value
    operand: registry.Operand
    form: registry.Form
    attributes: Mapping[str, Any]
    sources: list[Slot]
    path: list[ir.Node]

    @property
    def is_coords(self) -> bool:
        return "columns" in self.operand.axes

    @property
    def may_be_voxels(self) -> bool:
        is_cell = "digits" in self.operand.axes and any(x.name == "grid" for x in self.form.inputs)
        return self.is_coords or is_cell or any(node.op_type not in _TIDYING for node in self.path)


class Line(NamedTuple):
    """Column `target` of an operand is `offset + slope * x`, for `x` in a column of an input.

    Where `x` is divided first, the line is a staircase, and each stair is `rise` high.
    """

    target: int
    slope: float
    offset: float
    rise: float


class Clues:
    def __init__(self, fused: Model[Any], slots: Sequence[Slot], setting: int) -> None:
        self._fused, self._blank = fused, Plan(slots, setting=setting).probe()
        self.limits: dict[Column, range] = {}
        self.extents: dict[Column, int] = {}  # from the strides of a key
        self.units: dict[Column, float] = {}
        self.batches: set[Column] = set()
        self.windows: dict[Window, None] = {}
        self._lines: dict[ir.Value, dict[Column, Line]] = {}
        groups: list[list[Column]] = []
        for use in _uses(fused, slots):
            if use.may_be_voxels:
                taken = {column.slot for group in groups for column in group}
                groups += self._voxel_columns(use, [s for s in use.sources if s not in taken])
                if use.is_coords:
                    self._read_coords(use)
                else:
                    self._read_keys(use)
        self.lists = [self._arranged(group) for group in groups]

    def _voxel_columns(self, use: Use, free: list[Slot]) -> list[list[Column]]:
        tables = [_columns([slot]) for slot in free if slot.is_integer]
        moving = [column for column in self._follow(use) if column.slot in free]
        for group in ([column for table in tables for column in table], moving):
            if len(group) in (3, 4):
                return [group]
        if whole := [table for table in tables if len(table) in (3, 4)]:
            return whole
        return [
            table for slot in free if len(table := _columns([slot])) in (3, 4) and use.is_coords
        ]

    def _arranged(self, group: list[Column]) -> Voxels:
        if len(group) == 3:
            return Voxels(None, tuple(group))
        named = [column for column in group if column in self.batches]
        alone = [column for column in group if column.slot.columns == 1]
        open_ended = [column for column in group if column not in self.extents]
        batch = next((x[0] for x in (named, alone, open_ended) if len(x) == 1), group[0])
        return Voxels(batch, tuple(column for column in group if column != batch))

    def _read_coords(self, use: Use) -> None:
        lines, attributes = self._follow(use), use.attributes
        batch_column = attributes.get("batch_column", -1)
        lower, upper = attributes.get("lower"), attributes.get("upper")
        # With coords of two levels, the limits may be those of either.
        is_limited = lower and upper and sum("columns" in x.axes for x in use.form.inputs) == 1
        windows = []
        for column, (target, slope, offset, _) in lines.items():
            if not column.slot.is_integer:
                slope *= self.units.setdefault(column, 1 / abs(slope))
            if target == batch_column:
                self.batches.add(column)
            elif window := attributes.get("window"):
                axis = target - (0 <= batch_column < target)
                start = -int(offset) - attributes.get("shift", (0, 0, 0))[axis]
                windows.append((window[axis], start))
            if is_limited and lower and upper:
                low, high = sorted((np.array([lower[target], upper[target] - 1]) - offset) / slope)
                span = range(int(np.ceil(low)), int(np.floor(high)) + 1)
                before = self.limits.get(column, span)
                self.limits[column] = range(
                    max(span.start, before.start), min(span.stop, before.stop)
                )
        if len(windows) == 3 and all(size for size, _ in windows):
            self.windows[Window(*zip(*windows, strict=True))] = None

    def _read_keys(self, use: Use) -> None:
        """In a row-major key, an axis is as long as the next stride is larger than its own."""
        lines = self._follow(use)
        if len({line.target for line in lines.values()}) == 1:
            strides = sorted(lines, key=lambda column: abs(lines[column].rise))
            for inner, outer in itertools.pairwise(strides):
                if (extent := int(abs(lines[outer].rise / lines[inner].slope))) > 1:
                    self.extents[inner] = min(extent, self.extents.get(inner, extent))

    def _follow(self, use: Use) -> dict[Column, Line]:
        if use.value not in self._lines:
            try:
                self._lines[use.value] = dict(self._measure(use))
            except (RunError, ModelError):  # it is no plain arithmetic
                self._lines[use.value] = {}
        return self._lines[use.value]

    def _measure(self, use: Use) -> Iterator[tuple[Column, Line]]:
        """With every row at one voxel, any order of the rows gives the same operand."""
        name, columns = str(use.value.name), _columns(use.sources)
        nodes = self._fused.region([name], self._blank).nodes
        if len(columns) > _MAX_COLUMNS or any(map(fused_within, nodes)):
            return
        if any(node.op_type in ("ReduceMax", "ReduceMin") for node in nodes):
            return  # the grid is taken from the data
        zeros = self._blank | {s.name: np.zeros_like(self._blank[s.name]) for s in use.sources}

        def first_row(column: Column, value: int) -> Array:
            slot, index = column
            assert index is not None
            feed = zeros | {slot.name: slot.with_column(zeros[slot.name], index, value)}
            operand = feed[name] if name in feed else self._fused.compute([name], feed)[name]
            return np.atleast_1d(operand)[:1].ravel().astype(np.float64)

        for column in columns:
            step = _STEP if column.slot.dtype.itemsize > 1 else _STEP // 2  # twice must fit
            origin, near, far = (first_row(column, n * step) for n in range(3))
            if origin.shape == near.shape == far.shape:
                is_line = (near != origin) & (np.abs(origin + far - 2 * near) <= 1)
                if is_line.sum() == 1:
                    target = int(is_line.argmax())
                    moves = (first_row(column, 1 << n) - origin for n in range(step.bit_length()))
                    rise = next(move[target] for move in moves if move[target])
                    slope = (far - origin)[target] / (2 * step)
                    yield column, Line(target, slope, origin[target], rise)


def _columns(slots: Sequence[Slot]) -> list[Column]:
    return [Column(slot, index) for slot in slots for index in range(slot.columns)]


def _uses(fused: Model[Any], slots: Sequence[Slot]) -> list[Use]:
    """Those of coords first, as they say the most."""
    tables = [slot for slot in slots if slot.dtype != bool and not slot.is_setting]
    uses = []
    for outer in fused.graph:
        for node in fused_within(outer):
            form, attributes = registry.form_of(node)
            for operand, value in zip(form.inputs, node.inputs, strict=True):
                if value is None or operand.dtypes == registry.FLOATS or not operand.axes:
                    continue
                # What a body computes cannot be watched, but what it reads from outside can.
                roots = [value] if value.graph is fused.graph else list(reads(outer))
                path = ancestors(roots, _may_be_index)
                read = {x.name for x in (*roots, *(x for n in path for x in reads(n)))}
                sources = [slot for slot in tables if slot.name in read]
                if value.graph is not fused.graph:
                    sources = [slot for slot in sources if slot.is_integer]
                    value, path = outer.outputs[0], [outer]
                uses.append(Use(value, operand, form, attributes, sources, path))
    return sorted(uses, key=lambda use: not use.is_coords)


def _may_be_index(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and node.op_type not in _BARRIERS and not fused_within(node)
