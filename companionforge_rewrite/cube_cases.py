"""The case tables of dual marching cubes, derived from the cube's geometry.

Corners and edges are numbered as in FlexiCubes, whose learned weights go by these numbers. A case
has bit `k` set if corner `k` is inside. The surface cuts a cell in up to four patches, and each
patch gives one vertex.
"""

import itertools

import numpy as np
import numpy.typing as npt

Table = npt.NDArray[np.int64]

CASES, MAX_PATCHES = 256, 4

CORNERS = np.array([[k & 1, k >> 1 & 1, k >> 2] for k in range(8)], np.int64)
_ROUND_THE_BOTTOM = [(0, 1), (1, 5), (4, 5), (0, 4)]
EDGES = np.array(
    [
        *_ROUND_THE_BOTTOM,
        *((first + 2, second + 2) for first, second in _ROUND_THE_BOTTOM),
        *((corner, corner + 2) for corner in (0, 1, 5, 4)),
    ],
    np.int64,
)

# For the edge that leaves a cell's corner 0 along each axis: the number that the corner has in each
# of the four cells round it. They turn so that a quad faces along the edge, and start where
# FlexiCubes does, which decides the diagonal of a quad with equal weights.
RINGS = np.array([[4, 0, 2, 6], [5, 1, 0, 4], [2, 0, 1, 3]], np.int64)


def _edge(first: int, second: int) -> int:
    return int(EDGES.tolist().index([first, second]))


RING_EDGES = np.array(
    [[_edge(k, k + 2**axis) for k in ring] for axis, ring in enumerate(RINGS)], np.int64
)

_FACES = {
    tuple((2 * side - 1) * np.eye(3, dtype=int)[axis]): [
        edge for edge, ends in enumerate(EDGES) if (CORNERS[ends, axis] == side).all()
    ]
    for axis, side in itertools.product(range(3), range(2))
}


def _patches(case: int) -> tuple[list[int], list[tuple[int, ...]]]:
    """Each edge's patch or -1, and the normals of the faces that are cut twice."""
    inside = [[corner for corner in ends if case >> corner & 1] for ends in EDGES.tolist()]
    leader = {edge: edge for edge in range(len(EDGES)) if len(inside[edge]) == 1}
    ambiguous = []
    for normal, edges in _FACES.items():
        cut = [edge for edge in edges if edge in leader]
        ambiguous += [normal] * (len(cut) == 4)
        # Where the surface cuts a face twice, it keeps the two inside corners apart.
        for first, second in itertools.combinations(cut, 2):
            if len(cut) == 2 or inside[first] == inside[second]:
                joined = (leader[first], leader[second])
                leader = {e: min(joined) if old in joined else old for e, old in leader.items()}
    order = sorted(set(leader.values()))
    return [order.index(leader[e]) if e in leader else -1 for e in range(len(EDGES))], ambiguous


def _tables() -> tuple[Table, Table]:
    patches, facing = np.empty((CASES, len(EDGES)), np.int64), np.zeros((CASES, 3), np.int64)
    for case in range(CASES):
        patches[case], ambiguous = _patches(case)
        if len(ambiguous) == 1 and len(set(patches[case, _FACES[ambiguous[0]]])) == 1:
            facing[case] = ambiguous[0]
    return patches, facing


# PATCHES[case, edge] is the patch that cuts an edge, or -1. FACING[case] points across a face that
# one patch cuts twice, or is zero. If the cell there has such a face too, their vertices would be
# joined twice. Both cells then take the opposite case, which keeps the mesh a manifold.
PATCHES, FACING = _tables()
PATCH_COUNTS: Table = PATCHES.max(axis=1) + 1
IS_CUT: Table = (PATCHES[:, [_edge(0, 2**axis) for axis in range(3)]] >= 0).astype(np.int64)
IS_AMBIGUOUS: Table = abs(FACING).sum(axis=1)
