"""Attributes that go by axis, as rows of coords, and the sites of a strided kernel."""

import functools
from typing import Any

import numpy as np

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.backend import Groups, Table, Tensor, Triple
from companionforge_rewrite.kernels.call import Call

NO_SHIFT = (0, 0, 0)


@functools.lru_cache
def as_columns(triples: tuple[int, ...], batch_column: int, batch_value: int = 0) -> Table:
    """One triple after another, as rows of coords."""
    rows = np.array(triples, np.int64).reshape(-1, 3)
    return rows if batch_column < 0 else np.insert(rows, batch_column, batch_value, axis=1)


@functools.lru_cache
def tap_offsets(
    kernel: Triple, dilation: Triple, padding: Triple | None, batch_column: int
) -> Table:
    """What each tap adds to a row of coords."""
    offsets = np.argwhere(np.ones(kernel)) * dilation - _padding(kernel, dilation, padding)
    return as_columns(tuple(offsets.flat), batch_column)


def _padding(kernel: Triple, dilation: Triple, padding: Triple | None) -> Triple:
    return padding or tuple(k // 2 * d for k, d in zip(kernel, dilation, strict=True))


def active_sites(
    call: Call[Any], coords: Tensor, kernel: Triple, out_shape: Tensor
) -> tuple[Tensor, Tensor, Groups]:
    """The sorted sites at which some tap finds a voxel, the rows found, and each site's share."""
    attributes, backend = call.attributes, call.backend
    stride, dilation = attributes["stride"], attributes["dilation"]
    padding = _padding(kernel, dilation, attributes["padding"])
    geometry = tuple(kernel), stride, dilation, padding, tuple(out_shape.tolist())
    sites, rows = backend.reached_sites(coords, attributes["batch_column"], geometry)
    if attributes["batch_limits"] and (column := attributes["batch_column"]) >= 0:
        _check_items(call, sites[:, column], rows)
    sites, groups = backend.sorted_groups(sites, attributes["sort_order"])
    return sites, rows, groups


def _check_items(call: Call[Any], items: Tensor, rows: Tensor) -> None:
    least, greatest = call.attributes["batch_limits"]
    if len(items) and not least <= int(items.min()) <= int(items.max()) <= greatest:
        place = call.backend.arrays.where((items < least) | (items > greatest))[0][0]
        raise InputError(
            f"row {int(rows[place])} of coords has batch item {int(items[place])}, outside "
            f"batch_limits={[least, greatest]}"
        )
