"""The neighbour search of every op that has one: from a form's inputs to keys, or to a table."""

import functools
from typing import NamedTuple

import numpy as np

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.groups import check_distinct, first_equal_rows, repeated
from companionforge_rewrite.kernels.jit import NO_FAULT, Array, entry, native
from companionforge_rewrite.kernels.keys import MAX_VOLUME, box_keys, grid_keys, wrapped_keys
from companionforge_rewrite.kernels.pages import MISSING, Pages, ascending, build_pages, search
from companionforge_rewrite.kernels.parallel import Threads, parallel_for
from companionforge_rewrite.kernels.simd import ceil_div
from companionforge_rewrite.registry.spec import Attributes

_BLOCK = 512
OWN_KEY = np.zeros(1, np.int64)  # the steps of a search for each query itself


class Search(NamedTuple):
    """Tap `t` of query `m` finds the row whose key is `queries[m] + steps[t]`. All are unsigned."""

    keys: Array
    queries: Array
    steps: Array
    noun: str  # what an error calls a row
    shown: Array  # and what it shows of one

    def refuse_repeat(self, row: int) -> None:
        if row != NO_FAULT:
            raise repeated(self.noun, self.shown, row)


# A table has the row that each tap of each query finds, or MISSING.
Neighbours = Search | Array


def by_keys(
    attributes: Attributes,
    cells: Array,
    queries: Array,
    steps: Array,
    grid: Array,
    flags: Array | None = None,
) -> Search:
    """The search of a keyed form. `flags` is as `wrapped_keys` takes it."""
    max_rows = attributes["max_rows"]
    if max_rows is not None and len(cells) > max_rows:
        raise InputError(f"there are {len(cells)} rows, more than max_rows={max_rows}")
    keys, size = grid_keys(cells, grid)
    shown = keys
    if size is not None and attributes["outside"] == "wrap":
        keys = wrapped_keys(keys, queries, steps, size, flags)
    return Search(
        keys.view(np.uint64), queries.view(np.uint64), steps.view(np.uint64), "key", shown
    )


def by_coords(
    coords: Array, origins: Array, offsets: Array, batch_column: int, shown: Array | None = None
) -> Neighbours:
    """Look for `origins[m] + offsets[t]` among `coords`, which errors call `shown` if given."""
    shown = coords if shown is None else shown
    others = coords[:0] if origins is coords else origins
    keys, queries, steps, volume = box_keys(coords, others, offsets, _fastest_first(batch_column))
    if volume < MAX_VOLUME:
        return Search(keys, keys if origins is coords else queries, steps, "voxel", shown)
    check_distinct("voxel", coords, shown)
    return _scattered_table(coords, origins, offsets)


def as_table(neighbours: Neighbours, threads: Threads) -> Array:
    if not isinstance(neighbours, Search):
        return neighbours
    keys, queries, steps, _, shown = neighbours
    table = np.empty((len(queries), len(steps)), np.int32)
    neighbours.refuse_repeat(_fill_table(threads, keys, len(shown), queries, steps, table))
    return table


@functools.cache
def _fastest_first(batch_column: int) -> Array:
    if batch_column < 0:
        return np.array([2, 1, 0])
    return np.array([*(column for column in (3, 2, 1, 0) if column != batch_column), batch_column])


def _scattered_table(coords: Array, origins: Array, offsets: Array) -> Array:
    """The neighbours of voxels that lie too far apart for any 64-bit key."""
    rows, table = len(coords), np.empty((len(origins), len(offsets)), np.int32)
    for tap, offset in enumerate(offsets):
        moved = origins + offset
        found = first_equal_rows(np.concatenate([coords, moved]))[rows:]
        overflowed = ((moved < origins) != (offset < 0)).any(axis=1)
        table[:, tap] = np.where((found < rows) & ~overflowed, found, MISSING)
    return table


@native
def _fill_block(
    block: int, pages: Pages, queries: Array, steps: Array, order: Array, table: Array
) -> int:
    queries, table = queries[block * _BLOCK : (block + 1) * _BLOCK], table[block * _BLOCK :]
    found = np.empty((len(steps), len(queries)), np.int32)
    search(pages, queries, steps, order, found)
    for tap in range(len(steps)):
        for row in range(len(queries)):
            table[row, tap] = found[tap, row]
    return NO_FAULT


@entry
def _fill_table(
    threads: Threads, keys: Array, rows: int, queries: Array, steps: Array, table: Array
) -> int:
    pages, repeat = build_pages(keys, rows)
    if repeat == NO_FAULT:
        arguments = (pages, queries, steps, ascending(steps), table)
        parallel_for(threads, _fill_block, ceil_div(len(queries), _BLOCK), arguments)
    return repeat
