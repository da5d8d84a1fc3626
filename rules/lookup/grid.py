"""Proving that a lookup finds exactly the voxel at a fixed offset, for all voxels of its grid.

The proof puts bounded variables in place of a row's coords. Simplification then decides every
bounds check, clamp and overflow, and must leave the plain lookup where the neighbour is inside the
grid, and nothing where it is outside.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError
from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import unwrap, variable
from companionforge_rewrite.analysis.logic import conjuncts
from companionforge_rewrite.analysis.terms import Expr, Index
from companionforge_rewrite.analysis.transform import assume, substitute, substitution
from companionforge_rewrite.registry import INT32_RANGE

from .coords import NotCoordsError, columns_of

Box = tuple[range, ...]
# Where the original has no limit, this keeps a neighbour's coords clear of overflow.
WIDEST = range(-(2**30), 2**30)


@dataclass(frozen=True)
class _Digit:
    """One digit of a key: `constant + sum(stride * column)`, below `size` if that is known."""

    strides: list[tuple[int, int]]  # column and stride, the finest first
    constant: int
    size: int | None
    limit: int  # of its dtype

    @classmethod
    def of(cls, key: Expr, columns: Index, size: Expr | None) -> _Digit:
        parts: dict[Index, int] = dict(
            t.monomials(unwrap(key.operand if isinstance(key, t.Position) else key))
        )
        constant = parts.pop((), 0)
        strides = [
            (c, parts.pop((column,))) for c, column in enumerate(columns) if (column,) in parts
        ]
        if parts or not strides or any(stride < 1 for _, stride in strides):
            raise MatchFailureError("the key is not the coords times constant strides")
        strides.sort(key=lambda item: item[1])
        # Columns that leave each other no room are products on their way to a key, not coords.
        if any(coarser < 2 * finer for (_, finer), (_, coarser) in itertools.pairwise(strides)):
            raise NotCoordsError("the key's strides leave no room for a grid")
        limit = min((int(wrap.high) + 1 for wrap in t.find(t.Wrap, key)), default=2**63)
        limit = min(limit, t.MAX_EXACT) if t.find(t.Accumulated, key) else limit
        return cls(strides, constant, size if isinstance(size, int) else None, limit)

    def split(self, number: int) -> dict[int, int]:
        """The steps along each column that add up to `number`, or to just below it."""
        steps = {}
        for column, stride in self.strides[::-1]:
            steps[column], number = divmod(number, stride)
        return steps

    def spans(self, has_grid: bool) -> Iterator[tuple[int, range]]:
        """The values of each column on which the digit is one-to-one."""
        margins = self.split(self.constant)
        for (column, stride), (_, coarser) in itertools.pairwise(self.strides):
            yield column, range(-margins[column], coarser // stride - margins[column])
        column, stride = self.strides[-1]
        first = -margins[column] if has_grid else WIDEST.start
        if self.size is None:
            # Beyond this the key would overflow, and collide with another.
            room = self.limit // stride
            yield column, range(max(first, -room - margins[column]), room - margins[column])
        else:
            # One cell past the grid is a spare, for the taps that leave it.
            spare = len(self.strides) > 1 and self.size % stride == 1
            yield column, range(first, first + (self.size - spare + stride - 1) // stride)


class Sites:
    """The voxels that output rows stand for: any in `box`. A tap reads `stride * site + offset`.

    `placed(site)` says what the elements that the graph has of such a row equal.
    """

    def __init__(
        self, box: Box, placed: Callable[[Index], Mapping[Expr, Expr]], stride: Sequence[int] = ()
    ) -> None:
        self.box, self.stride = box, stride or [1] * len(box)
        self._at = functools.cache(lambda site: substitution(placed(site)))

    def at(self, expr: Expr, site: Index) -> Expr:
        return self._at(site)(expr)

    def reached(self, site: Index, offset: Sequence[int]) -> Index:
        return tuple(s * n + step for s, n, step in zip(site, self.stride, offset, strict=True))

    def reaching(self, box: Box, offset: Sequence[int]) -> Box:
        """The sites from which this offset reaches into `box`."""
        return tuple(
            overlap(own, range(-((step - span.start) // stride), -((step - span.stop) // stride)))
            for own, span, stride, step in zip(self.box, box, self.stride, offset, strict=True)
        )


class Grid:
    """A table whose keys are a one-to-one function of the coords, within `box`."""

    def __init__(self, facts: Facts, table: t.Table, coords: ir.Value, row: t.Var) -> None:
        self.table, self._row, self._columns = table, row, columns_of(facts, coords, row)
        if (facts.shape(coords) or ())[0] != facts.sizes.resolve(table.row.extent):
            raise MatchFailureError("the rows that are searched are not those of the coords")
        self._keys = [facts.trace(substitute(key, {table.row: row}), coords) for key in table.keys]
        sizes = zip(self._keys, table.grid or [None] * len(self._keys), strict=True)
        self._digits = [_Digit.of(key, self._columns, size) for key, size in sizes]
        spans = [span for digit in self._digits for span in digit.spans(table.grid is not None)]
        if sorted(column for column, _ in spans) != list(range(len(self._columns))):
            raise MatchFailureError("the key does not take in each column of the coords once")
        self._set_box(tuple(overlap(span, WIDEST) for _, span in sorted(dict(spans).items())))

    @property
    def premises(self) -> tuple[Any, ...]:
        """All that its proofs rest on."""
        return self.table, self.table.grid, self._row, self._columns, self._keys, self.box

    def _set_box(self, box: Box) -> None:
        if not all(box):
            raise NotCoordsError("the key's strides leave no room for a grid")
        self.box = box
        self.voxels = self.voxels_in(box)

    def voxels_in(self, box: Box) -> Sites:
        return Sites(box, lambda voxel: dict(zip(self._columns, voxel, strict=True)))

    def key_digits(self) -> list[int] | None:
        """The attribute that records the key, unless it needs more than constants of 32 bits."""
        numbers = []
        for digit in self._digits:
            if digit.size is None and (self.table.grid or len(self._digits) > 1):
                return None
            strides = [dict(digit.strides).get(column, 0) for column in range(len(self.box))]
            numbers += [*strides, digit.constant, digit.size or 0]
        return numbers if all(number in INT32_RANGE for number in numbers) else None

    def wraps_first(self, *exprs: Expr) -> bool:
        """Whether these and the keys take each column only as a place along an axis of the box."""
        spans = zip(self._columns, self.box, strict=True)
        places = {
            t.Position(element, len(span)): t.Var("place", len(span)) for element, span in spans
        }
        rest = t.find(t.Load, *map(substitution(places), (*exprs, *self._keys)))
        return not any(span.start for span in self.box) and set(rest).isdisjoint(self._columns)

    def exclude_failures(self, present: Expr) -> None:
        """Leave out of the box the voxels for which an unchecked tap makes the original raise."""
        for digit in present.query if isinstance(present, t.Found) else ():
            for column, element in enumerate(self._columns):
                if isinstance(digit, t.Position):
                    room = digit.size - (unwrap(digit.operand) - element)
                    if isinstance(room, int):
                        span = overlap(self.box[column], range(WIDEST.start, room))
                        self._set_box(_with(self.box, column, span))

    def key(self, voxel: Index) -> Index:
        return tuple(self.voxels.at(key, voxel) for key in self._keys)

    def offset(self, sites: Sites, present: Expr, row: Expr) -> tuple[int, ...]:
        """The offset of the voxel that one tap reads, proven for all sites."""
        if present == 1 and row == self._row and sites is self.voxels:
            return (0,) * len(self.box)
        offset = self._guess(sites, present)
        inside = sites.reaching(self.box, offset)
        if self.table.grid is None and all(len(digit.strides) == 1 for digit in self._digits):
            inside = sites.box  # whole coords are compared, so there is no outside
        self.prove(sites, (present, row), offset, inside, self.box, self.key)
        return offset

    def prove(
        self,
        sites: Sites,
        tap: Index,
        offset: Sequence[int],
        inside: Box,
        box: Box,
        query: Callable[[Index], Index],
    ) -> None:
        """A tap finds its voxel's `query` from the sites `inside`, and else no voxel of `box`."""
        (present, row), site = tap, any_voxel(inside)
        found = t.Found(self.table, query(sites.reached(site, offset)))
        if not all(inside) or sites.at(present, site) != found:
            raise MatchFailureError(f"the tap at {offset} may miss a voxel that is in the grid")
        if assume([found], sites.at(row, site)) != t.Row(self.table, found.query):
            raise MatchFailureError(f"the tap at {offset} may read another row than it found")
        for slab in slabs(sites.box, inside):
            if not self._finds_nothing(sites.at(present, any_voxel(slab)), box):
                raise MatchFailureError(
                    f"the tap at {offset} may leave the grid and land on another voxel's key"
                )

    def _guess(self, sites: Sites, present: Expr) -> tuple[int, ...]:
        """Read the offset off one site whose neighbour is in the grid."""
        for site in itertools.product(*((s[len(s) // 2], s[0], s[-1]) for s in sites.box)):
            found = sites.at(present, site)
            if isinstance(found, t.Found):
                voxel: dict[int, int] = {}
                first = self.key(tuple(span.start for span in self.box))
                for digit, query, key in zip(self._digits, found.query, first, strict=True):
                    if isinstance(distance := query - key, int):
                        voxel |= digit.split(distance)
                if len(voxel) == len(site):
                    origins = zip(self.box, site, sites.stride, strict=True)
                    return tuple(
                        voxel[c] + s.start - n * stride for c, (s, n, stride) in enumerate(origins)
                    )
        raise MatchFailureError("a tap depends on more than the coords of its row")

    def _finds_nothing(self, present: Expr, box: Box) -> bool:
        """Whether a condition is false, or needs a key that no voxel of the box has."""
        keys = [t.bounds(key) for key in self.key(any_voxel(box))]
        return present == 0 or any(
            t.bounds(query)[1] < least or t.bounds(query)[0] > most
            for part in conjuncts(present)
            if isinstance(part, t.Found)
            for query, (least, most) in zip(part.query, keys, strict=True)
        )


def limits(box: Box) -> dict[str, Any]:
    """The attributes that record a box on a fused node."""
    return {"lower": [span.start for span in box], "upper": [span.stop for span in box]}


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def slabs(outer: Box, inner: Box) -> Iterator[Box]:
    """Boxes that make up what is in `outer` and not in `inner`."""
    for column, (span, within) in enumerate(zip(outer, inner, strict=True)):
        # A negative index counts from the end, so it is a case of its own.
        zero = min(max(span.start, 0), within.start)
        edges = range(span.start, zero), range(zero, within.start), range(within.stop, span.stop)
        for edge in filter(None, edges):
            # The voxels that are outside along a later column come up with that column.
            yield (*outer[:column], edge, *inner[column + 1 :])


def any_voxel(box: Box) -> Index:
    return tuple(span.start + variable(f"column{c}", len(span)) for c, span in enumerate(box))


def _with(box: Box, column: int, span: range) -> Box:
    return (*box[:column], span, *box[column + 1 :])
