"""Proving that probes read the voxels at fixed offsets from their own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError
from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.terms import Index

from .cells import spatial
from .grid import Grid
from .probes import Probes, trace_probes

Offset = tuple[int, ...]


@dataclass(frozen=True)
class Neighbourhood:
    coords: ir.Value
    grid: Grid
    offsets: list[Offset]


def grid_and_taps(
    facts: Facts, row: t.Var, runs: Sequence[Probes], coords: ir.Value
) -> tuple[Grid, list[Index]]:
    """The grid that is searched, and each tap's condition and row in terms of `coords`."""
    table, traced = trace_probes(facts, runs, coords)
    if table.reach is not None:
        raise MatchFailureError("the search covers only so many rows, which the keyed form records")
    grid = Grid(facts, table, coords, row)
    return grid, [tap for run, probe in zip(runs, traced, strict=True) for tap in run.each(*probe)]


def prove_offsets(
    facts: Facts, row: t.Var, runs: Sequence[Probes], coords: ir.Value, *, always_run: bool
) -> Neighbourhood:
    """`always_run` says that the original makes every probe for every row."""
    if (facts.shape(coords) or ())[0] != row.extent:
        raise MatchFailureError("the output rows are not the voxels that are searched", coords)
    grid, taps = grid_and_taps(facts, row, runs, coords)
    for present, _ in taps if always_run else ():
        grid.exclude_failures(present)
    return Neighbourhood(coords, grid, [grid.offset(grid.voxels, *tap) for tap in taps])


def without_batch(
    offsets: Sequence[Offset], batch_column: int | None = None
) -> tuple[int, list[Offset]]:
    """The batch column, which is one that no offset moves, and the offsets along the others."""
    if len(offsets[0]) == 3:
        return -1, list(offsets)
    still = [column for column in range(4) if not any(offset[column] for offset in offsets)]
    if not still or batch_column not in (None, *still):
        raise MatchFailureError("the offsets move along four columns")
    column = still[0] if batch_column is None else batch_column
    return column, [tuple(spatial(offset, column)) for offset in offsets]
