"""SparseSubdivide: a task takes a block of parents, and is told where their children start."""

import functools
import math
from typing import NamedTuple

import numpy as np

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.jit import NO_FAULT, Array, entry, native
from companionforge_rewrite.kernels.parallel import Threads, block_range, parallel_for
from companionforge_rewrite.kernels.rows import as_bytes, copy_row, rows_per_task
from companionforge_rewrite.kernels.simd import ceil_div
from companionforge_rewrite.kernels.voxels import Triple, as_columns

_MAX_CHILDREN = 64**3


def coordinate(call: Call, features: Array, coords: Array) -> None:
    offsets = _offsets(call)
    size = rows_per_task(features, len(offsets))
    total = len(coords) * len(offsets)
    starts = np.arange(0, total, size * len(offsets))
    _subdivide(call, features, coords, None, size, starts, total)


def masked(call: Call, features: Array, coords: Array, keep: Array) -> None:
    size = rows_per_task(features, keep.shape[1])
    starts = _count_kept(keep.ravel(), size * keep.shape[1])
    _subdivide(call, features, coords, keep, size, starts[:-1], int(starts[-1]))
    call.count(2, starts[-1])


def _offsets(call: Call) -> Array:
    attributes = call.attributes
    children = attributes["children"] or _all_children(attributes["factor"])
    return as_columns(children, attributes["batch_column"])


@functools.lru_cache
def _all_children(factor: Triple) -> tuple[int, ...]:
    if math.prod(factor) > _MAX_CHILDREN:
        raise InputError(f"factor={list(factor)} gives a voxel more than {_MAX_CHILDREN} children")
    return tuple(np.argwhere(np.ones(factor)).ravel().tolist())


class _Family(NamedTuple):
    features: Array  # as bytes
    coords: Array
    factors: Array  # for each column
    offsets: Array  # for each child and column
    output: Array  # as bytes
    out_coords: Array


def _subdivide(
    call: Call,
    features: Array,
    coords: Array,
    keep: Array | None,
    size: int,
    starts: Array,
    total: int,
) -> None:
    family = (
        as_bytes(features),
        coords,
        as_columns(call.attributes["factor"], call.attributes["batch_column"], 1)[0],
        _offsets(call),
        as_bytes(call.output(0, (total, features.shape[1]))),
        call.output(1, (total, coords.shape[1])),
    )
    _split_blocks(call.threads, family, keep, size, starts)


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
