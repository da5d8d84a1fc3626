"""SparseConv3D: each form's way to its neighbours, and its refusals."""

import functools
import math

import numpy as np

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.conv_blocks import (
    convolve_indexed,
    convolve_keyed,
    convolve_pairs,
    pack_weights,
)
from companionforge_rewrite.kernels.halves import widen
from companionforge_rewrite.kernels.indices import checked
from companionforge_rewrite.kernels.jit import NO_FAULT, Array
from companionforge_rewrite.kernels.keys import NO_GRID
from companionforge_rewrite.kernels.neighbours import (
    OWN_KEY,
    Neighbours,
    Search,
    as_table,
    by_coords,
    by_keys,
)
from companionforge_rewrite.kernels.pages import MISSING
from companionforge_rewrite.kernels.sites import active_sites, padding_of
from companionforge_rewrite.kernels.voxels import Triple, as_columns, check_limits

_WEIGHT_INPUT = 1


def indexed(call: Call, features: Array, weight: Array, bias: Array, neighbours: Array) -> None:
    zero_row = call.attributes["zero_row"]
    length = len(features) + (zero_row != "none")
    layer = _layer(call, features, bias, len(neighbours))
    row = convolve_indexed(call.threads, layer, neighbours, int(zero_row == "first"), length)
    if row != NO_FAULT:
        least, greatest = neighbours[row].min(), neighbours[row].max()
        index = greatest if greatest >= length else least
        raise InputError(f"row {row} of neighbours has index {index}, but there are {length} rows")


def pairs(
    call: Call,
    features: Array,
    weight: Array,
    bias: Array,
    sources: Array,
    taps: Array,
    targets: Array,
    out_rows: Array,
) -> None:
    layer, tap_count = _layer(call, features, bias, int(out_rows)), math.prod(weight.shape[1:4])
    sources = checked("sources", sources, len(features))
    taps = checked("taps", taps, tap_count, "taps")
    targets = checked("targets", targets, int(out_rows))
    convolve_pairs(call.threads, layer, sources, taps, targets, tap_count)


def keyed(call: Call, features: Array, weight: Array, bias: Array, *key_inputs: Array) -> None:
    _convolve(call, features, bias, by_keys(call.attributes, *key_inputs))


def searched(
    call: Call,
    features: Array,
    weight: Array,
    bias: Array,
    keys: Array,
    queries: Array,
    wanted: Array,
) -> None:
    search = by_keys(call.attributes, keys[:, None], queries.ravel(), OWN_KEY, NO_GRID)
    table = as_table(search, call.threads).reshape(queries.shape)
    np.putmask(table, wanted == 0, MISSING)
    _convolve(call, features, bias, table)


def coordinate(call: Call, features: Array, weight: Array, bias: Array, coords: Array) -> None:
    check_limits("coords", coords, call.attributes)
    neighbours = by_coords(coords, coords, _offsets(call, weight), call.attributes["batch_column"])
    _convolve(call, features, bias, neighbours)


def strided(
    call: Call, features: Array, weight: Array, bias: Array, coords: Array, out_shape: Array
) -> None:
    sites = active_sites(coords, weight.shape[1:4], out_shape, call.attributes).coords
    origins, batch_column = sites * _stride(call), call.attributes["batch_column"]
    _convolve(
        call, features, bias, by_coords(coords, origins, _offsets(call, weight), batch_column)
    )
    call.output(1, sites.shape)[:] = sites
    call.count(2, len(sites))


def inverse(
    call: Call, features: Array, weight: Array, bias: Array, coords: Array, fine_coords: Array
) -> None:
    check_limits("fine_coords", fine_coords, call.attributes)
    stride, batch_column = _stride(call), call.attributes["batch_column"]
    corners = coords * stride
    if coords.dtype == np.int64 and (overflowed := corners // stride != coords).any():
        row = overflowed.any(axis=1).argmax()
        raise InputError(f"row {row} of coords is {coords[row].tolist()}: its stride overflows")
    neighbours = by_coords(corners, fine_coords, -_offsets(call, weight), batch_column, coords)
    _convolve(call, features, bias, neighbours)


def _convolve(call: Call, features: Array, bias: Array, neighbours: Neighbours) -> None:
    if isinstance(neighbours, Search):
        layer = _layer(call, features, bias, len(neighbours.queries))
        neighbours.refuse_repeat(convolve_keyed(call.threads, layer, *neighbours[:3]))
    else:
        layer = _layer(call, features, bias, len(neighbours))
        convolve_indexed(call.threads, layer, neighbours, 0, len(features))


def _layer(call: Call, features: Array, bias: Array, rows: int) -> tuple[Array, ...]:
    """The fields of a `Layer`. Numba takes a plain tuple from Python faster."""
    return (
        widen(features, call.threads),
        call.prepare(pack_weights, _WEIGHT_INPUT),
        widen(bias, call.threads),
        call.float32_output(0, (rows, len(bias))),
    )


def _stride(call: Call) -> Array:
    return as_columns(call.attributes["stride"], call.attributes["batch_column"], 1)


def _offsets(call: Call, weight: Array) -> Array:
    attributes = call.attributes
    return _tap_offsets(
        weight.shape[1:4], attributes["dilation"], attributes["padding"], attributes["batch_column"]
    )


@functools.lru_cache
def _tap_offsets(
    kernel: Triple, dilation: Triple, padding: Triple | None, batch_column: int
) -> Array:
    """What each tap adds to a row of coords."""
    offsets = np.argwhere(np.ones(kernel)) * dilation - padding_of(kernel, dilation, padding)
    return as_columns(tuple(offsets.flat), batch_column)
