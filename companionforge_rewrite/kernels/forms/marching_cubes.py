"""MeshTopologyExtract's case table: the corners that each case lists."""

from typing import Any

import numpy as np

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.backend import Tensor
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.forms.checks import checked

_TABLE_INPUT = 1


def case_table(call: Call[Any], cases: Tensor, table: Tensor, keys: Tensor, steps: Tensor) -> None:
    cases = checked(call, "cases", cases, len(table), "cases")
    entries, lengths, greatest = call.prepare(_compact, _TABLE_INPUT)
    if greatest >= len(steps):
        _check_entries(call, cases, table, len(steps))
    corners, vertices = call.backend.weld(call, cases, entries, lengths)
    call.count(3, corners)
    call.count(4, vertices)


def _compact(call: Call[Any], table: Tensor) -> tuple[Tensor, Tensor, int]:
    """Each case with its edges first, how many it has, and the greatest edge of all."""
    table = call.backend.on_host(table)
    entries = np.take_along_axis(table, np.argsort(table < 0, axis=1, kind="stable"), axis=1)
    lengths = (table >= 0).sum(axis=1)
    return call.constant(entries), call.constant(lengths), int(table.max(initial=-1))


def _check_entries(call: Call[Any], cases: Tensor, table: Tensor, edges: int) -> None:
    cases, table = map(call.backend.on_host, (cases, table))
    greatest = table.max(axis=1)[cases]
    if len(rows := np.flatnonzero(greatest >= edges)):
        row = rows[0]
        raise InputError(
            f"row {row} has case {cases[row]}, which lists edge {greatest[row]}, "
            f"but there are {edges} steps"
        )
