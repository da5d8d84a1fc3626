"""Where a voxel's children lie, and whose children their neighbours are."""

import functools
import math
from typing import Any

import numpy as np

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.backend import MISSING, Family, Table, Triple
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.forms.geometry import as_columns

_MAX_CHILDREN = 64**3
_MAX_FAMILY_TAPS = 2**20


def child_offsets(call: Call[Any]) -> tuple[Table, Table]:
    """The factor on each column of coords, and what each child then adds to them."""
    factor, batch_column = call.attributes["factor"], call.attributes["batch_column"]
    children = call.attributes["children"] or _all_children(factor)
    return as_columns(factor, batch_column, 1)[0], as_columns(children, batch_column)


@functools.lru_cache
def _all_children(factor: Triple) -> tuple[int, ...]:
    if math.prod(factor) > _MAX_CHILDREN:
        raise InputError(f"factor={list(factor)} gives a voxel more than {_MAX_CHILDREN} children")
    return tuple(np.argwhere(np.ones(factor)).ravel().tolist())


def family_of(factors: Table, children: Table, taps: Table) -> tuple[Table, Family]:
    """The offsets at which to search round each parent, and how children use what that finds."""
    if len(children) * len(taps) > _MAX_FAMILY_TAPS:
        raise InputError(f"a voxel's children have more than {_MAX_FAMILY_TAPS} taps in all")
    return _family_of(factors.tobytes(), children.tobytes(), taps.tobytes())


@functools.lru_cache
def _family_of(*tables: bytes) -> tuple[Table, Family]:
    factors, *rows = (np.frombuffer(table, np.int64) for table in tables)
    children, taps = (offsets.reshape(-1, len(factors)) for offsets in rows)
    moves, places = np.divmod(children[:, None] + taps, factors)
    offsets, met = np.unique(moves.reshape(-1, len(factors)), axis=0, return_inverse=True)
    by_child = [np.unique(row, return_inverse=True) for row in met.reshape(moves.shape[:2])]
    columns = np.full((len(children), max(len(needed) for needed, _ in by_child)), MISSING)
    for row, (needed, _) in zip(columns, by_child, strict=True):
        row[: len(needed)] = needed
    numbers = np.empty(factors, np.int64)
    numbers[*children.T] = np.arange(len(children))
    siblings = np.ascontiguousarray(numbers[*np.moveaxis(places, 2, 0)])
    return offsets, Family(columns, np.stack([slots for _, slots in by_child]), siblings)
