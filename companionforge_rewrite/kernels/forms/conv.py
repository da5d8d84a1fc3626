"""SparseConv3D: each form's way to its neighbours."""

import math
from typing import Any

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.backend import MISSING, NO_FAULT, Search, Table, Tensor
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.forms.checks import check_limits, checked
from companionforge_rewrite.kernels.forms.families import child_offsets, family_of
from companionforge_rewrite.kernels.forms.geometry import active_sites, as_columns, tap_offsets
from companionforge_rewrite.kernels.forms.lookups import (
    OWN_KEY,
    as_table,
    by_coords,
    by_keys,
    check_reach,
    empty_table,
    refuse_repeated_key,
)


def indexed(call: Call[Any], features: Tensor, weight: Tensor, bias: Tensor, table: Tensor) -> None:
    zero_row = call.attributes["zero_row"]
    length = len(features) + (zero_row != "none")
    row = call.backend.convolve_table(call, table, int(zero_row == "first"), length)
    if row != NO_FAULT:
        entries = table[row].tolist()
        index = max(entries) if max(entries) >= length else min(entries)
        raise InputError(f"row {row} of neighbours has index {index}, but there are {length} rows")


def pairs(call: Call[Any], features: Tensor, weight: Tensor, bias: Tensor, *lists: Tensor) -> None:
    (sources, taps, targets), out_rows = lists[:3], int(lists[3])
    call.check_size((out_rows, len(bias)))
    sources = checked(call, "sources", sources, len(features))
    taps = checked(call, "taps", taps, math.prod(weight.shape[1:4]), "taps")
    targets = checked(call, "targets", targets, out_rows)
    call.backend.convolve_pairs(call, sources, taps, targets, out_rows)


def keyed(call: Call[Any], features: Tensor, weight: Tensor, bias: Tensor, *keys: Tensor) -> None:
    _convolve(call, by_keys(call, *keys))


def searched(
    call: Call[Any], features: Tensor, weight: Tensor, bias: Tensor, *lookup: Tensor
) -> None:
    keys, queries, wanted = lookup
    check_reach(call, len(keys))
    found = as_table(call, Search(keys, queries.ravel(), call.constant(OWN_KEY)))
    table = call.backend.arrays.where(wanted == 0, MISSING, found.reshape(queries.shape))
    if call.attributes["keep_neighbours"]:
        call.output(1, table.shape)[:] = table
    call.backend.convolve_table(call, table, 0, len(features))


def coordinate(
    call: Call[Any], features: Tensor, weight: Tensor, bias: Tensor, coords: Tensor
) -> None:
    check_limits(call, "coords", coords)
    _convolve(call, by_coords(call, coords, coords, _offsets(call, weight)))


def subdivided(
    call: Call[Any], features: Tensor, weight: Tensor, bias: Tensor, coords: Tensor
) -> None:
    backend, (factors, children) = call.backend, child_offsets(call)
    check_limits(call, "coords", coords)
    parents, row = backend.parents_of(coords, call.constant(factors), call.constant(children))
    if row != NO_FAULT:
        raise InputError(
            f"row {row} of coords is {coords[row].tolist()}, which is not child "
            f"{row % len(children)} of the same voxel as the rows before it"
        )
    offsets, family = family_of(factors, children, _offsets(call, weight))
    search = by_coords(call, parents, parents, offsets)
    table = empty_table(call, search)
    if (repeat := backend.find(call, search, table)) != NO_FAULT:
        refuse_repeated_key(call, coords, repeat * len(children))
    if call.attributes["reads"] == "parents":
        backend.convolve_parents(call, table, family)
    else:
        backend.convolve_children(call, table, family)


def strided(
    call: Call[Any], features: Tensor, weight: Tensor, bias: Tensor, coords: Tensor, shape: Tensor
) -> None:
    sites, _, _ = active_sites(call, coords, weight.shape[1:4], shape)
    _convolve(call, by_coords(call, coords, sites * _stride(call), _offsets(call, weight)))
    call.output(1, sites.shape)[:] = sites
    call.count(2, len(sites))


def inverse(
    call: Call[Any], features: Tensor, weight: Tensor, bias: Tensor, coords: Tensor, fine: Tensor
) -> None:
    check_limits(call, "fine_coords", fine)
    stride = _stride(call)
    corners = coords * stride
    if coords.dtype == corners.dtype and (overflowed := corners // stride != coords).any():
        row = call.backend.on_host(overflowed).any(axis=1).argmax()
        raise InputError(f"row {row} of coords is {coords[row].tolist()}: its stride overflows")
    _convolve(call, by_coords(call, corners, fine, -_offsets(call, weight)), coords)


def _convolve(call: Call[Any], search: Search, as_given: Tensor | None = None) -> None:
    """`as_given` is the input that the keys were made from, if an error should quote that."""
    is_kept, shape = (
        call.attributes.get("keep_neighbours"),
        (len(search.queries), len(search.steps)),
    )
    repeat = call.backend.convolve_search(call, search, call.output(1, shape) if is_kept else None)
    refuse_repeated_key(call, search.keys if as_given is None else as_given, repeat)


def _stride(call: Call[Any]) -> Tensor:
    return call.constant(as_columns(call.attributes["stride"], call.attributes["batch_column"], 1))


def _offsets(call: Call[Any], weight: Tensor) -> Table:
    attributes = call.attributes
    return tap_offsets(
        weight.shape[1:4], attributes["dilation"], attributes["padding"], attributes["batch_column"]
    )
