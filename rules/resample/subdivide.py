"""Rows that are repeated, beside coords that are scaled and offset in step, are a subdivision."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import (
    Stage,
    check_shape,
    near_miss,
    ops,
    rule,
    rule_per_op,
)
from companionforge_rewrite.analysis import INTERNAL_DOMAIN, Facts, Glue, Source
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import quotient, remainder, unwrap, variable, wrap
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.analysis.transform import substitute
from companionforge_rewrite.analysis.views import sliced_from
from companionforge_rewrite.registry import INT32_RANGE, INTEGERS

from ..lookup.cells import batch_column_of, spatial
from ..lookup.coords import columns_of, is_coords, is_copy
from .copies import Copy, copies_behind

MAX_CHILDREN = 512
MAX_CANDIDATES = 16


@dataclass(frozen=True)
class _Repeat:
    """Output row `row` is child `place % count` of parent `place // count`."""

    row: t.Var
    place: Expr
    parents: Expr
    count: int

    @classmethod
    def of(cls, facts: Facts, copy: Copy) -> _Repeat | None:
        parent, rows = facts.trace(copy.parent), copy.row.extent
        place, places = copy.row, rows
        if len(kept := t.find(t.Kept, parent)) == 1:
            place, places = kept[0], facts.sizes.resolve(kept[0].selection.place.extent)  # type: ignore[assignment]
            if (kept[0].rank, facts.sizes.resolve(kept[0].selection.count)) != (copy.row, rows):
                return None
        count = quotient(places, copy.parents) if copy.parents != 0 else 0
        if not isinstance(count, int) or not 1 < count <= MAX_CHILDREN or copy.present != 1:
            return None
        is_repeat = count * copy.parents == places and parent == quotient(place, count)
        return cls(copy.row, place, copy.parents, count) if is_repeat else None


@dataclass(frozen=True)
class _Children:
    """`value` holds `coords * factor + offset` for each child, as `dtype` holds that."""

    value: ir.Value
    coords: ir.Value
    factor: tuple[int, ...]
    offsets: tuple[tuple[int, ...], ...]
    dtype: ir.DataType

    @property
    def are_inside(self) -> bool:
        return all(
            0 <= n < size
            for step in self.offsets
            for n, size in zip(step, self.factor, strict=True)
        )


def _parents_coords(facts: Facts, repeat: _Repeat, value: ir.Value) -> list[ir.Value]:
    """The coords of the parents' rows behind `value`, latest first."""
    found: dict[ir.Value, None] = {}

    def through(element: t.Load) -> bool:
        if (
            is_coords(facts, element.value)
            and (facts.shape(element.value) or ())[0] == repeat.parents
        ):
            found.setdefault(element.value)
        return len(found) < MAX_CANDIDATES and facts.source(element.value) <= Source.INDICES

    facts.expand(columns_of(facts, value, repeat.row)[2], through)
    return [coords for coords in found if not is_copy(facts, coords)]


def _children(facts: Facts, repeat: _Repeat, value: ir.Value, coords: ir.Value) -> _Children | None:
    if (facts.shape(value) or ())[1] != (facts.shape(coords) or ())[1]:
        return None
    parent, dtypes, factor, offsets = variable("parent", repeat.parents), set(INTEGERS), [], []
    for own, column in zip(
        columns_of(facts, value, repeat.row), columns_of(facts, coords, parent), strict=True
    ):
        formula = facts.trace(own, coords)
        children = [
            substitute(formula, {repeat.place: parent * repeat.count + k})
            for k in range(repeat.count)
        ]
        factor.append(dict(t.monomials(unwrap(children[0]))).get((column,), 0))
        steps = [unwrap(child) - column * factor[-1] for child in children]
        if (
            not all(isinstance(n, int) and n in INT32_RANGE for n in (factor[-1], *steps))
            or factor[-1] < 1
        ):
            return None
        dtypes = {d for d in dtypes if all(wrap(unwrap(child), d) == child for child in children)}
        offsets.append(steps)
    if not dtypes or len(set(zip(*offsets, strict=True))) < repeat.count:
        return None
    return _Children(value, coords, tuple(factor), tuple(zip(*offsets, strict=True)), max(dtypes))


def _all_children(facts: Facts, repeat: _Repeat) -> list[_Children]:
    found = []
    for value in facts.with_rows(repeat.row.extent):
        if is_coords(facts, value) and not is_copy(facts, value):
            proofs = (
                _children(facts, repeat, value, c) for c in _parents_coords(facts, repeat, value)
            )
            # Coords from before they were scaled have their children inside them, and save more.
            found += sorted(filter(None, proofs), key=lambda children: not children.are_inside)[:1]
    return found


def _explain_tiling(facts: Facts, copy: Copy) -> None:
    count = quotient(copy.row.extent, copy.parents) if copy.parents != 0 else 0
    if (
        not isinstance(count, int)
        or not 1 < count <= MAX_CHILDREN
        or copy.parent != remainder(copy.row, copy.parents)
    ):
        return
    interleaved = _Repeat(copy.row, copy.row, copy.parents, count)
    if _all_children(facts, interleaved):
        reason = "the rows alone are tiled, so children get the wrong parent's features"
    elif any(is_coords(facts, value) for value in facts.with_rows(copy.row.extent)):
        reason = "the rows are tiled, so a voxel's children, if these are such, are not adjacent"
    else:
        return
    raise near_miss(
        reason, "Use repeat_interleave on both the features and the coords.", copy.source.value
    )


def row_repeat(op: Any, out: ir.Value) -> ir.Value | None:
    """Rows that are repeated for the children of their voxels become RowRepeat."""
    facts = Facts.of(out)
    for copy in copies_behind(facts, out):
        _explain_tiling(facts, copy)
        repeat = _Repeat.of(facts, copy)
        if repeat is None:
            continue
        proven = facts.remember(repeat, functools.partial(_all_children, facts, repeat))
        if children := [c for c in proven if facts.can_feed(facts.current(c.coords), out)]:
            glue = Glue(facts)
            mask = repeat.place.selection.mask if isinstance(repeat.place, t.Kept) else 0
            reads = (t.Load(children[0].coords, (0, 0)), mask)
            return glue.idiom(
                "RowRepeat", [copy.features(glue, out)], glue.shape(out), (repeat, children), reads
            )
    return None


def _row_repeat(op: Any, features: Any) -> Any:
    return op.RowRepeat(
        features, _domain=INTERNAL_DOMAIN, _allow_other_inputs=True, _outputs=["out"]
    )


@rule("subdivide.coordinate", Stage.FUSE, _row_repeat)
def coordinate(op: Any, out: ir.Value, features: ir.Value) -> ir.Value:
    """A RowRepeat becomes a SparseSubdivide, with any mask, and gives the children's coords too."""
    (repeat, (first, *others)), facts = out.meta["meaning"], Facts.of(out)
    glue, coords, keep = Glue(facts, features), facts.current(first.coords), None
    dims: dict[str, Any] = {}
    check_shape(dims, features, ["rows", "channels"])
    check_shape(dims, coords, ["rows", len(first.factor)])
    if isinstance(repeat.place, t.Kept):
        parent, child = variable("parent", repeat.parents), variable("child", repeat.count)
        selection = repeat.place.selection
        mask = substitute(selection.mask, {selection.place: parent * repeat.count + child})
        keep = glue.tensor(sliced_from(facts, mask), (parent, child), ir.DataType.INT32)
    moves = [
        size if not any(step) else 0
        for size, *step in zip(first.factor, *first.offsets, strict=True)
    ]
    batch_column = batch_column_of(moves)
    result = ops.sparse_subdivide(
        features,
        coords,
        keep,
        batch_column=batch_column,
        factor=spatial(first.factor, batch_column),
        children=[step for offset in first.offsets for step in spatial(offset, batch_column)],
    )
    fine = glue.adopt(result.coords, (repeat.row.extent, len(first.factor)))
    for children in (first, *others):
        if (children.coords, children.factor, children.offsets) == (
            first.coords,
            first.factor,
            first.offsets,
        ):
            facts.offer(
                children.value, glue.cast(glue.cast(fine, children.dtype), children.value.dtype)
            )
    return glue.adopt(result.features, glue.shape(out))


_LAST_OPS = ("Flatten", "Gather", "GatherElements", "GatherND", "Reshape", "Tile")

RULES = [
    *rule_per_op("subdivide.repeat", Stage.LIFT, _LAST_OPS, row_repeat),
    coordinate,
]
