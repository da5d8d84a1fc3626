"""Grouping the equal rows of an integer matrix, by hashing."""

from typing import Any

import numpy as np

from companionforge_rewrite.kernels.cpu.jit import Array, entry, inline, native

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


@inline
def scramble(key: Any) -> Any:
    """A hash whose low bits depend on all of `key`, whatever strides it was packed with."""
    key = key * _GOLDEN_RATIO
    key = (key ^ key >> _HALF) * _GOLDEN_RATIO
    return key ^ key >> _HALF


@native
def empty_slots(entries: int) -> Array:
    """A hash table whose size is a power of two, and so roomy that few probes collide."""
    size = 1
    while size <= 4 * entries:
        size *= 2
    return np.zeros(size, np.uint32)


@inline
def equal_rows(digits: Array, first: int, second: int) -> bool:
    difference = 0
    for column in range(digits.shape[1]):
        difference |= digits[np.uint64(first), column] ^ digits[np.uint64(second), column]
    return difference == 0


@entry
def first_equal_rows(digits: Array) -> Array:
    slots = empty_slots(len(digits))  # one more than a row
    mask = len(slots) - 1
    firsts = np.empty(len(digits), np.int64)
    for row in range(len(digits)):
        digest = np.uint64(0)
        for column in range(digits.shape[1]):
            digest = scramble(digest + np.uint64(digits[row, column]))
        slot = np.int64(digest) & mask
        while slots[slot] and not equal_rows(digits, slots[slot] - 1, row):
            slot = (slot + 1) & mask
        if not slots[slot]:
            slots[slot] = row + 1
        firsts[row] = slots[slot] - 1
    return firsts
