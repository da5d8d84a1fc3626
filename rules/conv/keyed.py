"""The keyed form: the op searches the graph's own keys, so keys that collided still collide."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError, Stage, check_shape, ops, rule
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import flatten, unwrap, wrap
from companionforge_rewrite.analysis.logic import all_, conjuncts, in_range
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.analysis.transform import assume, substitute
from companionforge_rewrite.analysis.views import behind_views

from .fusing import checked_neighbours, features_of, kernel_weight, only_table, tap_sum_pattern

INT64 = ir.DataType.INT64


@dataclass(frozen=True)
class _Search:
    """The key that a tap looks for, and what happens if that is outside the grid."""

    query: Expr
    outside: Literal["missing", "wrap"]


def _search(table: t.Table, present: Expr, row: Expr) -> _Search:
    parts = conjuncts(present)
    lookups = [part for part in parts if isinstance(part, t.Found)]
    checks = all_(part for part in parts if part not in lookups)
    if len(lookups) != 1 or assume(parts, row) != assume([checks], t.Row(table, lookups[0].query)):
        raise MatchFailureError("the row that is read is not always the one that the lookup found")
    digits = [assume([checks], digit) if checks != 1 else digit for digit in lookups[0].query]
    if table.grid is None:
        if checks != 1 or len(digits) != 1:
            raise MatchFailureError("a neighbour depends on more than one key")
        return _Search(digits[0], "missing")
    query = flatten(digits, table.grid)
    if checks == 1 and isinstance(query, t.Position) and query.size == t.product(table.grid):
        return _Search(query.operand, "wrap")
    if checks != in_range(query, t.product(table.grid)):
        raise MatchFailureError("a neighbour depends on bounds that its key alone does not decide")
    return _Search(query, "missing")


def _undone(digit: Expr) -> Expr:
    return digit.operand if isinstance(digit, t.Position) else digit


@rule("conv.keyed", Stage.FUSE, tap_sum_pattern)
def keyed(op: Any, out: ir.Value, features: ir.Value, weight: ir.Value, bias: ir.Value) -> ir.Value:
    """A TapSum whose taps look up a key plus a step becomes a SparseConv3D that takes the keys."""
    neighbours, facts = checked_neighbours(out, features, weight, bias), Facts.of(out)
    row, runs = neighbours.out_row, neighbours.runs
    presents = [facts.trace(run.present) for run in runs]
    table = only_table(presents)
    searches = [
        _search(table, p, facts.trace(run.row)) for p, run in zip(presents, runs, strict=True)
    ]
    if len({search.outside for search in searches}) > 1:
        raise MatchFailureError("the taps differ in what they do outside the grid")

    keys = [behind_views(facts, _undone(key)) for key in table.keys]
    grid = tuple(map(facts.sizes.resolve, table.grid or (-1,)))
    # Most taps start from the row's own key, which the graph already has and the grid bounds.
    start, steps = substitute(flatten(keys, grid), {table.row: row}), None
    if row.extent == facts.sizes.resolve(table.row.extent):
        reach = t.bounds(t.product(grid))[1] if table.grid and len(grid) == 1 else math.inf
        steps = _steps(facts, searches, start, row, reach)
    if steps is None:
        start = substitute(searches[0].query, {runs[0].tap: 0})
        steps = _steps(facts, searches, start, row)
    if steps is None:
        raise MatchFailureError("the key that a tap looks for is not the row's key plus a step")

    glue = Glue(facts, features)
    indices: dict[str, Any] = {
        "keys": glue.stack(keys, (table.row,), INT64),
        "queries": glue.tensor(start, (row,), INT64),
        "steps": glue.concat(
            [glue.tensor(s, (r.tap,), INT64) for s, r in zip(steps, runs, strict=True)], 0
        ),
        "grid": glue.vector(grid),
    }
    features = features_of(glue, features, table)
    check_shape({}, indices["keys"], ["rows", len(grid)])
    return ops.sparse_conv3d(
        features, kernel_weight(glue, weight), bias, outside=searches[0].outside, **indices
    )


def _steps(
    facts: Facts, searches: list[_Search], start: Expr, row: t.Var, reach: float = math.inf
) -> list[Expr] | None:
    """What each run of taps adds to `start`, if that is the same for every row.

    The op adds in int64. A narrower sum agrees only if `start`, at most `reach`, is far from
    overflowing.
    """
    base = facts.trace(start)
    steps = [unwrap(search.query) - unwrap(base) for search in searches]
    if row in t.variables(*steps):
        return None
    for search, step in zip(searches, steps, strict=True):
        is_small = reach + max(map(abs, t.bounds(step))) < 2**31
        widths = (INT64, ir.DataType.INT32) if is_small else (INT64,)
        if not any(search.query == wrap(base + step, dtype) for dtype in widths):
            return None
    return steps
