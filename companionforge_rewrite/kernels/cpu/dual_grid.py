"""The quads of a dual grid."""

import numpy as np

from companionforge_rewrite.kernels.backend import NO_FAULT
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.cpu.jit import Array, entry, native
from companionforge_rewrite.kernels.cpu.parallel import Threads, block_range, parallel_for
from companionforge_rewrite.kernels.cpu.simd import ceil_div
from companionforge_rewrite.registry.mesh import RING

_BLOCK = 2048


def make_quads(call: Call[Threads], rings: Array, splits: Array, by_edge: bool) -> int:
    threads, flags = call.context, call.inputs[0]
    fault, made, starts = _find_quads(threads, flags, rings, len(splits), by_edge)
    if fault == NO_FAULT:
        quads = int(starts[-1])
        faces = call.output(0, (quads, splits.shape[1]))
        outputs = faces, call.output(1, (quads,)), call.output(2, (quads,))
        _write_quads(threads, flags, rings, splits.view(np.uint64), made, starts, outputs)
        call.count(3, quads)
    return fault


@native
def _find_in_part(
    part: int, flags: Array, rings: Array, splits: int, by_edge: bool, made: Array, counts: Array
) -> int:
    """List a part's quads as (row, edge). A part is a block of rows, with one edge or with all."""
    rows, edges = flags.shape
    edge, block = divmod(part, ceil_div(rows, _BLOCK))
    first_edge, last_edge = (edge, edge + 1) if by_edge else (0, edges)
    quads, count = made[part], 0
    for row in block_range(block, _BLOCK, rows):
        for edge in range(np.uint64(first_edge), np.uint64(last_edge)):
            flag, signs = flags[row, edge], 0
            if not 0 <= flag <= splits:
                return int(np.int64(row))
            for place in range(RING):
                signs |= rings[row, edge * np.uint64(RING) + np.uint64(place)]
            # Always write and only sometimes advance, as a branch here would be mispredicted.
            quads[np.uint64(count), 0], quads[np.uint64(count), 1] = row, edge
            count += (flag != 0) & (signs >= 0)
    counts[part] = count
    return NO_FAULT


@entry
def _find_quads(
    threads: Threads, flags: Array, rings: Array, splits: int, by_edge: bool
) -> tuple[int, Array, Array]:
    """The first row with a bad flag, each part's quads, and how many come before each part."""
    rows, edges = flags.shape
    parts = ceil_div(rows, _BLOCK) * (edges if by_edge else 1)
    made = np.empty((parts, min(rows, _BLOCK) * (1 if by_edge else edges), 2), np.uint32)
    starts = np.zeros(parts + 1, np.int64)
    arguments = (flags, rings, splits, by_edge, made, starts[1:])
    fault = parallel_for(threads, _find_in_part, parts, arguments)
    for part in range(parts):
        starts[part + 1] += starts[part]
    return fault, made, starts


@native
def _write_part(
    part: int,
    flags: Array,
    rings: Array,
    splits: Array,
    made: Array,
    starts: Array,
    outputs: tuple[Array, ...],
) -> int:
    faces, voxels, edges = outputs
    for i in range(starts[part + 1] - starts[part]):
        quad, row, edge = np.uint64(starts[part] + i), made[part, i, 0], made[part, i, 1]
        split, ring = np.uint64(flags[row, edge] - 1), edge * np.uint64(RING)
        for corner in range(splits.shape[1]):
            faces[quad, corner] = rings[row, ring + splits[split, corner]]
        voxels[quad], edges[quad] = row, edge
    return NO_FAULT


@entry
def _write_quads(
    threads: Threads,
    flags: Array,
    rings: Array,
    splits: Array,
    made: Array,
    starts: Array,
    outputs: tuple[Array, ...],
) -> None:
    parallel_for(threads, _write_part, len(made), (flags, rings, splits, made, starts, outputs))
