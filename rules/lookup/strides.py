"""The output sites of a strided convolution: Unique over the keys that each voxel's taps reach.

Each test and each part of the key depends on one column alone. So working them out for every value
near the grid is a proof, and it gives the stride, the offset and the grid's size too. Further out,
it must be shown that a voxel reaches no site.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from companionforge_rewrite import MatchFailureError
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import (
    constant_part,
    minimum,
    quotient,
    summands,
    unflatten,
    variable,
)
from companionforge_rewrite.analysis.evaluate import can_evaluate, evaluate
from companionforge_rewrite.analysis.logic import all_, conjuncts
from companionforge_rewrite.analysis.operators.sorts import INVERSE, is_sorted, unique_behind
from companionforge_rewrite.analysis.terms import Expr
from companionforge_rewrite.analysis.transform import assume, substitute, substitution

from .coords import columns_of, is_coords, on_some_coords
from .far import fails_beyond
from .grid import Box, Sites, any_voxel, overlap
from .offsets import Offset

SPAN = range(-(2**12), 2**16)  # every value of this is tried
MAX_TAPS = 512


@dataclass(frozen=True)
class _Axis:
    """Along one column, a tap feeds `site` from `stride * site + offset`."""

    stride: int
    offset: int
    sites: range
    key_stride: int
    key_start: int
    size: Expr  # how many of the sites there are at run time


@dataclass(frozen=True)
class Striding:
    """`selection` has a place for each tap of each row, with the taps slowest or fastest."""

    unique: ir.Node
    selection: t.Selection
    is_tap_major: bool
    coords: ir.Value
    offsets: list[Offset]
    stride: list[int]
    box: Box  # of the sites
    out_shape: list[Expr]
    key_strides: list[int]
    key_start: int
    items: range  # the batch items for which the keys do not overflow

    def row_and_tap(self, place: Expr) -> tuple[Expr, ...]:
        taps = len(self.offsets)
        rows = quotient(self.selection.place.extent, taps)
        return (
            unflatten(place, (taps, rows))[::-1]
            if self.is_tap_major
            else unflatten(place, (rows, taps))
        )

    def key(self, site: Sequence[Expr]) -> Expr:
        return t.total(s * n for s, n in zip(site, self.key_strides, strict=True)) + self.key_start

    def sites(self, voxels: Box | None, row: t.Var) -> Sites:
        """The sites that any voxels reach, or those in a box. All must have keys of their own."""
        spans = zip(self.box, voxels or [self.items] * len(self.box), strict=True)
        box = tuple(overlap(self.items, b) if a == SPAN else a for a, b in spans)
        order = self.sort_order()
        for slower, faster in itertools.pairwise(order):
            if self.key_strides[slower] < self.key_strides[faster] * len(box[faster]):
                raise MatchFailureError("different output sites may have the same key")
        if min(self.key_strides[column] for column, span in enumerate(box) if len(span) > 1) < 1:
            raise MatchFailureError("the key of an output site leaves out a column")
        element = t.Load(self.unique.outputs[0], (row,))
        return Sites(box, lambda site: {element: self.key(site)}, self.stride)

    def sort_order(self) -> list[int]:
        """The columns, the slowest first. One with a single value may stand anywhere."""
        moving = [column for column, span in enumerate(self.box) if len(span) > 1]
        still = [column for column in range(len(self.box)) if column not in moving]
        return sorted(moving, key=lambda column: -self.key_strides[column]) + still

    def offer(self, glue: Glue, sites: Sites, row: t.Var, out_coords: ir.Value) -> None:
        """Hand the fused node's sites to whatever decodes them from the keys, or uses the keys."""
        facts, keys, site = glue.facts, self.unique.outputs[0], any_voxel(sites.box)
        columns = columns_of(facts, glue.adopt(out_coords, (row.extent, len(site))), row)
        for value in filter(functools.partial(is_coords, facts), facts.with_rows(row.extent)[::-1]):
            decoded = (facts.trace(e, keys) for e in columns_of(facts, value, row))
            if tuple(sites.at(column, site) for column in decoded) == site and value.dtype:
                facts.offer(value, glue.cast(out_coords, value.dtype))
        facts.offer(keys, glue.like(keys, self.key(columns), (row,)))
        self.unique.meta.setdefault("sites", out_coords)


def striding_of(facts: Facts, unique: ir.Node) -> Striding:
    keys = unique.inputs[0]
    assert keys is not None
    shape = facts.shape(keys) or ()
    if len(shape) != 1 or not is_sorted(unique):
        raise MatchFailureError("the output sites are not a sorted list of keys")
    key = t.Load(keys, (t.Var("pair", shape[0]),))
    return facts.remember(
        ("striding", unique),
        lambda: on_some_coords(facts, [key], lambda coords: _read(facts, unique, key, coords)),
    )


def striding_of_pairs(facts: Facts, pair: t.Var, coarse: Expr, fine: Expr) -> Striding | None:
    """The striding whose kept taps these pairs are, each from a `fine` voxel to a `coarse` site."""
    rank = facts.trace(coarse)
    unique = unique_behind(rank, INVERSE)
    if unique is None or not isinstance(rank, t.Load) or rank.index != (pair,):
        return None
    striding = striding_of(facts, unique)
    row, _ = striding.row_and_tap(t.Kept(striding.selection, pair))
    if pair.extent != striding.selection.count or assume([], facts.trace(fine)) != row:
        raise MatchFailureError("the pairs are not the taps that made the output sites")
    return striding


def _read(facts: Facts, unique: ir.Node, element: t.Load, coords: ir.Value) -> Striding:
    key, rows = facts.trace(element, coords), (facts.shape(coords) or ())[0]
    match t.find(t.Kept, key):
        case [t.Kept(selection, pair) as entry] if (pair,) == element.index and facts.shape(
            element.value
        ) == (selection.count,):
            taps = quotient(facts.sizes.resolve(selection.place.extent), rows)
        case _:
            raise MatchFailureError("the output sites are not those that a mask keeps")
    if not isinstance(taps, int) or taps > MAX_TAPS or taps * rows != selection.place.extent:
        raise MatchFailureError("the candidate sites are not the same number for each voxel")
    row, tap = variable("voxel", rows), variable("tap", taps)
    columns = columns_of(facts, coords, row)
    values = [t.Var(f"value{column}", len(SPAN)) for column in range(len(columns))]
    placed = substitution({e: v + SPAN.start for e, v in zip(columns, values, strict=True)})
    is_tap_major = row in t.variables(placed(substitute(key, {entry: row * taps + tap})))
    place = tap * rows + row if is_tap_major else row * taps + tap
    keep = facts.trace(substitute(selection.mask, {selection.place: place}), coords)
    key = substitute(key, {entry: place})
    near_keep, near_key = placed(keep), placed(key)
    at_taps = [substitution({tap: k}) for k in range(taps)]
    by_tap = [_axes(at(near_keep), at(near_key), values) for at in at_taps]
    first, start = by_tap[0]
    shared = {
        (*((a.stride, a.sites, a.size, a.key_stride) for a in axes), start)
        for axes, start in by_tap
    }
    if len(shared) > 1:
        raise MatchFailureError("the taps differ in their stride, their grid or their keys")
    assert coords.dtype is not None
    whole = range(int(coords.dtype.min), int(coords.dtype.max) + 1)
    items = whole  # with no batch column, there is nothing to limit
    for element, axis in zip(columns, first, strict=True):
        if axis.sites == SPAN:
            others = {e: placed(e) for e in columns if e != element}
            items = _items(substitute(keep, others), substitute(key, others), element, axis, whole)
            continue
        tests = all_(test for test in conjuncts(keep) if element in t.find(t.Load, test))
        if not all(
            fails_beyond(test, element, SPAN, whole) for test in {at(tests) for at in at_taps}
        ):
            raise MatchFailureError("a voxel far outside the grid may reach a site")
    return Striding(
        unique,
        selection,
        is_tap_major,
        coords,
        [tuple(axis.offset for axis in axes) for axes, _ in by_tap],
        [axis.stride for axis in first],
        tuple(axis.sites for axis in first),
        [axis.size for axis in first],
        [axis.key_stride for axis in first],
        start,
        items,
    )


def _items(keep: Expr, key: Expr, element: t.Load, axis: _Axis, whole: range) -> range:
    """A wide range of an unchecked column, on which it only adds its stride to the key."""
    for bits in range(32, 16, -1):
        span = overlap(whole, range(-(2**bits), 2**bits))
        item = t.Var("item", len(span))
        at = substitution({element: item + span.start})
        if item not in t.variables(at(keep), at(key) - item * axis.key_stride):
            return span
    return SPAN


def _axes(keep: Expr, key: Expr, values: list[t.Var]) -> tuple[list[_Axis], int]:
    """One tap's axes, and the key of site zero."""
    parts, limits = summands(key), [test for test in conjuncts(keep) if not can_evaluate(test)]
    keep = all_(test for test in conjuncts(keep) if test not in limits)
    for part in (*conjuncts(keep), *parts, *limits):
        is_known = len(t.variables(part)) == 1 if part in limits else can_evaluate(part)
        if len(t.variables(part)) > 1 or not t.variables(part) <= set(values) or not is_known:
            raise MatchFailureError("a site's bounds or key do not go column by column")
    axes = [
        _axis(
            all_(test for test in conjuncts(keep) if value in t.variables(test) or test == 0),
            t.total(part for part in parts if value in t.variables(part)),
            value,
        )
        for value in values
    ]
    for test in limits:
        column = values.index(*t.variables(test))  # type: ignore[arg-type]
        axes[column] = _limited(axes[column], test, values[column])
    return axes, sum(axis.key_start for axis in axes) + constant_part(key)


def _limited(axis: _Axis, test: Expr, value: t.Var) -> _Axis:
    """An axis whose sites end at a size that the graph works out, as from the coords' maximum."""
    room = test.operand + value if isinstance(test, t.AtLeastZero) else value
    if t.variables(room) or axis.sites == SPAN:
        raise MatchFailureError("a site depends on more than the grid's size")
    last = quotient(room + SPAN.start - axis.offset, axis.stride)
    return replace(axis, size=minimum(axis.size, last + 1))


def _axis(keep: Expr, key: Expr, value: t.Var) -> _Axis:
    hits = np.flatnonzero(evaluate(keep, (value,)))
    keys = evaluate(key, (value,))[hits]
    gaps, rises = set(np.diff(hits).tolist()) or {1}, set(np.diff(keys).tolist()) or {0}
    if not len(hits) or len(gaps) > 1 or len(rises) > 1:
        raise MatchFailureError("a tap does not feed evenly spaced sites")
    stride, rise = gaps.pop(), rises.pop()
    if len(hits) == len(SPAN):  # a column that nothing checks, such as the batch
        return _Axis(1, 0, SPAN, rise, int(keys[-SPAN.start]), len(SPAN))
    if hits[0] < stride or hits[-1] + stride >= len(SPAN):
        raise MatchFailureError("the output grid has no bounds, or very wide ones")
    return _Axis(stride, SPAN[hits[0]], range(len(hits)), rise, int(keys[0]), len(hits))
