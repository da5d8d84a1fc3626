"""The neighbour search of every op that has one: from a Search to keys, or to a table."""

import functools

import numpy as np

from companionforge_rewrite.kernels.backend import MISSING, NO_FAULT, Search
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.cpu.groups import first_equal_rows
from companionforge_rewrite.kernels.cpu.jit import Array, entry, native
from companionforge_rewrite.kernels.cpu.keys import MAX_VOLUME, all_taps_inside, box_keys
from companionforge_rewrite.kernels.cpu.pages import Pages, ascending, build_pages, search_pages
from companionforge_rewrite.kernels.cpu.parallel import Threads, parallel_for
from companionforge_rewrite.kernels.cpu.simd import ceil_div

_BLOCK = 256


def as_keys(search: Search) -> tuple[Array, ...] | None:
    """Unsigned keys, queries and steps, unless the voxels lie too far apart for 64 bits.

    There may be a second key for each row, after all the first.
    """
    keys, queries, steps, period, batch_column, _ = search
    if keys.ndim == 1:
        if period and not all_taps_inside(queries, steps, period):
            keys = np.concatenate([keys, keys - period])
        return keys.view(np.uint64), queries.view(np.uint64), steps.view(np.uint64)
    is_own = queries is keys
    keys, queries, steps, volume = box_keys(
        keys, keys[:0] if is_own else queries, steps, _fastest_first(batch_column)
    )
    return (keys, keys if is_own else queries, steps) if volume < MAX_VOLUME else None


def find(call: Call[Threads], search: Search, table: Array) -> int:
    if (unsigned := as_keys(search)) is None:
        return _fill_scattered(search, table)
    return _fill_table(call.context, unsigned, len(search.keys), search.last_wins, table)


@functools.cache
def _fastest_first(batch_column: int) -> Array:
    if batch_column < 0:
        return np.array([2, 1, 0])
    return np.array([*(column for column in (3, 2, 1, 0) if column != batch_column), batch_column])


def _fill_scattered(search: Search, table: Array) -> int:
    (coords, origins, offsets), rows = search[:3], np.arange(len(search.keys))
    order = rows[::-1] if search.last_wins else rows
    winners = np.concatenate([order, np.full(len(origins), MISSING)])
    for tap, offset in enumerate(offsets):
        moved = origins + offset
        found = first_equal_rows(np.concatenate([coords[order], moved]))[len(rows) :]
        overflowed = ((moved < origins) != (offset < 0)).any(axis=1)
        table[:, tap] = np.where(overflowed, MISSING, winners[found])
    repeats = rows[first_equal_rows(coords) != rows]
    return int(repeats[0]) if len(repeats) else NO_FAULT


@native
def _fill_block(
    block: int, pages: Pages, queries: Array, steps: Array, order: Array, table: Array
) -> int:
    queries, table = queries[block * _BLOCK : (block + 1) * _BLOCK], table[block * _BLOCK :]
    search_pages(pages, queries, steps, order, table)
    return NO_FAULT


@entry
def _fill_table(
    threads: Threads, search: tuple[Array, ...], rows: int, last_wins: bool, table: Array
) -> int:
    keys, queries, steps = search
    pages, repeat = build_pages(keys, rows, last_wins)
    arguments = (pages, queries, steps, ascending(steps), table)
    parallel_for(threads, _fill_block, ceil_div(len(queries), _BLOCK), arguments)
    return repeat
