"""SparseSubdivide: a task takes a block of parents, and is told where their children start."""

from typing import NamedTuple

import numpy as np

from companionforge_rewrite.kernels.backend import NO_FAULT
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.cpu.jit import Array, entry, native
from companionforge_rewrite.kernels.cpu.parallel import Threads, block_range, parallel_for
from companionforge_rewrite.kernels.cpu.rows import as_bytes, copy_row, rows_per_task
from companionforge_rewrite.kernels.cpu.simd import ceil_div


class _Family(NamedTuple):
    features: Array  # as bytes
    coords: Array
    factors: Array  # for each column
    offsets: Array  # for each child and column
    output: Array  # as bytes
    out_coords: Array


def subdivide(call: Call[Threads], keep: Array | None, factors: Array, offsets: Array) -> int:
    features, coords = call.inputs[:2]
    size = rows_per_task(features, len(offsets))
    if keep is None:
        total = len(coords) * len(offsets)
        starts = np.arange(0, total, size * len(offsets))
    else:
        starts = _count_kept(keep.ravel(), size * len(offsets))
        starts, total = starts[:-1], int(starts[-1])
    output = as_bytes(call.output(0, (total, features.shape[1])))
    out_coords = call.output(1, (total, coords.shape[1]))
    family = as_bytes(features), coords, factors, offsets, output, out_coords
    _split_blocks(call.context, family, keep, size, starts)
    return total


@entry
def _count_kept(keep: Array, size: int) -> Array:
    """How many are kept before each block of `size`, and in all."""
    starts = np.zeros(ceil_div(len(keep), size) + 1, np.int64)
    for block in range(len(starts) - 1):
        marks, kept = keep[block * size : (block + 1) * size], 0
        for i in range(len(marks)):
            kept += marks[i] != 0
        starts[block + 1] = starts[block] + kept
    return starts


@native
def _split_block(block: int, family: _Family, keep: Array | None, size: int, starts: Array) -> int:
    features, coords, factors, offsets, output, out_coords = family
    place, kept = np.uint64(starts[block]), np.empty(len(offsets), np.uint64)
    for parent in block_range(block, size, len(coords)):
        count = 0
        for child in range(len(offsets)):
            kept[np.uint64(count)] = child
            count += 1 if keep is None else keep[parent, child] != 0
        for i in range(count):
            copy_row(features, parent, output, place)
            for column in range(len(factors)):
                corner = np.uint64(coords[parent, column]) * np.uint64(factors[column])
                out_coords[place, column] = corner + np.uint64(offsets[kept[i], column])
            place += np.uint64(1)
    return NO_FAULT


@entry
def _split_blocks(
    threads: Threads, family: tuple[Array, ...], keep: Array | None, size: int, starts: Array
) -> None:
    parallel_for(threads, _split_block, len(starts), (_Family(*family), keep, size, starts))
