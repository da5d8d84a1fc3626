"""The scatters that `export` spells out, so that threads cannot race and no NaN is lost."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from companionforge_rewrite import Stage, rule
from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis.algebra import flatten, position, unwrap
from companionforge_rewrite.analysis.transform import load

from .primitives import node_of


def _scattered_rows(op: Any, data: Any, row: Any, updates: Any, spread: Any, shape: Any) -> Any:
    scattered = op.ScatterElements(
        op.Flatten(data, _outputs=["matrix"]),
        op.Expand(op.Flatten(row, _outputs=["column"]), spread),
        op.Flatten(updates),
        _outputs=["scattered"],
    )
    return op.Reshape(scattered, shape, _outputs=["out"])


def _cells_numbered(facts: Facts, row: ir.Value, grid: Any) -> ir.Value | None:
    """The indices into `grid` of which `row` is the row-major number."""
    cells = row
    for op_type, slot in (("Add", 1), ("Gather", 1), ("Gather", 0)):  # by way of the last digit
        node = cells.producer()
        if node is None or node.op_type != op_type or (earlier := node.inputs[slot]) is None:
            return None
        cells = earlier
    *axes, _ = facts.axes(row) or (0,)
    if facts.shape(cells) != (*(facts.shape(row) or ())[:-1], len(grid)):
        return None
    digits = [position(load(cells, (*axes, axis)), size) for axis, size in enumerate(grid)]
    number = facts.expand(load(row, (*axes, 0)), lambda element: element.value is not cells)
    return cells if unwrap(number) == facts.settle(flatten(digits, grid)) else None


@rule("canonical.scatter_rows", Stage.CANONICALISE, _scattered_rows)
def scatter_rows(
    op: Any,
    out: ir.Value,
    data: ir.Value,
    row: ir.Value,
    updates: ir.Value,
    matrix: ir.Value,
    column: ir.Value,
    scattered: ir.Value,
    **_: ir.Value,
) -> Any:
    """ScatterElements(data as rows, the number of each cell, x) = ScatterND(data, cells, x)"""
    facts, node = Facts.of(out), node_of(scattered)
    shape, listed, given = (facts.shape(value) for value in (data, row, updates))
    if not shape or not listed or given is None or row.dtype != ir.DataType.INT64:
        return None
    flattened = (matrix, column, node.inputs[2] or out)
    depth, *splits = (node_of(value).attributes.get_int("axis", 1) for value in flattened)
    rank = len(listed) - 1
    if (
        node.attributes.get_int("axis", 0) != 0
        or facts.shape(out) != shape
        or depth < 1
        or (listed[-1], splits, given[rank:]) != (1, [rank, rank], shape[depth:])
        or given[:rank] != listed[:rank]
    ):
        return None
    cells = row if depth == 1 else _cells_numbered(facts, row, shape[:depth])
    reduction = node.attributes.get_string("reduction", "none")
    return cells and op.ScatterND(data, cells, updates, reduction=reduction)


def _keeping_nan(op: Any, base: Any, index: Any, updates: Any, nan: Any) -> Any:
    flags = op.ScatterElements(op.Cast(op.IsNaN(base)), index, op.Cast(op.IsNaN(updates)))
    scattered = op.ScatterElements(base, index, updates, _outputs=["scattered"])
    return op.Where(op.Cast(flags), nan, scattered)


@rule("canonical.scatter_nan", Stage.CANONICALISE, _keeping_nan)
def scatter_nan(
    op: Any, base: ir.Value, index: ir.Value, updates: ir.Value, nan: ir.Value, scattered: ir.Value
) -> Any:
    """Where(a NaN was scattered, NaN, scatter) = scatter, on finite features"""
    if Facts.of(scattered).shape(nan) != ():
        return None
    attributes = {name: each.value for name, each in node_of(scattered).attributes.items()}
    return op.ScatterElements(base, index, updates, **attributes)


RULES = [scatter_rows, scatter_nan]
