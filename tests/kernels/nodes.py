"""A node of each kind of kernel, on any voxels."""

import numpy as np
from kernels.samples import features, voxels

COORDS = voxels(0, (2, 16, 16, 16), 0.7)
LAYER = features(5, 81).reshape(5, 3, 3, 3, 3), features(5, 1).ravel()
STRIDE = {"stride": [2, 2, 2]}
RING = {"rings": [0, 0, 0, 0, 0, 1, 0, 1, 1, 0, 1, 0] * 2, "order": "edge"}
KEY = 20 ** np.arange(3, -1, -1)
TABLE = np.array([[-1, -1, -1], [0, 1, 2], [2, 0, 1]])

# For each op and form: its inputs, from features and coords, and its attributes.
NODES = {
    ("SparseConv3D", "coordinate"): (
        lambda x, c: (x, *LAYER, c, features(len(c), 5)),
        {"keep_neighbours": 1, "activation": "silu", "add_residual": "after"},
    ),
    ("SparseConv3D", "subdivided"): (
        lambda x, c: (
            x,
            *LAYER,
            (c[:, None] * [1, 1, 1, 2] + [[0] * 4, [0, 0, 0, 1]]).reshape(-1, 4),
        ),
        {"factor": [1, 1, 2], "activation": "leaky_relu"},
    ),
    ("SparseWindowAttention", "coordinate"): (
        lambda x, c: (x[:, None], x[:, None], x[:, None], c),
        {"window": [4, 4, 4], "mask_value": -1e4, "keep_windows": 1},
    ),
    ("SparseConv3D", "pairs"): (
        lambda x, c: (x, *LAYER, c[:, 0] - 1, *c.T[1:3], 999),
        {"activation": "relu"},
    ),
    ("SparseConv3D", "strided"): (lambda x, c: (x, *LAYER, c, [8, 8, 8]), STRIDE),
    ("SparseConv3D", "searched"): (
        lambda x, c: (
            x,
            *LAYER,
            c @ KEY,
            (c @ KEY)[:, None] + np.arange(27),
            np.tile(c % 2, 7)[:, 1:],
        ),
        {},
    ),
    ("SparseConv3D", "inverse"): (lambda x, c: (x, *LAYER, c, c), STRIDE),
    ("SparseDownsample", "indexed"): (lambda x, c: (x, c[:, 1] * 99, 1600), {"empty": 2.0}),
    ("SparseDownsample", "coordinate"): (lambda x, c: (x.astype(np.float16), c), {}),
    ("SparseDownsample", "strided"): (
        lambda x, c: (x, c, [8, 8, 7]),
        STRIDE | {"kernel": [3, 3, 2]},
    ),
    ("MeshTopologyExtract", "dual_marching"): (
        lambda x, c: (c[::2] @ KEY, c @ KEY, c[:, 1] % 2, np.tile(c % 3, 2), KEY[1:]),
        {},
    ),
    ("SparseUpsample", "coordinate"): (lambda x, c: (x, c, c), {}),
    ("SparseSubdivide", "coordinate"): (lambda x, c: (x, c), {}),
    ("SparseSubdivide", "masked"): (lambda x, c: (x, c, c % 2), {"factor": [1, 2, 2]}),
    ("MeshTopologyExtract", "dual_coordinate"): (lambda x, c: (c[:, 2:] % 2, c), RING),
    ("MeshTopologyExtract", "case_table"): (
        lambda x, c: (np.int32(c[:, 1] % 3), TABLE, c[:, 2], [0, 1, 5]),
        {},
    ),
}


def inputs_of(op_type, form, coords):
    return list(map(np.array, NODES[op_type, form][0](features(len(coords)), coords)))
