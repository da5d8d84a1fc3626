"""Fusing DualQuads, in the most specific form that is proven."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError, Stage, check_shape, ops, rule
from companionforge_rewrite.analysis import INTERNAL_DOMAIN, Facts, Glue
from companionforge_rewrite.analysis.glue import index_dtype
from companionforge_rewrite.analysis.logic import at_least_zero

from ..lookup.grid import limits
from ..lookup.keys import key_arguments
from ..lookup.offsets import prove_offsets, without_batch
from ..lookup.probes import Probes, repeats_in
from .quads import RING, Quads


def _dual_quads(op: Any, flags: Any) -> Any:
    return op.DualQuads(flags, _domain=INTERNAL_DOMAIN, _allow_other_inputs=True, _outputs=["out"])


def _probes(quads: Quads) -> list[Probes]:
    return [Probes(0, at_least_zero(entry), entry, None) for entry in quads.rings]


def _fuse(glue: Glue, out: ir.Value, flags: ir.Value, **rings: Any) -> ir.Value:
    quads = out.meta["meaning"]
    check_shape({}, flags, ["rows", len(quads.rings) // RING])
    splits = [place for split in quads.splits for place in split]
    mesh = ops.dual_grid_mesh(
        flags, splits=splits, split_count=len(quads.splits), order=quads.order, **rings
    )
    return glue.adopt(mesh.faces, glue.shape(out))


@rule("mesh.dual.coordinate", Stage.FUSE, _dual_quads)
def coordinate(op: Any, out: ir.Value, flags: ir.Value) -> ir.Value:
    """Rings that provably are the voxels at fixed offsets are found from the coords alone."""
    quads, facts = out.meta["meaning"], Facts.of(out)
    if quads.coords is None:
        raise MatchFailureError("the rings do not come from one tensor of coords")
    proof = prove_offsets(facts, quads.row, _probes(quads), quads.coords, always_run=False)
    batch_column, offsets = without_batch(proof.offsets)
    rings = [step for offset in offsets for step in offset]
    voxels = {"coords": facts.current(quads.coords), "batch_column": batch_column}
    repeats = {
        "repeats": repeats_in(facts, proof.table, _probes(quads)),
        "own_taps": proof.own_taps or None,
    }
    return _fuse(
        Glue(facts),
        out,
        flags,
        rings=rings,
        **voxels,
        **limits(proof.box),
        **proof.strays,
        **repeats,
    )


@rule("mesh.dual.keyed", Stage.FUSE, _dual_quads)
def keyed(op: Any, out: ir.Value, flags: ir.Value) -> ir.Value:
    """Rings that are a voxel's key plus steps take the graph's keys, collisions and all."""
    quads, glue = out.meta["meaning"], Glue(Facts.of(out), flags)
    table, arguments = key_arguments(glue, quads.row, _probes(quads))
    if glue.facts.sizes.resolve(table.row.extent) != quads.row.extent:
        raise MatchFailureError("the voxels that are searched are not those that have the flags")
    return _fuse(glue, out, flags, **arguments)


@rule("mesh.dual.indexed", Stage.FUSE, _dual_quads)
def indexed(op: Any, out: ir.Value, flags: ir.Value) -> ir.Value:
    """Rings that the graph has as a tensor are taken as they are."""
    quads, glue = out.meta["meaning"], Glue(Facts.of(out), flags)
    table = glue.stack(quads.guarded_rings(), (quads.row,), index_dtype(*quads.rings))
    return _fuse(glue, out, flags, neighbours=table)


RULES = [coordinate, keyed, indexed]
