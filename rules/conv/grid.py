"""Proving that a lookup finds exactly the voxel at a fixed offset, for all voxels of its grid.

The proof puts bounded variables in place of a row's coords. Simplification then decides every
bounds check, clamp and overflow, and must leave the plain lookup where the neighbour is inside the
grid, and nothing where it is outside.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from companionforge_rewrite import MatchFailureError
from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import unwrap, variable
from companionforge_rewrite.analysis.logic import conjuncts
from companionforge_rewrite.analysis.terms import Expr, Index
from companionforge_rewrite.analysis.transform import assume, substitute, substitution

Box = tuple[range, ...]
# Where the original has no limit, this keeps a neighbour's coords clear of overflow.
WIDEST = range(-(2**30), 2**30)


@dataclass(frozen=True)
class _Digit:
    """One digit of a key: `constant + sum(stride * column)`, below `size` if that is known."""

    strides: list[tuple[int, int]]  # column and stride, the finest first
    constant: int
    size: int | None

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
        return cls(
            sorted(strides, key=lambda item: item[1]),
            constant,
            size if isinstance(size, int) else None,
        )

    def split(self, number: int) -> dict[int, int]:
        """The small steps along each column that add up to about `number`."""
        steps = {}
        for column, stride in self.strides[::-1]:
            steps[column] = (2 * number + stride) // (2 * stride)
            number -= steps[column] * stride
        return steps

    def spans(self, has_grid: bool) -> Iterator[tuple[int, range]]:
        """The values of each column on which the digit is one-to-one."""
        margins = self.split(self.constant)
        for (column, stride), (_, coarser) in itertools.pairwise(self.strides):
            yield column, range(-margins[column], coarser // stride - margins[column])
        column, stride = self.strides[-1]
        first = -margins[column] if has_grid else WIDEST.start
        if self.size is None:
            yield column, range(first, WIDEST.stop)
        else:
            # One cell past the grid is a spare, for the taps that leave it.
            spare = len(self.strides) > 1 and self.size % stride == 1
            yield column, range(first, first + (self.size - spare + stride - 1) // stride)


class Grid:
    """A table whose keys are a one-to-one function of the coords, within `box`."""

    def __init__(self, facts: Facts, table: t.Table, coords: ir.Value, row: t.Var) -> None:
        count = (facts.shape(coords) or ())[1]
        assert isinstance(count, int)
        self._table, self._row = table, row
        self._placings: dict[Index, Callable[[Expr], Expr]] = {}
        self._columns = tuple(t.Load(coords, (row, column)) for column in range(count))
        self._keys = [facts.trace(substitute(key, {table.row: row}), coords) for key in table.keys]
        sizes = table.grid or [None] * len(self._keys)
        self._digits = [
            _Digit.of(k, self._columns, n) for k, n in zip(self._keys, sizes, strict=True)
        ]
        spans = [span for digit in self._digits for span in digit.spans(table.grid is not None)]
        if sorted(column for column, _ in spans) != list(range(count)):
            raise MatchFailureError("the key does not take in each column of the coords once")
        self.box: Box = tuple(_overlap(span, WIDEST) for _, span in sorted(dict(spans).items()))

    def exclude_failures(self, present: Expr) -> None:
        """Leave out of the box the voxels for which an unchecked tap makes the original raise."""
        for digit in present.query if isinstance(present, t.Found) else ():
            for column, element in enumerate(self._columns):
                if isinstance(digit, t.Position):
                    room = digit.size - (unwrap(digit.operand) - element)
                    if isinstance(room, int):
                        span = _overlap(self.box[column], range(WIDEST.start, room))
                        self.box = (*self.box[:column], span, *self.box[column + 1 :])

    def offset(self, present: Expr, row: Expr) -> tuple[int, ...]:
        """The offset of the voxel that one tap reads, proven for the whole box."""
        if not all(self.box):
            raise MatchFailureError("the key's strides leave no room for a grid")
        if present == 1 and row == self._row:
            return (0,) * len(self.box)
        offset = self._guess(present)
        inside = tuple(
            _overlap(span, range(span.start - step, span.stop - step))
            for span, step in zip(self.box, offset, strict=True)
        )
        if self._table.grid is None and all(len(digit.strides) == 1 for digit in self._digits):
            inside = self.box  # whole coords are compared, so there is no outside
        voxel = _voxel(inside)
        moved = [digit + step for digit, step in zip(voxel, offset, strict=True)]
        key = tuple(self._at(key, moved) for key in self._keys)
        found = t.Found(self._table, key)
        if not all(inside) or self._at(present, voxel) != found:
            raise MatchFailureError(f"the tap at {offset} may miss a voxel that is in the grid")
        if assume([found], self._at(row, voxel)) != t.Row(self._table, key):
            raise MatchFailureError(f"the tap at {offset} may read another row than it found")
        for column, (span, within) in enumerate(zip(self.box, inside, strict=True)):
            for edge in (range(span.start, within.start), range(within.stop, span.stop)):
                slab = (*self.box[:column], edge, *self.box[column + 1 :])
                if edge and not self._finds_nothing(self._at(present, _voxel(slab))):
                    raise MatchFailureError(
                        f"the tap at {offset} may leave the grid and land on another voxel's key"
                    )
        return offset

    def _at(self, expr: Expr, voxel: Sequence[Expr]) -> Expr:
        if (voxel := tuple(voxel)) not in self._placings:
            self._placings[voxel] = substitution(dict(zip(self._columns, voxel, strict=True)))
        return self._placings[voxel](expr)

    def _guess(self, present: Expr) -> tuple[int, ...]:
        """Read the offset off one voxel whose neighbour is in the grid."""
        probes = ((span[len(span) // 2], span[0], span[-1]) for span in self.box)
        for voxel in itertools.product(*probes):
            found = self._at(present, voxel)
            if isinstance(found, t.Found):
                steps: dict[int, int] = {}
                for digit, query, key in zip(self._digits, found.query, self._keys, strict=True):
                    if isinstance(step := query - self._at(key, voxel), int):
                        steps |= digit.split(step)
                if len(steps) == len(voxel):
                    return tuple(steps[column] for column in range(len(voxel)))
        raise MatchFailureError("a tap depends on more than the coords of its row")

    def _finds_nothing(self, present: Expr) -> bool:
        """Whether a condition is false, or needs a key that no voxel of the box has."""
        for part in conjuncts(present):
            for query, key in (
                zip(part.query, self._keys, strict=True) if isinstance(part, t.Found) else ()
            ):
                (low, high), (least, most) = (
                    t.bounds(query),
                    t.bounds(self._at(key, _voxel(self.box))),
                )
                if high < least or low > most:
                    return True
        return present == 0


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _voxel(box: Box) -> Index:
    return tuple(span.start + variable(f"column{c}", len(span)) for c, span in enumerate(box))
