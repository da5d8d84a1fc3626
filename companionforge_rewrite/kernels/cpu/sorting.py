"""Grouping the equal rows of an integer matrix in sorted order, as ONNX's Unique does."""

import functools

import numpy as np

from companionforge_rewrite.kernels.backend import MISSING, Groups
from companionforge_rewrite.kernels.cpu.groups import equal_rows
from companionforge_rewrite.kernels.cpu.jit import Array, entry
from companionforge_rewrite.kernels.cpu.keys import MAX_VOLUME, box_keys


def sorted_groups(digits: Array, columns: tuple[int, ...] | None) -> tuple[Array, Groups]:
    order, starts = groups = sort_rows(digits, columns)
    return digits.take(order[starts[:-1]], axis=0), groups


def sort_rows(digits: Array, columns: tuple[int, ...] | None = None) -> Groups:
    """Sort stably by `columns`, the slowest first, or else from left to right."""
    no_offsets, fastest_first = _box_layout(digits.shape[1], columns)
    keys, _, _, volume = box_keys(digits, digits[:0], no_offsets, fastest_first)
    if volume < MAX_VOLUME or len(fastest_first) == 1:
        key_bits = min(int(volume).bit_length() + 1, 64)  # one to spare, as `volume` is rounded
        order, digits = _argsort(keys, key_bits), keys[:, None]
    else:
        order = np.lexsort(digits.T[fastest_first])
    return Groups(order, _group_starts(digits, order))


@functools.lru_cache
def _box_layout(width: int, columns: tuple[int, ...] | None) -> tuple[Array, Array]:
    return np.empty((0, width), np.int64), np.array((columns or range(width))[::-1], np.int64)


def _argsort(keys: Array, key_bits: int) -> Array:
    """A radix sort whose digits are so wide that most keys have only one.

    numpy sorts values with SIMD, many times faster than its stable argsort. So each digit carries
    its place in its low bits.
    """
    place_bits, order = len(keys).bit_length(), None
    for shift in range(0, key_bits, 64 - place_bits):
        tagged = _tag(keys if order is None else keys[order], shift, place_bits)
        tagged.sort()
        places = tagged.view(np.int64)
        places &= (1 << place_bits) - 1
        order = places if order is None else order[places]
    assert order is not None
    return order


@entry
def _tag(keys: Array, shift: int, place_bits: int) -> Array:
    tagged = np.empty(len(keys), np.uint64)
    for place in range(len(keys)):
        tagged[place] = keys[place] >> np.uint64(shift) << np.uint64(place_bits) | np.uint64(place)
    return tagged


@entry
def _group_starts(digits: Array, order: Array) -> Array:
    starts, groups = np.empty(len(order) + 1, np.int64), min(len(order), 1)
    starts[0] = 0
    for place in range(1, len(order)):
        starts[np.uint64(groups)] = place
        groups += not equal_rows(digits, order[place - 1], order[place])
    starts[groups] = len(order)
    return starts[: groups + 1]


def number_members(groups: Groups, labels: Array) -> None:
    _number_members(*groups, labels)


@entry
def _number_members(members: Array, starts: Array, labels: Array) -> None:
    """No group is empty."""
    labels[:] = MISSING
    group = 0
    for place, row in enumerate(members):
        group += place == starts[np.uint64(group + 1)]
        labels[np.uint64(row)] = group
