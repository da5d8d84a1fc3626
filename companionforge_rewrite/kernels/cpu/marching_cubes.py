"""Marching cubes: list the corners, and weld those that have one key."""

import numpy as np

from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.cpu.jit import Array, entry
from companionforge_rewrite.kernels.cpu.parallel import Threads
from companionforge_rewrite.kernels.cpu.sorting import number_members, sort_rows


def weld(call: Call[Threads], cases: Array, entries: Array, lengths: Array) -> tuple[int, int]:
    keys, steps = call.inputs[2:]
    faces = call.output(0, (int(lengths.take(cases).sum()),))
    corner_keys, origins = _list_corners(cases, entries, lengths, keys, steps, len(faces))
    groups = sort_rows(corner_keys)
    vertices = len(groups.starts) - 1
    number_members(groups, faces)
    _copy_last(origins, *groups, call.output(1, (vertices,)), call.output(2, (vertices,)))
    return len(faces), vertices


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
def _copy_last(origins: Array, order: Array, starts: Array, cells: Array, edges: Array) -> None:
    for vertex in range(len(cells)):
        last_corner = order[starts[vertex + 1] - 1]
        cells[vertex], edges[vertex] = origins[last_corner, 0], origins[last_corner, 1]
