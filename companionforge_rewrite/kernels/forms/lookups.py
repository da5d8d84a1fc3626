"""From a form's keys or coords to the search for its neighbours."""

import math
from typing import Any

import numpy as np

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.backend import MISSING, NO_FAULT, Search, Table, Tensor
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.forms.repeats import check_equal, noun_for, refuse_repeat

OWN_KEY = np.zeros(1, np.int64)  # the steps of a search for each query itself
_NO_GRID = [-1]


def check_reach(call: Call[Any], rows: int) -> None:
    if (most := call.attributes["max_rows"]) is not None and rows > most:
        raise InputError(f"there are {rows} rows, more than max_rows={most}")


def by_keys(
    call: Call[Any],
    cells: Tensor,
    queries: Tensor,
    steps: Tensor,
    grid: Tensor,
    flags: Tensor | None = None,
) -> Search:
    """The search of a keyed form. `flags` is as `Backend.first_stray_query` takes it."""
    check_reach(call, len(cells))
    shape = grid.tolist()
    if shape == _NO_GRID:
        return Search(cells.ravel(), queries, steps)
    size = math.prod(shape)
    if min(shape, default=0) < 0 or size >= 2**63:
        raise InputError(f"grid is {shape}, which is not a shape of fewer than 2**63 cells")
    keys, row = call.backend.number_cells(cells, grid)
    if row != NO_FAULT:
        raise InputError(f"row {row} of keys is {cells[row].tolist()}, outside the grid {shape}")
    if call.attributes["outside"] == "missing":
        return Search(keys, queries, steps)
    search = Search(keys, queries, steps, period=size)
    if (row := call.backend.first_stray_query(search, flags)) != NO_FAULT:
        reads = queries[row] + steps
        if flags is not None:
            reads = reads.reshape(flags.shape[1], -1)[flags[row] != 0].ravel()
        stray = next(key for key in reads.tolist() if not -size <= key < size)
        raise InputError(f"row {row} of queries reads key {stray}, outside a grid of {size} cells")
    return search


def by_coords(call: Call[Any], coords: Tensor, origins: Tensor, offsets: Table) -> Search:
    """Look for `origins[m] + offsets[t]` among `coords`."""
    return Search(coords, origins, call.constant(offsets), 0, call.attributes["batch_column"])


def find_winners(call: Call[Any], search: Search, table: Tensor) -> int:
    """As `Backend.find`, with the row that the node reads at a repeated key."""
    last_wins = call.attributes["repeats"] in ("last", "equal")
    return call.backend.find(call, search._replace(last_wins=last_wins), table)


def look_up(call: Call[Any], search: Search, table: Tensor, as_given: Tensor | None = None) -> bool:
    """Fill `table`, and say whether a key is repeated. An error quotes the keys `as_given`."""
    row, keys = find_winners(call, search, table), search.keys if as_given is None else as_given
    if row != NO_FAULT and call.attributes["repeats"] == "error":
        refuse_repeat(call, noun_for(keys), keys, row)
    return row != NO_FAULT


def settle_repeats(
    call: Call[Any], keys: Tensor, values: Tensor, table: Tensor, is_read: Tensor | None = None
) -> None:
    """Check the rows of `values` that a table reads at repeated keys, and set its own taps."""
    arrays, own_taps = call.backend.arrays, call.attributes.get("own_taps") or ()
    for tap in own_taps:
        table[:, tap] = MISSING
    if call.attributes["repeats"] == "equal":
        reads = table if is_read is None else table[is_read]
        check_equal(call, noun_for(keys), keys, values, reads)
    for tap in own_taps:
        table[:, tap] = arrays.arange(len(table), device=table.device)


def as_table(call: Call[Any], search: Search, values: Tensor | None = None) -> Tensor:
    """The row that each tap reads, of `values` if the op has them."""
    table = empty_table(call, search)
    if look_up(call, search, table) and values is not None:
        settle_repeats(call, search.keys, values, table)
    return table


def empty_table(call: Call[Any], search: Search) -> Tensor:
    arrays, shape = call.backend.arrays, (len(search.queries), len(search.steps))
    return arrays.empty(shape, dtype=arrays.int32, device=search.keys.device)
