"""Lifting any other reducing scatter of rows: a segment reduction, then one step with its base.

add:  base + sum(rows)        max:  Max(base, max(rows))        min:  Min(base, -max(-rows))
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import Stage, near_miss, rule_per_op
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import position
from companionforge_rewrite.analysis.repeats import may_repeat
from companionforge_rewrite.analysis.terms import Expr, Index, product, variables
from companionforge_rewrite.analysis.views import sliced_from, without_views
from companionforge_rewrite.registry import FLOATS
from companionforge_rewrite.scatters import as_table, cell_numbers

from .segments import Segments, is_lowest

_JOINS = {"add": "Add", "max": "Max", "min": "Min"}
_MAX_CELLS, _MAX_ELEMENTS = 2**28, 2**30  # past these, a kernel may take the size for a mistake


@dataclass(frozen=True)
class _Rows:
    """Each of `rows` goes to its parent among `cells`, in the result with its axes in `order`."""

    rows: ir.Value
    parents: ir.Value
    cells: Expr
    order: tuple[int, ...] = ()


def _rows(glue: Glue, updates: ir.Value, parents: ir.Value, shape: Index, depth: int) -> _Rows:
    """For a result of `shape`, of which the first `depth` axes are cells and the others a row."""
    count, width = product(glue.shape(parents)), product(shape[depth:])
    if glue.shape(updates) != (count, width):
        updates = glue.node("Flatten", updates, axis=len(glue.shape(updates)) - len(shape) + depth)
    if glue.shape(updates) != (count, width):
        updates = glue.adopt(updates, (count, width))
    flat = glue.node("Reshape", parents, glue.integers([-1]))
    return _Rows(updates, flat, product(shape[:depth]))


def _of_scatter_nd(glue: Glue, data: ir.Value, indices: ir.Value, updates: ir.Value) -> _Rows:
    facts = glue.facts
    shape, listed = facts.shape(data), facts.shape(indices)
    if shape and listed and facts.shape(updates) is not None and isinstance(listed[-1], int):
        parents = indices
        if (depth := listed[-1]) != 1:
            grid = cell_numbers(glue.node, glue.vector(shape[:depth]))
            parents = glue.adopt(glue.node("GatherND", grid, indices), listed[:-1])
        return _rows(glue, updates, parents, shape, depth)
    table = as_table(glue.node, data, indices, updates)
    count, width = (facts.sizes.counted((table.rows, axis), None) for axis in (0, 1))
    table.rows.type, table.parents.dtype = data.type, ir.DataType.INT64
    cells = facts.sizes.of(t.Load(glue.adopt(table.cells, ()), ()))
    return _Rows(glue.adopt(table.rows, (count, width)), glue.adopt(table.parents, (count,)), cells)


def _of_scatter_elements(
    glue: Glue, data: ir.Value, indices: ir.Value, updates: ir.Value, axis: int
) -> _Rows | None:
    """A row runs along the axes that the index was expanded over."""
    facts = glue.facts
    shape, extents, axes = facts.shape(data), facts.shape(indices), facts.axes(indices)
    own = facts.axes(updates)
    if not (shape and extents and axes and own) or not len(shape) == len(axes) == len(own):
        return None
    index, axis = without_views(facts, t.Load(indices, axes)), axis % len(shape)
    along = [
        n
        for n in range(len(shape))
        if n != axis and extents[n] == shape[n] and axes[n] not in variables(index)
    ]
    across = [n for n in range(len(shape)) if n not in along]
    # onnxruntime's own does not race, and is as fast for single numbers.
    if product(shape[n] for n in along) == 1 or product(extents[n] for n in across) in (0, 1):
        return None
    parents = glue.tensor(index, [axes[n] for n in across], ir.DataType.INT64)
    if len(across) > 1:
        grid = cell_numbers(glue.node, glue.vector([shape[n] for n in across]))
        parents = glue.node("GatherElements", grid, parents, axis=across.index(axis))
    order = (*across, *along)
    moved = glue.like(data, sliced_from(facts, t.Load(updates, own)), [own[n] for n in order])
    found = _rows(glue, moved, parents, tuple(shape[n] for n in order), len(across))
    return replace(found, order=order)


def _reduced(glue: Glue, found: _Rows, reduction: str, empty: float) -> ir.Value:
    """The table of each cell's reduction, with `empty` for a cell that has no row."""
    count, width = glue.shape(found.rows)
    row, sign = t.Var("row", count), -1 if reduction == "min" else 1
    parent = position(t.Load(found.parents, (row,)), found.cells)
    segments = Segments(row, parent, "sum" if reduction == "add" else "max", sign * empty)
    rows = found.rows if sign > 0 else glue.node("Neg", found.rows)
    table = glue.idiom("SegmentReduce", [rows], (found.cells, width), segments, (parent,))
    return table if sign > 0 else glue.node("Neg", table)


def _laid_out(glue: Glue, table: ir.Value, order: tuple[int, ...], data: ir.Value) -> ir.Value:
    if (shape := glue.facts.shape(data)) is None:
        return glue.node("Reshape", table, glue.node("Shape", data), allowzero=1)
    shape = tuple(shape[n] for n in order) or shape
    if glue.shape(table) != shape:
        table = glue.adopt(glue.node("Reshape", table, glue.vector(shape), allowzero=1), shape)
    back = tuple(map(order.index, sorted(order)))
    return table if list(order) == sorted(order) else glue.node("Transpose", table, perm=back)


def _blank(facts: Facts, data: ir.Value, reduction: str) -> float | None:
    """The one number that the base is filled with, if that changes no row."""
    axes = facts.axes(data)
    fill = None if axes is None else facts.settle(t.Load(data, axes))
    if not isinstance(fill, int | float):
        return None
    if reduction == "add":
        return 0.0 if fill == 0 else None
    return float(fill) if is_lowest(fill if reduction == "max" else -fill, data) else None


def scatter_of_rows(op: Any, out: ir.Value) -> ir.Value | None:
    """Any other scatter that adds rows, or takes their maximum or minimum, gets a SegmentReduce."""
    facts, node = Facts.of(out), out.producer()
    assert node is not None
    data, indices, updates = node.inputs
    reduction = node.attributes.get_string("reduction", "none")
    if not (data and indices and updates) or reduction not in _JOINS:
        return None
    dtypes = {value.dtype for value in (data, updates, out) if value.dtype}
    if len(dtypes) != 1 or (dtype := dtypes.pop()) not in FLOATS:
        return None
    for value in (data, updates):  # one may come from an operator that nothing describes
        value.dtype = dtype
    glue, found = Glue(facts, data, updates), None
    if node.op_type == "ScatterElements":
        axis = node.attributes.get_int("axis", 0)
        found = _of_scatter_elements(glue, data, indices, updates, axis)
    elif may_repeat(facts, indices):
        found = _of_scatter_nd(glue, data, indices, updates)
    if found is None:
        return None
    cells, elements = found.cells, found.cells * glue.shape(found.rows)[1]
    if t.bounds(cells)[0] > _MAX_CELLS or t.bounds(elements)[0] > _MAX_ELEMENTS:
        raise near_miss(
            "the result is larger than a fused op may give",
            "Scatter into the distinct cells, which Unique lists.",
            out,
        )
    blank = _blank(facts, data, reduction)
    neutral = {"add": 0.0, "max": -math.inf, "min": math.inf}[reduction]
    table = _reduced(glue, found, reduction, neutral if blank is None else blank)
    result = _laid_out(glue, table, found.order, data)
    return glue.node(_JOINS[reduction], data, result) if blank is None else result


RULES = rule_per_op(
    "downsample.scatter", Stage.LIFT, ("ScatterND", "ScatterElements"), scatter_of_rows
)
