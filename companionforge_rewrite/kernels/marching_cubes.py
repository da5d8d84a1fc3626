"""MeshTopologyExtract's case table: list the corners, and weld those that have one key."""

import numpy as np

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.indices import checked
from companionforge_rewrite.kernels.jit import Array, entry
from companionforge_rewrite.kernels.parallel import Threads
from companionforge_rewrite.kernels.sorting import number_groups, sorted_groups

_TABLE_INPUT = 1


def case_table(call: Call, cases: Array, table: Array, keys: Array, steps: Array) -> None:
    cases = checked("cases", cases, len(table), "cases")
    entries, lengths, greatest = call.prepare(_compact, _TABLE_INPUT)
    if greatest >= len(steps):
        _check_entries(cases, table, len(steps))
    faces = call.output(0, (int(lengths.take(cases).sum()),))
    corner_keys, origins = _list_corners(cases, entries, lengths, keys, steps, len(faces))
    order, starts = sorted_groups(corner_keys)
    vertices = len(starts) - 1
    _weld(origins, order, starts, (faces, call.output(1, (vertices,)), call.output(2, (vertices,))))
    call.count(3, len(faces))
    call.count(4, vertices)


def _compact(table: Array, _: Threads) -> tuple[Array, Array, int]:
    """Each case with its edges first, how many it has, and the greatest edge of all."""
    entries = np.take_along_axis(table, np.argsort(table < 0, axis=1, kind="stable"), axis=1)
    return entries, (table >= 0).sum(axis=1), int(table.max(initial=-1))


def _check_entries(cases: Array, table: Array, edges: int) -> None:
    greatest = table.max(axis=1)[cases]
    if len(rows := np.flatnonzero(greatest >= edges)):
        row = rows[0]
        raise InputError(
            f"row {row} has case {cases[row]}, which lists edge {greatest[row]}, "
            f"but there are {edges} steps"
        )


@entry
def _list_corners(
    cases: Array, entries: Array, lengths: Array, keys: Array, steps: Array, count: int
) -> tuple[Array, Array]:
    """Each corner's key, and its cell and edge."""
    corner_keys, origins = np.empty((count, 1), np.int64), np.empty((count, 2), np.int32)
    corner = np.uint64(0)
    for cell in range(len(cases)):
        case = np.uint64(cases[cell])
        for slot in range(lengths[case]):
            edge = np.uint64(entries[case, slot])
            corner_keys[corner, 0] = np.uint64(keys[cell]) + np.uint64(steps[edge])
            origins[corner, 0], origins[corner, 1] = cell, edge
            corner += np.uint64(1)
    return corner_keys, origins


@entry
def _weld(origins: Array, order: Array, starts: Array, outputs: tuple[Array, ...]) -> None:
    faces, cells, edges = outputs
    number_groups(order, starts, faces)
    for vertex in range(len(cells)):
        last_corner = order[starts[vertex + 1] - 1]
        cells[vertex], edges[vertex] = origins[last_corner, 0], origins[last_corner, 1]
