"""SparseConv3D: each form's way to its neighbours, and its refusals."""

import functools

import numpy as np

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.conv_blocks import (
    convolve_indexed,
    convolve_keyed,
    pack_weights,
)
from companionforge_rewrite.kernels.groups import first_equal_rows
from companionforge_rewrite.kernels.halves import widen
from companionforge_rewrite.kernels.jit import NO_FAULT, Array
from companionforge_rewrite.kernels.keys import box_keys, first_outside, grid_keys, wrapped_keys
from companionforge_rewrite.kernels.pages import MAX_ROWS, MISSING

_Triple = tuple[int, ...]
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


def keyed(
    call: Call,
    features: Array,
    weight: Array,
    bias: Array,
    cells: Array,
    queries: Array,
    steps: Array,
    grid: Array,
) -> None:
    max_rows = call.attributes["max_rows"]
    if max_rows is not None and len(features) > max_rows:
        raise InputError(f"there are {len(features)} rows, more than max_rows={max_rows}")
    keys, size = grid_keys(cells, grid)
    if size is not None and call.attributes["outside"] == "wrap":
        keys = wrapped_keys(keys, queries, steps, size)
    layer = _layer(call, features, bias, len(queries))
    unsigned = keys.view(np.uint64), queries.view(np.uint64), steps.view(np.uint64)
    if (row := convolve_keyed(call.threads, layer, *unsigned)) != NO_FAULT:
        raise _repeated("key", keys, row)


def coordinate(call: Call, features: Array, weight: Array, bias: Array, coords: Array) -> None:
    attributes = call.attributes
    lower, upper = attributes["lower"], attributes["upper"]
    if lower is not None and (row := first_outside(coords, lower, upper)) != NO_FAULT:
        raise InputError(
            f"row {row} of coords is {coords[row].tolist()}, outside the grid from "
            f"lower={list(lower)} to upper={list(upper)}"
        )
    offsets, columns = _tap_offsets(
        weight.shape[1:4], attributes["dilation"], attributes["padding"], attributes["batch_column"]
    )
    layer = _layer(call, features, bias, len(coords))
    keys, steps = np.empty(len(coords), np.uint64), np.empty(len(offsets), np.uint64)
    if not box_keys(coords, offsets, columns, keys, steps):
        convolve_indexed(call.threads, layer, _scattered_table(coords, offsets), 0, len(coords))
    elif (row := convolve_keyed(call.threads, layer, keys, keys, steps)) != NO_FAULT:
        raise _repeated("voxel", coords, row)


def _layer(call: Call, features: Array, bias: Array, rows: int) -> tuple[Array, ...]:
    """The fields of a `Layer`. Numba takes a plain tuple from Python faster."""
    if len(features) > MAX_ROWS:
        raise InputError(f"there are {len(features)} rows, and the kernel takes {MAX_ROWS}")
    return (
        widen(features, call.threads),
        call.prepare(pack_weights, _WEIGHT_INPUT),
        widen(bias, call.threads),
        call.float32_output(0, (rows, len(bias))),
    )


@functools.lru_cache
def _tap_offsets(
    kernel: _Triple, dilation: _Triple, padding: _Triple | None, batch_column: int
) -> tuple[Array, Array]:
    """What each tap adds to a row of coords, and the columns from the fastest to the slowest."""
    before = np.array(kernel) // 2 * dilation if padding is None else padding
    offsets = np.argwhere(np.ones(kernel)) * dilation - before
    if batch_column < 0:
        return np.ascontiguousarray(offsets), np.array([2, 1, 0])
    columns = [*(column for column in (3, 2, 1, 0) if column != batch_column), batch_column]
    return np.ascontiguousarray(np.insert(offsets, batch_column, 0, axis=1)), np.array(columns)


def _scattered_table(coords: Array, offsets: Array) -> Array:
    """The neighbours of voxels that lie too far apart for any 64-bit key."""
    coords, rows = coords.astype(np.int64), len(coords)
    repeats = np.flatnonzero(first_equal_rows(coords) != np.arange(rows))
    if len(repeats):
        raise _repeated("voxel", coords, int(repeats[0]))
    table = np.empty((rows, len(offsets)), np.int32)
    for tap, offset in enumerate(offsets):
        moved = coords + offset
        found = first_equal_rows(np.concatenate([coords, moved]))[rows:]
        overflowed = ((moved < coords) != (offset < 0)).any(axis=1)
        table[:, tap] = np.where((found < rows) & ~overflowed, found, MISSING)
    return table


def _repeated(noun: str, values: Array, row: int) -> InputError:
    first = (values[:row] == values[row]).reshape(row, -1).all(axis=1).argmax()
    return InputError(f"row {row} repeats the {noun} {values[row].tolist()} of row {first}")
