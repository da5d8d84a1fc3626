"""MeshTopologyExtract's dual grid: each form's way to its rings."""

import functools
from typing import Any

import numpy as np

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.backend import NO_FAULT, Table, Tensor
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.forms.checks import check_limits
from companionforge_rewrite.kernels.forms.geometry import as_columns
from companionforge_rewrite.kernels.forms.lookups import as_table, by_coords, by_keys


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
    indexed(call, flags, as_table(call, by_keys(call, cells, queries, steps, grid, flags)))


def coordinate(call: Call[Any], flags: Tensor, coords: Tensor) -> None:
    check_limits(call, "coords", coords)
    rings = as_columns(call.attributes["rings"], call.attributes["batch_column"])
    indexed(call, flags, as_table(call, by_coords(call, coords, coords, rings)))


@functools.lru_cache
def _splits(places: tuple[int, ...], count: int) -> Table:
    return np.array(places, np.int64).reshape(count, -1)
