"""Reading probes as "the row's key plus a step", which needs no proof about what the keys mean."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError, check_shape
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import as_given, flatten, unwrap, wrap
from companionforge_rewrite.analysis.logic import all_, cases, conjuncts, in_range
from companionforge_rewrite.analysis.terms import Expr, Index
from companionforge_rewrite.analysis.transform import assume, substitute
from companionforge_rewrite.analysis.views import sliced_from

from .guards import gathering_if, gathering_last
from .probes import Probes, repeats_in, trace_probes

INT64 = ir.DataType.INT64


@dataclass(frozen=True)
class _Query:
    """The key that a probe looks for, and what happens if that is outside the grid."""

    key: Expr
    outside: Literal["missing", "wrap"]


def _found(table: t.Table, present: Expr, row: Expr) -> tuple[Index, Expr]:
    """The key whose row a probe reads, and what else must hold."""
    parts = conjuncts(present)
    lookups = [part for part in parts if isinstance(part, t.Found)]
    checks = all_(part for part in parts if part not in lookups)
    if len(lookups) != 1 or assume(parts, row) != assume([checks], t.Row(table, lookups[0].query)):
        raise MatchFailureError("the row that is read is not always the one that the lookup found")
    return lookups[0].query, checks


def _has_distinct_keys(facts: Facts, table: t.Table) -> bool:
    """Whether the graph has no use for a shared key, such as a spare one for the rows to drop."""
    return not table.allows_repeats and not any(cases(facts.trace(key)) for key in table.keys)


def searches_of(
    facts: Facts, runs: Sequence[Probes]
) -> tuple[t.Table, list[Expr], list[Expr]] | None:
    """For a search of single keys with no grid: the table, and each run's key and condition."""
    try:
        table, traced = trace_probes(facts, runs)
    except MatchFailureError:
        return None  # the keyed form has given the reason
    if table.grid is not None or len(table.keys) != 1 or not _has_distinct_keys(facts, table):
        return None
    found = [_found(table, *probe) for probe in traced]
    checks = [gathering_last(check) for _, check in found]
    return table, [gathering_if(c, q) for ((q,), _), c in zip(found, checks, strict=True)], checks


def _query(table: t.Table, present: Expr, row: Expr) -> _Query:
    query, checks = _found(table, present, row)
    digits = [assume([checks], digit) if checks != 1 else digit for digit in query]
    if table.grid is None:
        if checks != 1 or len(digits) != 1:
            raise MatchFailureError("a neighbour depends on more than one key")
        return _Query(digits[0], "missing")
    key = flatten(digits, table.grid)
    if checks == 1 and isinstance(key, t.Position) and key.size == t.product(table.grid):
        return _Query(key.operand, "wrap")
    if checks != in_range(key, t.product(table.grid)):
        raise MatchFailureError("a neighbour depends on bounds that its key alone does not decide")
    return _Query(key, "missing")


def _steps(
    facts: Facts, queries: Sequence[_Query | None], start: Expr, row: t.Var, reach: float
) -> list[Expr] | None:
    """What each run of probes adds to `start`, if that is the same for every row.

    The op adds in int64. A narrower sum agrees only if `start`, at most `reach`, is far from
    overflowing.
    """
    base = facts.trace(start)
    steps = [unwrap(query.key) - unwrap(base) if query else 0 for query in queries]
    if row in t.variables(*steps):
        return None
    for query, step in zip(queries, steps, strict=True):
        is_small = reach + max(map(abs, t.bounds(step))) < 2**31
        widths = (INT64, ir.DataType.INT32) if is_small else (INT64,)
        if query and not any(query.key == wrap(base + step, dtype) for dtype in widths):
            return None
    return steps


def key_arguments(glue: Glue, row: t.Var, runs: Sequence[Probes]) -> tuple[t.Table, dict[str, Any]]:
    """The table that the probes search, and the arguments of a keyed op that searches alike."""
    facts = glue.facts
    table, traced = trace_probes(facts, runs)
    if not _has_distinct_keys(facts, table):
        raise MatchFailureError("the graph lets rows share a key")
    # None is a probe of the row itself.
    queries = [None if probe == (1, row) else _query(table, *probe) for probe in traced]
    outsides = {query.outside for query in queries if query}
    if len(outsides) > 1:
        raise MatchFailureError("the taps differ in what they do outside the grid")

    grid = tuple(map(facts.sizes.resolve, table.grid or (-1,)))
    digits = zip(map(facts.sizes.resolve, table.keys), grid, strict=True)
    keys = [sliced_from(facts, as_given(key, size)) for key, size in digits]
    # Most probes start from the row's own key, which the graph already has and the grid bounds.
    start, steps = substitute(flatten(keys, grid), {table.row: row}), None
    if row.extent == facts.sizes.resolve(table.row.extent):
        reach = t.bounds(t.product(grid))[1] if table.grid and len(grid) == 1 else math.inf
        steps = _steps(facts, queries, start, row, reach)
    if steps is None and queries[0] and all(queries):
        start = substitute(queries[0].key, {runs[0].tap: 0})
        steps = _steps(facts, queries, start, row, math.inf)
    if steps is None:
        raise MatchFailureError("the key that a tap looks for is not the row's key plus a step")
    if not all(queries) and table.grid and (outsides != {"wrap"} or len(grid) > 1):
        raise MatchFailureError("a row's own key may not find that row")

    by_run = [glue.tensor(step, (run.tap,), INT64) for step, run in zip(steps, runs, strict=True)]
    arguments: dict[str, Any] = {
        "keys": glue.stack(keys, (table.row,), INT64),
        "queries": glue.tensor(start, (row,), INT64),
        "steps": glue.concat(by_run, 0),
        "grid": glue.vector(grid),
    }
    check_shape({}, arguments["keys"], ["rows", len(grid)])
    check_shape({}, arguments["steps"], [sum(run.count for run in runs)])
    by_tap = [query for query, run in zip(queries, runs, strict=True) for _ in range(run.count)]
    arguments["own_taps"] = [tap for tap, query in enumerate(by_tap) if not query] or None
    arguments["repeats"] = repeats_in(facts, table, runs)
    return table, arguments | {"outside": outsides.pop(), "max_rows": table.reach}
