"""Finding rows by 64-bit keys, in memory proportional to the rows.

The key space is cut into short pages, and a hash table finds those that hold a key. Each page also
repeats the first cells of the next, so one probe serves three taps whose steps are adjacent. Keys
are unsigned here, because their sums wrap.
"""

from typing import Any, NamedTuple

import numpy as np

from companionforge_rewrite.kernels.groups import empty_slots, scramble
from companionforge_rewrite.kernels.jit import NO_FAULT, Array, inline, native

MISSING = -1
MAX_ROWS = 2**29 - 1  # pages are numbered in 32 bits, and a row can open four

_PAGE = np.uint64(16)
_OVERLAP = np.uint64(2)
_PAGE_CELLS = _PAGE + _OVERLAP


class Pages(NamedTuple):
    """Page 0 is empty, and stands for all that are absent."""

    slots: Array  # the hash table: a page's number
    tags: Array  # for each page, `key // _PAGE`
    cells: Array  # for each page, the row of each of its keys, or MISSING


@inline
def _probe(slots: Array, tags: Array, tag: Any) -> Any:
    """The slot that holds a page, or else the empty one where it belongs."""
    mask = np.uint64(len(slots) - 1)
    slot = scramble(tag) & mask
    # One branch for "empty or found": which of the two it is cannot be predicted.
    while min(np.uint64(slots[slot]), tags[slots[slot]] ^ tag):
        slot = (slot + np.uint64(1)) & mask
    return slot


@inline
def _cell(slots: Array, tags: Array, key: Any) -> Any:
    return slots[_probe(slots, tags, key // _PAGE)] * _PAGE_CELLS + key % _PAGE


@inline
def _overlapped(key: Any) -> bool:
    """Whether the page before holds a copy of this key's cell."""
    return bool(key % _PAGE < _OVERLAP)


@native
def build_pages(keys: Array, rows: int) -> tuple[Pages, int]:
    """Index `keys`, and return the first row that repeats one. Key `rows + i` is row `i`'s too."""
    # A bound on the pages, which is close if the keys are sorted.
    most = 3  # the empty page, and those of the first key
    for i in range(1, len(keys)):
        most += (keys[i] // _PAGE != keys[i - 1] // _PAGE) + _overlapped(keys[i])
    slots, tags = empty_slots(most), np.zeros(most, np.uint64)
    cells = np.empty(most * np.int64(_PAGE_CELLS), np.int32)  # only opened pages are touched
    cells[:_PAGE_CELLS] = MISSING
    pages, count = Pages(slots, tags, cells), np.uint64(1)
    for i, key in enumerate(keys):
        row = i if i < rows else i - rows
        for pages_back in range(1 + _overlapped(key)):
            shift = np.uint64(pages_back) * _OVERLAP
            tag = (key - shift) // _PAGE
            slot = _probe(slots, tags, tag)
            if slots[slot] == 0:
                slots[slot], tags[count] = count, tag
                for cell in range(_PAGE_CELLS):
                    cells[count * _PAGE_CELLS + cell] = MISSING
                count += np.uint64(1)
            cell = slots[slot] * _PAGE_CELLS + (key - shift) % _PAGE + shift
            if cells[cell] != MISSING:
                return pages, row
            cells[cell] = row
    return pages, NO_FAULT


@native
def ascending(steps: Array) -> Array:
    """The taps in order of their steps. An insertion sort, as most come sorted."""
    order = np.empty(len(steps), np.int64)
    for tap in range(len(steps)):
        place = tap
        while place and np.int64(steps[order[place - 1]]) > np.int64(steps[tap]):
            order[place] = order[place - 1]
            place -= 1
        order[place] = tap
    return order


@native
def search(pages: Pages, queries: Array, steps: Array, order: Array, found: Array) -> None:
    """Set `found[t, m]` to the row whose key is `queries[m] + steps[t]`, or to MISSING."""
    slots, tags, cells = pages
    probed = np.empty(len(queries), np.uint64)
    probed_step = np.uint64(0)
    for i, tap in enumerate(order):
        if i == 0 or steps[tap] - probed_step > _OVERLAP:
            probed_step = steps[tap]
            for m in range(len(queries)):
                probed[m] = _cell(slots, tags, queries[m] + probed_step)
        beyond, rows = steps[tap] - probed_step, found[tap]
        for m in range(len(queries)):
            rows[m] = cells[probed[m] + beyond]
