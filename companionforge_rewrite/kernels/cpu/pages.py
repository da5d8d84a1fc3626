"""Finding rows by 64-bit keys, in memory proportional to the rows.

The key space is cut into short pages. A directory finds those that hold a key: by their place if
the keys lie close together, or else by hashing. Each page also repeats the first cells of the next,
so one probe serves three taps whose steps are adjacent. Keys are unsigned here, because their sums
wrap.
"""

from typing import Any, NamedTuple

import numpy as np

from companionforge_rewrite.kernels.backend import MISSING, NO_FAULT
from companionforge_rewrite.kernels.cpu.groups import empty_slots, scramble
from companionforge_rewrite.kernels.cpu.jit import Array, inline, native

_PAGE = np.uint64(16)
_OVERLAP = np.uint64(2)
_PAGE_CELLS = _PAGE + _OVERLAP
_DIRECT_SLOTS_PER_KEY = 32


class Pages(NamedTuple):
    """Page 0 is empty, and stands for all that are absent. Keys count from `origin`."""

    origin: Any
    slots: Array  # the directory: a page's number
    tags: Array  # for each page, `key // _PAGE`. Empty if that is the page's slot
    cells: Array  # for each page, the row of each of its keys, or MISSING


@inline
def _probe(slots: Array, tags: Array, tag: Any) -> Any:
    """The slot that holds a page, or else the empty one where it belongs."""
    last = np.uint64(len(slots) - 1)
    if not len(tags):
        return min(tag, last)
    slot = scramble(tag) & last
    # One branch for "empty or found": which of the two it is cannot be predicted.
    while min(np.uint64(slots[slot]), tags[slots[slot]] ^ tag):
        slot = (slot + np.uint64(1)) & last
    return slot


@inline
def _cell(slots: Array, tags: Array, key: Any) -> Any:
    return slots[_probe(slots, tags, key // _PAGE)] * _PAGE_CELLS + key % _PAGE


@inline
def _overlapped(key: Any) -> bool:
    """Whether the page before holds a copy of this key's cell."""
    return bool(key % _PAGE < _OVERLAP)


@native
def _empty_pages(keys: Array) -> Pages:
    least = greatest = np.int64(keys[0]) if len(keys) else 0
    most = 3  # a bound on the pages, close if the keys are sorted: the empty one and the first's
    for i in range(1, len(keys)):
        least, greatest = min(least, np.int64(keys[i])), max(greatest, np.int64(keys[i]))
        most += (keys[i] // _PAGE != keys[i - 1] // _PAGE) + _overlapped(keys[i])
    # Keep one page before the least key, for its copy, and an empty slot after the greatest.
    origin = (np.uint64(least) // _PAGE - np.uint64(1)) * _PAGE
    span = np.int64((np.uint64(greatest) - np.uint64(least)) // _PAGE) + 4
    cells = np.empty(most * np.int64(_PAGE_CELLS), np.int32)  # only opened pages are touched
    cells[:_PAGE_CELLS] = MISSING
    if span <= _DIRECT_SLOTS_PER_KEY * len(keys):
        return Pages(origin, np.zeros(span, np.uint32), np.zeros(0, np.uint64), cells)
    return Pages(origin, empty_slots(most), np.zeros(most, np.uint64), cells)


@native
def build_pages(keys: Array, rows: int, last_wins: bool) -> tuple[Pages, int]:
    """Index `keys`, and return the first row that repeats one. Key `rows + i` is row `i`'s too."""
    origin, slots, tags, cells = pages = _empty_pages(keys)
    count, repeat = np.uint64(1), NO_FAULT
    for i in range(len(keys)):
        key, row = keys[i] - origin, i if i < rows else i - rows
        for pages_back in range(1 + _overlapped(key)):
            shift = np.uint64(pages_back) * _OVERLAP
            tag = (key - shift) // _PAGE
            slot = _probe(slots, tags, tag)
            if slots[slot] == 0:
                slots[slot] = count
                if len(tags):
                    tags[count] = tag
                for cell in range(_PAGE_CELLS):
                    cells[count * _PAGE_CELLS + cell] = MISSING
                count += np.uint64(1)
            cell = slots[slot] * _PAGE_CELLS + (key - shift) % _PAGE + shift
            if cells[cell] != MISSING:
                repeat = row if repeat == NO_FAULT else repeat
                if not last_wins:
                    break
            cells[cell] = row
    return pages, repeat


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
def search_pages(pages: Pages, queries: Array, steps: Array, order: Array, found: Array) -> None:
    """Set `found[m, t]` to the row whose key is `queries[m] + steps[t]`, or to MISSING."""
    origin, slots, tags, cells = pages
    probed = np.empty(len(queries), np.uint64)
    probed_step = np.uint64(0)
    for i, tap in enumerate(order):
        if i == 0 or steps[tap] - probed_step > _OVERLAP:
            probed_step = steps[tap]
            for m in range(len(queries)):
                probed[m] = _cell(slots, tags, queries[m] + probed_step - origin)
        beyond = steps[tap] - probed_step
        for m in range(len(queries)):
            found[m, np.uint64(tap)] = cells[probed[m] + beyond]
