"""Fusing a TapSum whose lookup is understood, so that the lookup goes too."""

from __future__ import annotations

import functools
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError, Stage, check_shape, ops, rule
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.operators.sorts import KEYS, unique_behind

from ..lookup.coords import on_some_coords
from ..lookup.grid import limits
from ..lookup.keys import key_arguments, searches_of
from ..lookup.offsets import grid_and_probes, prove_offsets, taps_of
from ..lookup.probes import repeats_in
from ..lookup.strays import strays_of_taps
from ..lookup.strides import striding_of
from .fusing import by_tap, checked_neighbours, rows_with_keys, tap_sum_pattern
from .kernel import Kernel, kernel_weight
from .strided import fuse_strided


@rule("conv.coordinate", Stage.FUSE, tap_sum_pattern)
def coordinate(
    op: Any, out: ir.Value, features: ir.Value, weight: ir.Value, bias: ir.Value
) -> ir.Value:
    """A TapSum whose taps provably read the voxels at fixed offsets takes the coords alone."""
    neighbours, facts = checked_neighbours(out, features, weight, bias), Facts.of(out)
    row, runs = neighbours.out_row, neighbours.runs
    # Layers that share a table share the proof, or the reason that there is none.
    proof = facts.remember_outcome(
        (row, *((run.present, run.row, run.rows) for run in runs)),
        lambda: on_some_coords(
            facts,
            [part for run in runs for part in (run.present, run.row)],
            lambda coords: prove_offsets(facts, row, runs, coords, always_run=True),
        ),
    )
    glue, kernel, coords = (
        Glue(facts, features),
        Kernel.of(proof.offsets),
        facts.current(proof.coords),
    )
    check_shape({}, coords, ["rows", len(proof.box)])
    return ops.sparse_conv3d(
        rows_with_keys(glue, features, proof.table),
        kernel_weight(glue, weight, kernel),
        bias,
        coords=coords,
        **kernel.attributes,
        **limits(proof.box),
        **proof.strays,
        repeats=repeats_in(facts, proof.table, runs),
        own_taps=[kernel.order.index(tap) for tap in proof.own_taps] or None,
    )


@rule("conv.strided", Stage.FUSE, tap_sum_pattern)
def strided(
    op: Any, out: ir.Value, features: ir.Value, weight: ir.Value, bias: ir.Value
) -> ir.Value | None:
    """A TapSum at just the sites that its taps reach from some voxel makes those sites itself."""
    neighbours, facts = checked_neighbours(out, features, weight, bias), Facts.of(out)
    row, runs = neighbours.out_row, neighbours.runs
    keys = [e for e in t.find(t.Load, facts.trace(runs[0].present)) if e.index == (row,)]
    unique = unique_behind(keys[0], KEYS) if len(keys) == 1 else None
    if unique is None or facts.shape(keys[0].value) != (row.extent,):
        return None
    striding = striding_of(facts, unique)
    grid, traced = grid_and_probes(facts, row, runs, striding.coords)
    sites = striding.sites(grid.box, row)
    taps = taps_of(runs, traced)
    offsets = [grid.offset(sites, *tap) for tap in taps]
    if set(offsets) != set(striding.offsets):
        raise MatchFailureError("the sites are made by other taps than those that are summed")
    lookup = limits(grid.box) | {"repeats": repeats_in(facts, grid.table, runs)}
    sites_of = functools.partial(striding.sites, row=row)
    if strays := strays_of_taps(grid, sites_of, [*zip(taps, offsets, strict=True)]):
        sites, lookup = sites_of(strays.box), lookup | strays.attributes
    glue = Glue(facts, features)
    layer = rows_with_keys(glue, features, grid.table), weight, bias
    return fuse_strided(glue, layer, striding, offsets, sites, row, **lookup)


@rule("conv.keyed", Stage.FUSE, tap_sum_pattern)
def keyed(op: Any, out: ir.Value, features: ir.Value, weight: ir.Value, bias: ir.Value) -> ir.Value:
    """A TapSum whose taps look up a key plus a step takes the graph's keys, collisions and all."""
    neighbours = checked_neighbours(out, features, weight, bias)
    glue = Glue(Facts.of(out), features)
    table, arguments = key_arguments(glue, neighbours.out_row, neighbours.runs)
    features = rows_with_keys(glue, features, table)
    return ops.sparse_conv3d(features, kernel_weight(glue, weight), bias, **arguments)


@rule("conv.searched", Stage.FUSE, tap_sum_pattern)
def searched(
    op: Any, out: ir.Value, features: ir.Value, weight: ir.Value, bias: ir.Value
) -> ir.Value | None:
    """A TapSum whose taps search for any other keys takes each tap's key, and whether it counts."""
    neighbours, facts = checked_neighbours(out, features, weight, bias), Facts.of(out)
    if (found := searches_of(facts, neighbours.runs)) is None:
        return None
    (table, queries, checks), glue = found, Glue(facts, features)
    return ops.sparse_conv3d(
        rows_with_keys(glue, features, table),
        kernel_weight(glue, weight),
        bias,
        keys=glue.tensor(facts.sizes.resolve(table.keys[0]), (table.row,), ir.DataType.INT64),
        queries=by_tap(glue, neighbours, queries, ir.DataType.INT64),
        wanted=by_tap(glue, neighbours, checks, ir.DataType.INT32),
        max_rows=table.reach,
        repeats=repeats_in(facts, table, neighbours.runs),
    )
