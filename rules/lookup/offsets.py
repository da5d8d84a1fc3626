"""Proving that probes read the voxels at fixed offsets from their own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError
from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.outlines import outline
from companionforge_rewrite.analysis.terms import Index

from .cells import spatial
from .grid import Box, Grid
from .probes import Probes, trace_probes
from .strays import stray_attributes

Offset = tuple[int, ...]


@dataclass(frozen=True)
class Neighbourhood:
    coords: ir.Value
    table: t.Table
    box: Box
    offsets: list[Offset]
    own_taps: list[int]  # those that read the row itself, with no lookup
    strays: dict[str, Any]  # the attributes for voxels below the box


def grid_and_probes(
    facts: Facts, row: t.Var, runs: Sequence[Probes], coords: ir.Value
) -> tuple[Grid, list[Index]]:
    """The grid that is searched, and each run's condition and row in terms of `coords`."""
    table, traced = trace_probes(facts, runs, coords)
    if table.reach is not None:
        raise MatchFailureError("the search covers only so many rows, which the keyed form records")
    return Grid(facts, table, coords, row), traced


def taps_of(runs: Sequence[Probes], traced: list[Index]) -> list[Index]:
    return [tap for run, probe in zip(runs, traced, strict=True) for tap in run.each(*probe)]


def prove_offsets(
    facts: Facts, row: t.Var, runs: Sequence[Probes], coords: ir.Value, *, always_run: bool
) -> Neighbourhood:
    """`always_run` says that the original makes every probe for every row."""
    if (facts.shape(coords) or ())[0] != row.extent:
        raise MatchFailureError("the output rows are not the voxels that are searched", coords)
    grid, traced = grid_and_probes(facts, row, runs, coords)

    def prove() -> tuple[Box, list[Offset], list[int], dict[str, Any]]:
        taps = taps_of(runs, traced)
        for present, _ in taps if always_run else ():
            grid.exclude_failures(present)
        own_taps = [number for number, tap in enumerate(taps) if tap == (1, row)]
        offsets = [grid.offset(grid.voxels, *tap) for tap in taps]
        looked_up = [pair for pair in zip(taps, offsets, strict=True) if pair[0] != (1, row)]
        strays = stray_attributes(grid, looked_up)
        return grid.box, offsets, own_taps, strays

    claim = outline(grid.premises, [run.tap for run in runs], traced, always_run)
    return Neighbourhood(coords, grid.table, *facts.remember_outcome(claim, prove))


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
