"""Fusing a SegmentReduce, with the Unique that makes its groups where there is one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError, Stage, check_shape, ops, rule
from companionforge_rewrite.analysis import INTERNAL_DOMAIN, Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import as_given
from companionforge_rewrite.analysis.glue import index_dtype
from companionforge_rewrite.analysis.operators.sorts import (
    COUNTS,
    INVERSE,
    KEYS,
    is_sorted,
    ranked_by,
    unique_behind,
)
from companionforge_rewrite.analysis.terms import Index
from companionforge_rewrite.analysis.views import sliced_from

from ..conv.kernel import Kernel
from ..conv.strided import fuse_at_sites
from ..lookup.cells import as_divided, batch_column_of, cells_of, spatial
from ..lookup.coords import columns_of, on_some_coords
from ..lookup.strides import striding_of_pairs
from .copies import copies_behind
from .segments import Segments


def _segment_reduce(op: Any, features: Any) -> Any:
    return op.SegmentReduce(
        features, _domain=INTERNAL_DOMAIN, _allow_other_inputs=True, _outputs=["out"]
    )


@dataclass(frozen=True)
class _Grouping:
    unique: ir.Node
    keys: Index

    @classmethod
    def of(cls, out: ir.Value) -> _Grouping:
        segments, facts = out.meta["meaning"], Facts.of(out)
        rank = facts.trace(segments.parent)
        unique, keys = unique_behind(rank, INVERSE), ranked_by(facts, rank)
        if unique is None or keys is None or not is_sorted(unique):
            raise MatchFailureError("the groups do not come from a sorted Unique of integers")
        inverse, groups = unique.outputs[INVERSE], (facts.shape(out) or ())[0]
        is_whole = (
            facts.shape(inverse) == (segments.row.extent,) and groups == inverse.meta["limit"]
        )
        if not is_whole or rank != t.Load(inverse, (segments.row,)):
            raise MatchFailureError("the rows and groups are not just those of the Unique")
        if inverse in facts.offers:
            raise MatchFailureError("an earlier layer already gives these groups")
        return cls(unique, tuple(sliced_from(facts, key) for key in keys))

    def fuse(self, out: ir.Value, features: ir.Value, **grouping: Any) -> ir.Value:
        """Make the node, and hand its results to the other users of the Unique."""
        dims: dict[str, Any] = {}
        check_shape(dims, features, ["rows", "channels"])
        check_shape(dims, grouping.get("keys") or grouping["coords"], ["rows", len(self.keys)])
        glue = Glue(Facts.of(out))
        result = ops.sparse_downsample(
            features, reduction=out.meta["meaning"].reduction, **grouping
        )
        (groups, _), (rows, _) = glue.shape(out), glue.shape(features)
        given = {
            KEYS: glue.adopt(result.keys, (groups, len(self.keys))),
            INVERSE: glue.adopt(result.parents, (rows,)),
            COUNTS: glue.adopt(result.counts, (groups,)),
        }
        for slot, old in enumerate(self.unique.outputs):
            if slot in given and old.dtype is not None:
                glue.facts.offer(
                    old, glue.cast(glue.reshape(given[slot], glue.shape(old)), old.dtype)
                )
        return glue.adopt(result.features, glue.shape(out))


@rule("downsample.strided", Stage.FUSE, _segment_reduce)
def strided(op: Any, out: ir.Value, features: ir.Value) -> ir.Value | None:
    """Groups that are the voxels under a kernel at each site are found from the coords alone."""
    segments, facts = out.meta["meaning"], Facts.of(out)
    copies = (c for c in copies_behind(facts, features) if t.find(t.Kept, facts.trace(c.parent)))
    copy = next(copies, None)
    if copy is None or (copy.row, copy.present) != (segments.row, 1):
        return None
    striding = striding_of_pairs(facts, segments.row, segments.parent, copy.parent)
    if striding is None:
        return None
    glue = Glue(facts)
    if glue.shape(out)[0] != glue.shape(striding.unique.outputs[KEYS])[0]:
        raise MatchFailureError("the output has other rows than the pairs reach")
    source, row = copy.features(glue, out), t.Var("row", glue.shape(out)[0])
    if copy.parents != glue.shape(striding.coords)[0]:
        raise MatchFailureError("the rows that are pooled are not those of the coords")

    def make(kernel: Kernel, **arguments: Any) -> ops.Resampled:
        reduction = segments.reduction
        return ops.strided_pool(source, kernel=kernel.shape, reduction=reduction, **arguments)

    sites = striding.sites(None, row)
    pooled = fuse_at_sites(glue, source, striding, striding.offsets, sites, row, make)
    return glue.adopt(pooled, glue.shape(out))


@rule("downsample.coordinate", Stage.FUSE, _segment_reduce)
def coordinate(op: Any, out: ir.Value, features: ir.Value) -> ir.Value:
    """Groups that are the rows of `coords // factor` are found from the coords alone."""
    grouping, facts, row = _Grouping.of(out), Facts.of(out), out.meta["meaning"].row

    def coarse_voxels(coords: ir.Value) -> dict[str, Any]:
        cells = cells_of(facts, grouping.keys, coords, row)
        plain = [(column, 0, 0) for column in range(len(columns_of(facts, coords, row)))]
        if [(cell.column, cell.shift, cell.constant) for cell in cells] != plain:
            raise MatchFailureError("the keys shift, reorder or leave out columns of the coords")
        sizes = [cell.size for cell in cells]
        batch_column = batch_column_of(sizes)
        factor = spatial(sizes, batch_column)
        voxels = as_divided(facts, coords, cells)
        return {"coords": voxels, "batch_column": batch_column, "factor": factor}

    return grouping.fuse(out, features, **on_some_coords(facts, grouping.keys, coarse_voxels))


@rule("downsample.keyed", Stage.FUSE, _segment_reduce)
def keyed(op: Any, out: ir.Value, features: ir.Value) -> ir.Value:
    """Groups that a Unique makes of any other keys are made by the op, from the same keys."""
    grouping, row = _Grouping.of(out), out.meta["meaning"].row
    keys = Glue(Facts.of(out), features).stack(grouping.keys, (row,), index_dtype(*grouping.keys))
    return grouping.fuse(out, features, keys=keys)


@rule("downsample.indexed", Stage.FUSE, _segment_reduce)
def indexed(op: Any, out: ir.Value, features: ir.Value) -> ir.Value:
    """Any other SegmentReduce becomes a SparseDownsample that takes each row's group."""
    segments: Segments = out.meta["meaning"]
    glue = Glue(Facts.of(out), features)
    groups = glue.shape(out)[0]
    parent = sliced_from(glue.facts, as_given(segments.parent, groups))
    parents = glue.tensor(parent, (segments.row,), index_dtype(parent))
    dims: dict[str, Any] = {}
    check_shape(dims, features, ["rows", "channels"])
    check_shape(dims, parents, ["rows"])
    count = glue.tensor(groups, (), ir.DataType.INT64)
    fused = ops.segment_reduce(
        features, parents, count, reduction=segments.reduction, empty=segments.empty
    )
    return glue.adopt(fused, glue.shape(out))


RULES = [strided, coordinate, keyed, indexed]
