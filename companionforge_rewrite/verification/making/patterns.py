"""Ways to place distinct voxels in a box of batch items and three axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from companionforge_rewrite.comparison import Array

Box = Sequence[range]
Pattern = Callable[[Box], Array]  # the voxels that matter, the most important first

_DENSITY = 0.5


class Window(NamedTuple):
    """A window's size along each axis, and a place where one starts."""

    size: tuple[int, ...] = (8, 8, 8)
    start: tuple[int, ...] = (0, 0, 0)

    def filled(self, box: Box) -> Array:
        """One whole window, and the same in the last batch item, which it must not mix with."""
        spans = []
        for axis, size, start in zip(box[1:], self.size, self.start, strict=True):
            first = axis.start + (start - axis.start) % size
            first = first if first + size <= axis.stop else axis.start
            spans.append(range(first, min(first + size, axis.stop)))
        cells = _cells([box[0][:1], *spans])
        # From a corner outwards, so that a part of it is a solid too.
        cells = cells[np.argsort((cells - cells[0]).max(axis=1), kind="stable")]
        return np.concatenate([cells, cells + np.array([len(box[0]) - 1, 0, 0, 0])])


def faces(box: Box) -> Array:
    """The corners and the middle of each face, and then the voxels round them."""
    items, *ends = ((axis[0], axis[-1]) for axis in box)
    middles = [(axis[len(axis) // 2],) for axis in box[1:]]
    centres = (_cells([items, *middles[:i], ends[i], *middles[i + 1 :]]) for i in range(3))
    anchors = np.concatenate([_cells([items, *ends]), *centres])
    around = anchors[:, None] + _cells([(0,), *[(-1, 0, 1)] * 3])
    return np.concatenate([anchors, around.reshape(-1, 4)])


def ends(axis: int) -> Pattern:
    """A solid block at each end of an axis. If the axis is too long for a key, they collide."""

    def pattern(box: Box) -> Array:
        spans: list[Sequence[int]] = [box[0][:2], *(span[:4] for span in box[1:])]
        spans[axis] = sorted({*box[axis][:3], *box[axis][-3:]})
        return _cells(spans)

    return pattern


def scattered(_: Box) -> Array:
    return np.empty((0, 4), np.int64)


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def place(pattern: Pattern, box: Box, count: int, random: np.random.Generator) -> Array:
    """`count` voxels in a shuffled order: the pattern's, then random ones that have neighbours."""
    cells = np.concatenate([pattern(box), _cloud(box, count, random)])
    starts, stops = np.array([(axis.start, axis.stop) for axis in box]).T
    cells = cells[((cells >= starts) & (cells < stops)).all(axis=1)]
    _, firsts = np.unique(cells, axis=0, return_index=True)
    return random.permutation(cells[np.sort(firsts)[:count]])


def _cloud(box: Box, count: int, random: np.random.Generator) -> Array:
    """Every cell of a corner of the box that is large enough, in a random order."""
    for side in itertools.count(2):
        part = [box[0][: max(3, side // 16)], *(axis[:side] for axis in box[1:])]
        if volume(part) * _DENSITY >= count or volume(part) == volume(box):
            break
    return random.permutation(_cells(part))


def _cells(axes: Sequence[Sequence[int]]) -> Array:
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))
