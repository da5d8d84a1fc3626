"""Probes: which row each output row reads, if any."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError
from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.terms import Expr, Index
from companionforge_rewrite.analysis.transform import substitution
from companionforge_rewrite.ops import Repeats

from .tracing import repeats_of, trace_lookups


@dataclass(frozen=True)
class Probes:
    """A run of probes, numbered by `tap`. Each reads `row` if `present` holds."""

    tap: Expr
    present: Expr
    row: Expr
    rows: Expr | None  # of the tensor that is read, if any

    @property
    def count(self) -> int:
        return int(t.bounds(self.tap)[1]) + 1

    def each(self, *exprs: Expr) -> list[tuple[Expr, ...]]:
        """`exprs` for one tap after another."""
        return [tuple(map(substitution({self.tap: n}), exprs)) for n in range(self.count)]


def only_table(conditions: Sequence[Expr]) -> t.Table:
    """The one table in which all probes look for their rows."""
    tables = {found.table for found in t.find(t.Found, *conditions)}
    if len(tables) != 1:
        raise MatchFailureError(
            "the taps search several tables" if tables else "the rows come from no known lookup"
        )
    return tables.pop()


def trace_probes(
    facts: Facts, runs: Sequence[Probes], stop: ir.Value | None = None
) -> tuple[t.Table, list[Index]]:
    """The table that is searched, and each run's condition and row in terms of that search.

    The tensor that is read is taken to have a row for each key, which fused ops check.
    """
    traced = [trace_lookups(facts, (run.present, run.row), stop) for run in runs]
    table = only_table([present for present, _ in traced])
    keys = facts.sizes.resolve(table.row.extent)
    enough = {run.rows: keys + t.Size("spare") for run in runs if run.rows not in (None, keys)}
    if enough and all(isinstance(rows, t.Size | t.Broadcast) for rows in enough):
        traced = [tuple(map(substitution(enough), probe)) for probe in traced]
    return table, traced


def repeats_in(facts: Facts, table: t.Table, runs: Sequence[Probes]) -> Repeats:
    """What these probes read where rows share a key."""
    return repeats_of(facts, *((table, run.row) for run in runs))
