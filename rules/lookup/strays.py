"""Proving what a lookup makes of voxels below its grid, as where input is padded with -1.

Their keys count from the end of the grid, or are negative. A tap tests that its voxel is in the
grid along some columns, and then looks for whatever key that voxel has.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from companionforge_rewrite import MatchFailureError
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import maximum
from companionforge_rewrite.analysis.terms import Index

from .grid import WIDEST, Box, Grid, Sites, any_voxel, overlap

Taps = Sequence[tuple[Index, Sequence[int]]]  # each one's condition and row, and its offset
_FAR = 2**28
_ANY = range(-(2**31), 2**31)


@dataclass(frozen=True)
class Strays:
    """A guess at how a lookup treats the voxels of `box`, which takes in its grid."""

    grid: Grid
    box: Box
    checked: tuple[int, ...]
    clamps: bool

    @property
    def tested(self) -> Box:
        """The voxels that a tap looks for."""
        return tuple(span if c in self.checked else _ANY for c, span in enumerate(self.grid.box))

    def query(self, voxel: Index) -> Index:
        key = self.grid.key(voxel)
        if t.find(t.Wrap, *key):
            raise MatchFailureError("the key of a voxel below the grid may overflow")
        if not self.clamps:
            return key
        return tuple(_clamped(digit) for digit in key)

    @property
    def attributes(self) -> dict[str, Any]:
        return {
            "least": [span.start for span in self.box],
            "key_digits": self.grid.key_digits(),
            "checked_columns": self.checked or None,
            "clamp_queries": int(self.clamps),
        }


def _clamped(digit: t.Expr) -> t.Expr:
    if not isinstance(digit, t.Position):
        return digit
    if not t.bounds(digit.operand)[1] < t.bounds(digit.size)[0]:
        raise MatchFailureError("a tap may look past the end of the grid")
    return maximum(digit.operand, 0)


def _boxes(grid: Grid) -> Iterator[Box]:
    """The grid with ever less room below it. A column that lies round zero needs none."""
    lengths = [len(span) for span in grid.box]
    # A negative index counts back by at most the length, but a negative key may be any.
    far = [] if grid.table.grid else [[_FAR] * len(lengths)]
    for depths in (*far, lengths, [1] * len(lengths)):
        box = tuple(
            overlap(range(span.start - depth * (span[0] + span[-1] >= 0), span.stop), WIDEST)
            for span, depth in zip(grid.box, depths, strict=True)
        )
        if box != grid.box and not t.find(t.Wrap, *grid.key(any_voxel(box))):
            yield box


def proven_strays(grid: Grid, prove: Callable[[Strays], None]) -> Strays | None:
    """The first guess that `prove` passes. A wrong one tends to fail at its first tap."""
    if grid.key_digits() is None:
        return None
    columns = tuple(range(len(grid.box)))
    all_but_one = [*itertools.combinations(columns, len(columns) - 1)][::-1]
    for box in _boxes(grid):
        for clamps, checked in itertools.product((False, True), ((), columns, *all_but_one)):
            with contextlib.suppress(MatchFailureError):
                prove(strays := Strays(grid, box, checked, clamps))
                return strays
    return None


def strays_of_taps(grid: Grid, sites_of: Callable[[Box], Sites], taps: Taps) -> Strays | None:
    """For taps that are proven within the grid, from the sites that a box of voxels gives."""

    def prove(strays: Strays) -> None:
        sites = sites_of(strays.box)
        for tap, offset in taps:
            inside = sites.reaching(strays.tested, offset)
            grid.prove(sites, tap, offset, inside, strays.box, strays.query)

    return proven_strays(grid, prove)


def stray_attributes(grid: Grid, taps: Taps) -> dict[str, Any]:
    """For such taps, if they start from the grid's own voxels."""
    if grid.wraps_first(*(part for tap, _ in taps for part in tap)):
        return {"least": [-len(span) for span in grid.box]}
    strays = strays_of_taps(grid, grid.voxels_in, taps)
    return strays.attributes if strays else {}
