"""MeshTopologyExtract's dual grid: each form's way to its rings."""

import functools
from typing import Any

import numpy as np

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.backend import NO_FAULT, Search, Table, Tensor
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.forms.geometry import as_columns
from companionforge_rewrite.kernels.forms.lookups import (
    by_coords,
    by_keys,
    empty_table,
    look_up,
    settle_repeats,
)
from companionforge_rewrite.kernels.forms.strays import by_wrapping, has_strays
from companionforge_rewrite.registry.mesh import RING


def indexed(call: Call[Any], flags: Tensor, neighbours: Tensor) -> None:
    splits = call.constant(_splits(call.attributes["splits"], call.attributes["split_count"]))
    row = call.backend.make_quads(call, neighbours, splits, call.attributes["order"] == "edge")
    if row != NO_FAULT:
        raise InputError(
            f"row {row} of flags is {flags[row].tolist()}, but flags run from 0 to "
            f"split_count={len(splits)}"
        )


def keyed(call: Call[Any], flags: Tensor, *lookup: Tensor) -> None:
    cells, queries, steps, grid = lookup
    _search(call, flags, by_keys(call, cells, queries, steps, grid, flags))


def coordinate(call: Call[Any], flags: Tensor, coords: Tensor) -> None:
    rings = as_columns(call.attributes["rings"], call.attributes["batch_column"])
    any_stray = has_strays(call, "coords", coords)
    search = (by_wrapping if any_stray else by_coords)(call, coords, coords, rings)
    _search(call, flags, search, any_stray)


def _search(call: Call[Any], flags: Tensor, search: Search, any_stray: bool = False) -> None:
    table = empty_table(call, search)
    has_repeats = look_up(call, search, table)
    table = table.reshape(len(flags), flags.shape[1] * RING)
    if has_repeats or any_stray:
        is_found = (table >= 0).reshape(*flags.shape, RING)
        is_read = is_found & (is_found.all(2) & (flags != 0))[:, :, None]
        settle_repeats(call, search.keys, flags, table, is_read.reshape(table.shape))
    indexed(call, flags, table)


@functools.lru_cache
def _splits(places: tuple[int, ...], count: int) -> Table:
    return np.array(places, np.int64).reshape(count, -1)
