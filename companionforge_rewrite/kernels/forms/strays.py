"""Voxels below the original's grid, as where input is padded with rows of -1."""

from typing import Any

import numpy as np

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.backend import NO_FAULT, Search, Table, Tensor
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.forms.checks import check_limits
from companionforge_rewrite.kernels.forms.lookups import OWN_KEY, by_coords

_NO_KEY = -(2**63)


def has_strays(call: Call[Any], name: str, coords: Tensor) -> bool:
    """Whether some voxel is outside the grid. It is refused, unless `least` allows for it."""
    least, lower, upper = (call.attributes[limit] for limit in ("least", "lower", "upper"))
    if lower is None or call.backend.first_outside(coords, lower, upper) == NO_FAULT:
        return False
    check_limits(call, name, coords, least)
    return True


def by_wrapping(call: Call[Any], coords: Tensor, origins: Tensor, offsets: Table) -> Search:
    """As `by_coords`, with strays where the original puts them. Each tap may get its own query."""
    arrays, attributes = call.backend.arrays, call.attributes
    lower, upper = call.constant(np.array([attributes["lower"], attributes["upper"]]))
    if attributes["key_digits"] is None:
        coords, origins = (arrays.where(x < lower, x - lower + upper, x) for x in (coords, origins))
        return by_coords(call, coords, origins, offsets)
    keys, has_cell = _keys(call, coords, np.zeros((1, coords.shape[1]), np.int64))
    if not has_cell.all():
        row = int(arrays.where(~has_cell)[0][0])
        raise InputError(f"row {row} of coords is {coords[row].tolist()}, outside the grid")
    queries, is_wanted = _keys(call, origins, offsets, attributes["clamp_queries"])
    for column in attributes["checked_columns"] or ():
        reached = origins[:, column, None] + call.constant(offsets[:, column])
        is_wanted &= (reached >= lower[column]) & (reached < upper[column])
    queries = arrays.where(is_wanted, queries, _NO_KEY)
    return Search(keys.ravel(), queries.ravel(), call.constant(OWN_KEY))


def _keys(
    call: Call[Any], origins: Tensor, offsets: Table, clamps: bool = False
) -> tuple[Tensor, Tensor]:
    """The original's key for each origin and offset, and whether its grid has such a cell."""
    arrays, shape = call.backend.arrays, (len(origins), len(offsets))
    keys = arrays.zeros(shape, dtype=arrays.int64, device=origins.device)
    has_cell = keys == 0
    for numbers in np.reshape(call.attributes["key_digits"], (-1, origins.shape[1] + 2)):
        strides, (constant, size) = numbers[:-2], numbers[-2:].tolist()
        starts = (origins * call.constant(strides)).sum(1)
        digit = starts[:, None] + call.constant(offsets @ strides + constant)
        if size:
            digit = arrays.where(digit < 0, 0 if clamps else digit + size, digit)
            has_cell &= (digit >= 0) & (digit < size)
        keys = keys * size + digit
    return keys, has_cell
