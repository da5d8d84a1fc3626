"""Checking indices, and sorting rows by them."""

import numpy as np

from companionforge_rewrite.kernels.backend import NO_FAULT
from companionforge_rewrite.kernels.cpu.jit import Array, entry


def wrap_indices(indices: Array, length: int) -> tuple[Array, int]:
    wrapped = np.empty(len(indices), np.int64)
    if _wrap(indices, length, wrapped):
        return wrapped, NO_FAULT
    return wrapped, int(np.argmax(wrapped.view(np.uint64) >= length))


@entry
def _wrap(indices: Array, length: int, wrapped: Array) -> bool:
    inside = True
    for row in range(len(indices)):
        wrapped[row] = indices[row] + (length if indices[row] < 0 else 0)
        inside &= bool(np.uint64(wrapped[row]) < np.uint64(length))
    return inside


@entry
def sort_by_label(labels: Array, count: int) -> tuple[Array, Array]:
    """A stable counting sort of labels below `count`.

    Return the rows, label after label, and where in that list each label starts and the last ends.
    """
    starts = np.zeros(count + 2, np.int64)
    for label in labels:
        starts[np.uint64(label + 2)] += 1
    for label in range(count):
        starts[label + 2] += starts[label + 1]
    # Each label's cursor lies one place on, so it comes to rest as the start of the next.
    order = np.empty(len(labels), np.int64)
    for row, label in enumerate(labels):
        cursor = np.uint64(label + 1)
        order[np.uint64(starts[cursor])] = row
        starts[cursor] += 1
    return order, starts[:-1]
