"""Marching cubes: a case table lists each cell's edges, and Unique welds those with one key.

The graph computes a point for every corner of every triangle and scatters them to the vertices.
The fused op says which cell and edge each vertex is, so the same formula runs once per vertex.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from companionforge_rewrite import (
    MatchFailureError,
    Stage,
    check_shape,
    ops,
    rule_per_op,
)
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import (
    as_given,
    quotient,
    summands,
    unflatten,
    unwrap,
    variable,
    wrap,
)
from companionforge_rewrite.analysis.evaluate import can_evaluate
from companionforge_rewrite.analysis.glue import index_dtype
from companionforge_rewrite.analysis.logic import at_least_zero
from companionforge_rewrite.analysis.operators.sorts import (
    INVERSE,
    is_sorted,
    ranked_by,
    unique_behind,
)
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.analysis.transform import substitute
from companionforge_rewrite.analysis.views import is_view

from .selections import counts_in

INT64 = ir.DataType.INT64
MAX_EDGES = 64
MAX_ENTRIES = 2**16


class _UnlikeError(Exception):
    """The list is not made by a case table."""


class _Corners:
    """The list of corners. A mask keeps slots of each cell's case: corners, or whole triangles."""

    def __init__(self, facts: Facts, corner: t.Var, key: Expr) -> None:
        self._facts = facts
        entries = t.find(t.Kept, facts.trace(key))
        counts = {facts.sizes.resolve(entry.selection.count) for entry in entries}
        count = counts.pop() if len(counts) == 1 else corner.extent
        width = quotient(corner.extent, count)
        if not isinstance(width, int) or width * count != corner.extent:
            raise _UnlikeError
        kept, self._part = t.Var("kept", count), variable("part", width)
        self._by_part = {corner: kept * width + self._part}
        entries = t.find(t.Kept, facts.trace(substitute(key, self._by_part)))
        if [entry.rank for entry in entries] != [kept]:
            raise _UnlikeError
        self._entry, selection = entries[0], entries[0].selection
        # The mask is a test of a constant table, which shows how many slots a case has.
        tables = [
            e.value
            for e in t.find(t.Load, facts.trace(selection.mask))
            if not e.is_data() and len(e.index) > 1 and t.reads_data(e.index[0])
        ]
        table = facts.constant(tables[0], MAX_ENTRIES) if len(tables) == 1 else None
        if table is None or table[0].size % width:
            raise _UnlikeError
        self.table = table.reshape(len(table), -1)
        is_listed = self.table.reshape(len(table), -1, width) >= 0
        slots = is_listed.shape[1]
        self.cell = t.Var("cell", quotient(facts.sizes.resolve(selection.place.extent), slots))
        self._slot = t.Var("slot", slots)
        self._place = self.cell * slots + self._slot
        keep = self._by_slot(substitute(selection.mask, {selection.place: self._place}))
        tested = next((e for e in t.find(t.Load, keep) if e.value is tables[0]), None)
        if tested is None or (is_listed != is_listed[..., :1]).any():
            raise _UnlikeError
        case, first = tested.index[0], self._slot * width
        entry = unflatten(first + self._part, table.shape[1:])
        self._listed = listed = t.Load(tables[0], (case, *entry))
        if keep not in (at_least_zero(substitute(listed, {self._part: n})) for n in range(width)):
            raise _UnlikeError
        self.case = as_given(case, len(table))
        edges = int(listed.high) + 1
        if t.variables(self.case) != {self.cell} or not 1 < edges <= MAX_EDGES:
            raise _UnlikeError
        self.edge = t.Var("edge", edges)

    def _by_slot(self, expr: Expr) -> Expr:
        return self._facts.expand(
            expr, lambda e: self._slot in e.variables or is_view(self._facts, e)
        )

    def by_cell_and_edge(self, expr: Expr) -> Expr:
        """A formula for a corner, in terms of its `cell` and `edge` alone."""
        count = self._entry.selection.count
        expr = self._facts.expand(
            substitute(expr, self._by_part), lambda e: count in counts_in(self._facts, e.value)
        )
        expr = substitute(
            self._by_slot(substitute(expr, {self._entry: self._place})), {self._listed: self.edge}
        )
        if not t.variables(expr).isdisjoint((self._slot, self._part, self._entry.rank)):
            raise MatchFailureError(
                "a corner's key or point depends on more than its cell and edge"
            )
        return expr


def case_table(op: Any, out: ir.Value) -> ir.Value | None:
    """Corners that a case table lists and a Unique welds become a MeshTopologyExtract."""
    facts = Facts.of(out)
    axes = facts.axes(out) or ()
    written = facts.scattered(t.Load(out, axes)) if axes and isinstance(axes[0], t.Var) else None
    if written is None or written.reduction != "none" or not isinstance(written.hit, t.Found):
        return None
    table, vertex = written.hit.table, axes[0]
    assert isinstance(vertex, t.Var)
    rank = facts.trace(table.keys[0])
    unique, keys = unique_behind(rank, INVERSE), ranked_by(facts, rank)
    if unique is None or keys is None or len(keys) != 1 or written.hit.query != (vertex,):
        return None
    inverse, corner = unique.outputs[INVERSE], table.row
    if (
        rank != t.Load(inverse, (corner,))
        or facts.shape(inverse) != (corner.extent,)
        or vertex.extent != inverse.meta["limit"]
    ):
        return None
    try:
        corners = _Corners(facts, corner, keys[0])
    except _UnlikeError:
        return None
    if not is_sorted(unique):
        raise MatchFailureError("the vertices are not sorted by key", unique)
    key = corners.by_cell_and_edge(keys[0])
    point = corners.by_cell_and_edge(substitute(written.update, {t.Row(table, (vertex,)): corner}))

    parts = summands(unwrap(key))
    step = t.total(part for part in parts if corners.edge in t.variables(part))
    if (
        not can_evaluate(step)
        or corners.cell in t.variables(step)
        or wrap(unwrap(key), INT64) != key
    ):
        raise MatchFailureError("an edge's key is not its cell's key plus a step, in int64", unique)
    glue = Glue(facts)
    cases = glue.tensor(corners.case, (corners.cell,), index_dtype(corners.case))
    cell_keys = glue.tensor(unwrap(key) - step, (corners.cell,), INT64)
    dims: dict[str, Any] = {}
    check_shape(dims, cases, ["cells"])
    check_shape(dims, cell_keys, ["cells"])
    mesh = ops.case_table_mesh(
        cases,
        corners.table.astype(np.int64),
        cell_keys,
        glue.tensor(step, (corners.edge,), INT64),
    )
    facts.offer(inverse, glue.adopt(mesh.faces, (corner.extent,)))
    cell, edge = (
        t.Load(glue.adopt(v, glue.shape(out)[:1]), (vertex,)) for v in (mesh.voxels, mesh.edges)
    )
    return glue.like(out, substitute(point, {corners.cell: cell, corners.edge: edge}), axes)


RULES = rule_per_op("mesh.case_table", Stage.FUSE, ("ScatterND", "ScatterElements"), case_table)
