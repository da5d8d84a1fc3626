"""How much of what a model declares an analysis believes, and what has to hold as a result.

A runtime checks the ranks and the fixed sizes of a model's inputs, and nothing else. Like-named
axes may differ, and the declared shape of any other value may be stale.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis.terms import Broadcast, Expr, Size, find
from companionforge_rewrite.analysis.transform import substitute


class Axis(NamedTuple):
    slot: int  # among the model's inputs
    number: int


# Two sets of axes that broadcast to one length. Mostly each is a single axis.
Tie = tuple[tuple[Axis, ...], tuple[Axis, ...]]


@dataclass(frozen=True)
class Trust:
    """By default, nothing that is not checked. `shapes` of None means all that are declared."""

    names: bool = False
    ties: tuple[Tie, ...] = ()
    shapes: Mapping[ir.Value, ir.Shape | None] | None = field(default_factory=dict)

    def shape_of(self, value: ir.Value, *, is_fed: bool) -> ir.Shape | None:
        if value.shape is None or (value.is_initializer() and not is_fed):
            return value.shape
        if is_fed:
            return value.shape if self.names else _numbers_only(value.shape)
        return value.shape if self.shapes is None else self.shapes.get(value)


NOTHING = Trust()
EVERYTHING = Trust(names=True, shapes=None)


def _numbers_only(dims: Iterable[int | ir.SymbolicDim | None]) -> ir.Shape:
    return ir.Shape(dim if isinstance(dim, int) else None for dim in dims)


def without_rows(shape: ir.Shape | None) -> ir.Shape | None:
    """The rank and the channels, which are seldom stale."""
    if shape is None:
        return None
    is_kept = (0 < axis == len(shape) - 1 for axis in range(len(shape)))
    return _numbers_only(dim if kept else None for dim, kept in zip(shape, is_kept, strict=True))


class InputSizes:
    """Translates between ties, and the sizes of one analysis."""

    def __init__(self, facts: Facts, graph: ir.Graph) -> None:
        self._sizes = facts.sizes
        self._by_axis = {
            Axis(slot, number): size
            for slot, value in enumerate(graph.inputs)
            for number, size in enumerate(facts.sizes.declarations.get(value, ()))
            if not isinstance(size, int)
        }
        self._first: dict[Expr, Axis] = {s: axis for axis, s in reversed(self._by_axis.items())}

    def lengths(self, tie: Tie) -> list[Expr]:
        sides = ((self._sizes.resolve(self._by_axis[axis]) for axis in side) for side in tie)
        return [functools.reduce(self._sizes.broadcast, side) for side in sides]

    def holds(self, tie: Tie) -> bool:
        return len(set(self.lengths(tie))) == 1

    def ties(self, pairs: Iterable[tuple[Expr, Expr]]) -> list[Tie]:
        """Those pairs of sizes that are made of the inputs' axes alone."""
        sides = ((self._axes(first), self._axes(second)) for first, second in pairs)
        return list(dict.fromkeys(tie for tie in sides if all(tie)))

    def relied_on(self) -> list[Tie]:
        """What the analysis has from names, or from nodes that a rewrite may drop."""
        firsts = ((self._first[size], axis) for axis, size in self._by_axis.items())
        named = [((first,), (axis,)) for first, axis in firsts if first != axis]
        return [*named, *self.ties(self._sizes.equal_to.items())]

    def presumed(self) -> tuple[Tie, ...]:
        """Ties that would make equal what is meant to be, where the axes have different names."""
        pairs = []
        for first, second in self._sizes.presumed:
            sizes = find(Size, gap := first - second)
            if len(sizes) == 2 and substitute(gap, {sizes[1]: sizes[0]}) == 0:
                pairs.append((sizes[0], sizes[1]))
        return tuple(tie for tie in self.ties(pairs) if not self.holds(tie))

    def _axes(self, size: Expr) -> tuple[Axis, ...]:
        parts = size.sizes if isinstance(size, Broadcast) else (size,)
        return tuple(self._first[p] for p in parts) if self._first.keys() >= set(parts) else ()
