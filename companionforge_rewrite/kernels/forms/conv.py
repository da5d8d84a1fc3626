"""SparseConv3D: each form's way to its neighbours."""

import math
from dataclasses import replace
from typing import Any

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.backend import MISSING, NO_FAULT, Search, Table, Tensor
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.forms.checks import check_limits, checked
from companionforge_rewrite.kernels.forms.families import child_offsets, family_of
from companionforge_rewrite.kernels.forms.geometry import active_sites, as_columns, tap_offsets
from companionforge_rewrite.kernels.forms.lookups import (
    OWN_KEY,
    by_coords,
    by_keys,
    check_reach,
    empty_table,
    find_winners,
    look_up,
    settle_repeats,
)
from companionforge_rewrite.kernels.forms.repeats import (
    check_equal,
    summed,
    with_inputs,
)
from companionforge_rewrite.kernels.forms.strays import by_wrapping, has_strays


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
    search = Search(keys, queries.ravel(), call.constant(OWN_KEY))
    found = empty_table(call, search)
    may_repeat = look_up(call, search, found)
    table = call.backend.arrays.where(wanted == 0, MISSING, found.reshape(queries.shape))
    _convolve_found(call, keys, table, may_repeat)


def coordinate(
    call: Call[Any], features: Tensor, weight: Tensor, bias: Tensor, coords: Tensor
) -> None:
    _convolve_at(call, coords, coords, has_strays(call, "coords", coords))


def subdivided(
    call: Call[Any], features: Tensor, weight: Tensor, bias: Tensor, coords: Tensor
) -> None:
    backend, (factors, children) = call.backend, child_offsets(call)
    any_stray = has_strays(call, "coords", coords)
    parents, row = backend.parents_of(coords, call.constant(factors), call.constant(children))
    if row != NO_FAULT:
        raise InputError(
            f"row {row} of coords is {coords[row].tolist()}, which is not child "
            f"{row % len(children)} of the same voxel as the rows before it"
        )
    if any_stray:
        _child_by_child(call, features, weight, bias, coords)
        return
    offsets, family = family_of(factors, children, _offsets(call, weight))
    search, repeats = by_coords(call, parents, parents, offsets), call.attributes["repeats"]
    table = empty_table(call, search)
    if find_winners(call, search, table) != NO_FAULT:
        if repeats in ("error", "sum") or call.attributes["own_taps"]:
            _child_by_child(call, features, weight, bias, coords)
            return
        if repeats == "equal":
            check_equal(call, "parent voxel", parents, features, table)
    if call.attributes["reads"] == "parents":
        backend.convolve_parents(call, table, family)
    else:
        backend.convolve_children(call, table, family)


def _child_by_child(
    call: Call[Any], features: Tensor, weight: Tensor, bias: Tensor, coords: Tensor
) -> None:
    """A subdivided convolution as the coordinate form has it."""
    children = call.backend.arrays.arange(len(coords), device=coords.device)
    copies = features[children // (len(coords) // len(features))]
    # What is kept of the weight may be its summed taps.
    coordinate(replace(with_inputs(call, copies), _prepared={}), copies, weight, bias, coords)


def strided(
    call: Call[Any], features: Tensor, weight: Tensor, bias: Tensor, coords: Tensor, shape: Tensor
) -> None:
    any_stray = has_strays(call, "coords", coords)
    sites, _, _ = active_sites(call, coords, weight.shape[1:4], shape)
    _convolve_at(call, coords, sites * _stride(call), any_stray)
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


def _convolve_at(call: Call[Any], coords: Tensor, origins: Tensor, any_stray: bool) -> None:
    offsets = _offsets(call, call.inputs[1])
    if not any_stray:
        _convolve(call, by_coords(call, coords, origins, offsets))
        return
    search = by_wrapping(call, coords, origins, offsets)
    table = empty_table(call, search)
    look_up(call, search, table)
    _convolve_found(call, search.keys, table.reshape(len(origins), len(offsets)), may_repeat=True)


def _convolve(call: Call[Any], search: Search, as_given: Tensor | None = None) -> None:
    """`as_given` is the input that the keys were made from, if an error should quote that."""
    shape, keys = (len(search.queries), len(search.steps)), search.keys
    kept = call.output(1, shape) if call.attributes.get("keep_neighbours") else None
    if call.backend.convolve_search(call, search, kept) != NO_FAULT:
        table = empty_table(call, search)
        look_up(call, search, table, as_given)
        _convolve_found(call, keys if as_given is None else as_given, table, may_repeat=True)


def _convolve_found(call: Call[Any], keys: Tensor, table: Tensor, may_repeat: bool) -> None:
    features = call.inputs[0]
    if may_repeat:
        settle_repeats(call, keys, features, table)
    if call.attributes.get("keep_neighbours"):
        call.output(1, table.shape)[:] = table
    if may_repeat and call.attributes["repeats"] == "sum":
        sums, own_taps = summed(call, keys), call.attributes.get("own_taps") or ()
        if own_taps:  # these read the rows as they were given
            sums = call.backend.arrays.concatenate([sums, sums])
            sums[len(features) :] = features
            table[:, list(own_taps)] += len(features)
        call = with_inputs(call, sums)
    call.backend.convolve_table(call, table, 0, len(call.inputs[0]))


def _stride(call: Call[Any]) -> Tensor:
    return call.constant(as_columns(call.attributes["stride"], call.attributes["batch_column"], 1))


def _offsets(call: Call[Any], weight: Tensor) -> Table:
    attributes = call.attributes
    return tap_offsets(
        weight.shape[1:4], attributes["dilation"], attributes["padding"], attributes["batch_column"]
    )
