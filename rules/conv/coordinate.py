"""The coordinate form: where the lookup is proven to be the standard one, all index math goes."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError, Stage, check_shape, ops, rule
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis import terms as t

from ..coords import coords_behind
from .fusing import checked_neighbours, features_of, kernel_weight, only_table, tap_sum_pattern
from .grid import Box, Grid
from .taps import Neighbours

# Coords that were derived from other coords are tried before those, but not without end.
MAX_CANDIDATES = 3


@dataclass(frozen=True)
class _Kernel:
    """The geometry of some offsets, and the tap that holds each of its cells."""

    batch_column: int
    shape: list[int]
    dilation: list[int]
    padding: list[int]
    order: list[int]

    @classmethod
    def of(cls, offsets: list[tuple[int, ...]]) -> _Kernel:
        steps = [sorted(set(column)) for column in zip(*offsets, strict=True)]
        batch_column = steps.index([0]) if len(steps) == 4 and [0] in steps else -1
        axes = [steps for column, steps in enumerate(steps) if column != batch_column]
        if len(axes) != 3:
            raise MatchFailureError("the taps move along four columns")
        gaps = [{b - a for a, b in itertools.pairwise(axis)} or {1} for axis in axes]
        if sorted(offsets) != list(itertools.product(*steps)) or any(len(gap) > 1 for gap in gaps):
            raise MatchFailureError("the offsets do not fill an evenly spaced box, each once")
        return cls(
            batch_column,
            [len(axis) for axis in axes],
            [gap.pop() for gap in gaps],
            [-axis[0] for axis in axes],
            sorted(range(len(offsets)), key=offsets.__getitem__),
        )


@dataclass(frozen=True)
class _Proof:
    coords: ir.Value
    table: t.Table
    box: Box
    kernel: _Kernel


def _prove_on(facts: Facts, neighbours: Neighbours, coords: ir.Value) -> _Proof:
    taps = [
        tap
        for run in neighbours.runs
        for tap in run.each(facts.trace(run.present, coords), facts.trace(run.row, coords))
    ]
    table, rows = only_table([present for present, _ in taps]), (facts.shape(coords) or ())[0]
    if not rows == neighbours.out_row.extent == facts.sizes.resolve(table.row.extent):
        raise MatchFailureError("the output rows are not the voxels that are searched", coords)
    grid = Grid(facts, table, coords, neighbours.out_row)
    for present, _ in taps:
        grid.exclude_failures(present)
    return _Proof(coords, table, grid.box, _Kernel.of([grid.offset(*tap) for tap in taps]))


def _prove(facts: Facts, neighbours: Neighbours) -> _Proof | MatchFailureError:
    indices = [part for run in neighbours.runs for part in (run.present, run.row)]
    failure = MatchFailureError("the neighbours do not come from one tensor of coords")
    for coords in itertools.islice(coords_behind(facts, indices), MAX_CANDIDATES):
        try:
            return _prove_on(facts, neighbours, coords)
        except MatchFailureError as error:
            failure = error
    return failure


@rule("conv.coordinate", Stage.FUSE, tap_sum_pattern)
def coordinate(
    op: Any, out: ir.Value, features: ir.Value, weight: ir.Value, bias: ir.Value
) -> ir.Value:
    """A TapSum whose taps provably read the voxels at fixed offsets takes the coords alone."""
    neighbours, facts = checked_neighbours(out, features, weight, bias), Facts.of(out)
    lookups = (neighbours.out_row, *((run.present, run.row) for run in neighbours.runs))
    proof = facts.remember(lookups, lambda: _prove(facts, neighbours))
    if isinstance(proof, MatchFailureError):
        raise proof
    glue, kernel, coords = Glue(facts, features), proof.kernel, facts.current(proof.coords)
    check_shape({}, coords, ["rows", len(proof.box)])
    return ops.sparse_conv3d(
        features_of(glue, features, proof.table),
        kernel_weight(glue, weight, kernel.shape, kernel.order),
        bias,
        coords=coords,
        batch_column=kernel.batch_column,
        dilation=kernel.dilation,
        padding=kernel.padding,
        lower=[span.start for span in proof.box],
        upper=[span.stop for span in proof.box],
    )
