"""A gather of rows is an upsample if it goes by each voxel's group, or finds its coarse voxel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import (
    MatchFailureError,
    Stage,
    check_shape,
    ops,
    rule,
    rule_per_op,
)
from companionforge_rewrite.analysis import INTERNAL_DOMAIN, Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import as_given, variable
from companionforge_rewrite.analysis.glue import index_dtype
from companionforge_rewrite.analysis.logic import not_
from companionforge_rewrite.analysis.operators.sorts import INVERSE, ranked_by, unique_behind
from companionforge_rewrite.analysis.transform import assume, substitute, substitution
from companionforge_rewrite.analysis.views import sliced_from

from ..lookup.cells import batch_column_of, spatial
from ..lookup.coords import columns_of, is_coords, on_some_coords
from ..lookup.grid import Box, Grid, any_voxel, limits, overlap, slabs
from ..lookup.probes import only_table
from ..lookup.strays import Strays, proven_strays
from ..lookup.tracing import repeats_of, trace_lookups
from .copies import Copy, copies_behind

MAX_FACTOR = 64


def _divisions(query: t.Index) -> list[t.Term]:
    floats = [term for term in t.find(t.Apply, *query) if term.op == "Div"]
    return [term for term in (*t.find(t.Quotient, *query), *floats) if t.find(t.Load, term)]


def _is_upsample(facts: Facts, copy: Copy, *, is_last_gather: bool) -> bool:
    present, parent = trace_lookups(facts, (copy.present, copy.parent))
    if unique_behind(parent, INVERSE) is not None:
        return is_last_gather and present == 1 and ranked_by(facts, parent) is not None
    # The row itself is divided where a table of neighbours was flattened, as in a convolution.
    return any(
        all(
            load.variables <= {copy.row} and copy.row in load.index
            for load in t.find(t.Load, division)
        )
        for row in t.find(t.Row, parent)
        for division in _divisions(row.query)
    )


def row_copy(op: Any, out: ir.Value) -> ir.Value | None:
    """A gather by the inverse of a Unique, or by a lookup of divided coords, becomes RowCopy."""
    facts = Facts.of(out)
    copies = [copy for copy in copies_behind(facts, out) if t.reads_data(copy.parent)]
    copy = next((c for c in copies if _is_upsample(facts, c, is_last_gather=c is copies[0])), None)
    if copy is None:
        return None
    glue = Glue(facts)
    return glue.idiom(
        "RowCopy", [copy.features(glue, out)], glue.shape(out), copy, (copy.present, copy.parent)
    )


def _row_copy(op: Any, features: Any) -> Any:
    return op.RowCopy(features, _domain=INTERNAL_DOMAIN, _allow_other_inputs=True, _outputs=["out"])


def _factor(columns: t.Index, column: t.Expr, lookup: t.Expr) -> int:
    """How far a fine voxel moves along a column before the lookup changes. A proof confirms it."""
    origin = dict.fromkeys(columns, 0)
    moves = (substitute(lookup, origin | {column: step}) for step in range(MAX_FACTOR + 1))
    start = next(moves)
    return next((step for step, moved in enumerate(moves, 1) if moved != start), 1)


def _orphans(copy: Copy, present: t.Expr, parent: t.Expr) -> str:
    if present == 0:
        return "zero"
    if present != 1 or parent not in (0, copy.parents - 1):
        raise MatchFailureError("a voxel with no parent gets neither zeros nor an end row")
    return "first" if parent == 0 else "last"


def _lookup_of_parents(
    facts: Facts, copy: Copy, table: t.Table, coords: ir.Value
) -> dict[str, Any]:
    present, parent = trace_lookups(facts, (copy.present, copy.parent), coords)
    grid = Grid(facts, table, coords, t.Var("voxel", table.row.extent))
    queries = tuple(digit for row in t.find(t.Row, parent) for digit in row.query)
    match list({load.value for load in t.find(t.Load, *queries) if load.is_data()}):
        case [fine] if is_coords(facts, fine) and facts.shape(fine) == (
            copy.row.extent,
            len(grid.box),
        ):
            columns = columns_of(facts, fine, copy.row)
        case _:
            raise MatchFailureError("the parents are not looked up by one tensor of fine coords")
    factor = [_factor(columns, column, t.Row(table, queries)) for column in columns]

    def copied(cell: t.Index) -> t.Index:
        """Whether a fine voxel in this cell copies a row, and which."""
        within = (variable(f"within{column}", size) for column, size in enumerate(factor))
        places = zip(columns, cell, factor, within, strict=True)
        return tuple(map(substitution({e: c * n + r for e, c, n, r in places}), (present, parent)))

    def orphans_in(box: Box, query: Callable[[t.Index], t.Index]) -> str:
        cell = any_voxel(box)
        found, copies = t.Found(table, query(cell)), copied(cell)
        if [assume([found], part) for part in copies] != [1, t.Row(table, found.query)]:
            raise MatchFailureError("the row that is read is not always that of the coarse voxel")
        return _orphans(copy, *(assume([not_(found)], part) for part in copies))

    def prove_strays(strays: Strays) -> None:
        inside = tuple(map(overlap, strays.box, strays.tested))
        outside = (_orphans(copy, *copied(any_voxel(slab))) for slab in slabs(strays.box, inside))
        if {orphans_in(inside, strays.query), *outside} != {orphans}:
            raise MatchFailureError("orphans outside the grid get another row than those in it")

    orphans = orphans_in(grid.box, grid.key)
    if table.reach is not None or copy.parents != facts.sizes.resolve(table.row.extent):
        raise MatchFailureError("the search does not cover just the rows of the features")
    batch_column, strays = batch_column_of(factor), proven_strays(grid, prove_strays)
    return (
        limits(grid.box)
        | (strays.attributes if strays else {})
        | {
            "coords": facts.current(coords),
            "fine_coords": facts.current(fine),
            "batch_column": batch_column,
            "factor": spatial(factor, batch_column),
            "orphans": orphans,
        }
    )


@rule("upsample.coordinate", Stage.FUSE, _row_copy)
def coordinate(op: Any, out: ir.Value, features: ir.Value) -> ir.Value | None:
    """A RowCopy that provably looks up `fine_coords // factor` takes the two coords alone."""
    copy, facts = out.meta["meaning"], Facts.of(out)
    traced = trace_lookups(facts, (copy.present, copy.parent))
    if not t.find(t.Found, *traced):
        return None
    table = only_table(traced)
    arguments = on_some_coords(
        facts, table.keys, lambda c: _lookup_of_parents(facts, copy, table, c)
    )
    dims: dict[str, Any] = {}
    check_shape(dims, features, ["rows", "channels"])
    check_shape(dims, arguments["coords"], ["rows", "columns"])
    check_shape(dims, arguments["fine_coords"], ["out_rows", "columns"])
    return ops.sparse_upsample(
        features, repeats=repeats_of(facts, (table, copy.parent)), **arguments
    )


@rule("upsample.indexed", Stage.FUSE, _row_copy)
def indexed(op: Any, out: ir.Value, features: ir.Value) -> ir.Value:
    """Any other RowCopy with no mask becomes a SparseUpsample that takes each row's parent."""
    copy, facts = out.meta["meaning"], Facts.of(out)
    if copy.present != 1:
        raise MatchFailureError("some rows are masked, which only the coordinate form does")
    parent = sliced_from(facts, as_given(copy.parent, copy.parents))
    parents = Glue(facts, features).tensor(parent, (copy.row,), index_dtype(parent))
    check_shape({}, features, ["rows", "channels"])
    check_shape({}, parents, ["out_rows"])
    return ops.sparse_upsample(features, parents=parents)


_LAST_OPS = ("Gather", "GatherND", "GatherElements", "Mul", "Transpose", "Where")

RULES = [
    *rule_per_op("upsample.copy", Stage.LIFT, _LAST_OPS, row_copy),
    coordinate,
    indexed,
]
