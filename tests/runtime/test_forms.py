"""Each op through a real session, on three threads, against the same kernel on one."""

import numpy as np
import onnxruntime as ort
import pytest
from kernels.samples import features, voxels
from onnx import helper

from companionforge_rewrite import helpers, kernels, registry
from companionforge_rewrite.runtime import create_session

COORDS = voxels(0, (2, 16, 16, 16), 0.7)
LAYER = features(5, 81).reshape(5, 3, 3, 3, 3), features(5, 1).ravel()
STRIDE = {"stride": [2, 2, 2]}
RING = {"rings": [0, 0, 0, 0, 0, 1, 0, 1, 1, 0, 1, 0] * 2, "order": "edge"}
KEY = 20 ** np.arange(3, -1, -1)
TABLE = np.array([[-1, -1, -1], [0, 1, 2], [2, 0, 1]])

# For each op and form: its inputs, from features and coords, and its attributes.
NODES = {
    ("SparseConv3D", "pairs"): (lambda x, c: (x, *LAYER, c[:, 0] - 1, *c.T[1:3], 999), {}),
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


def open_node(op_type, form, feed, attributes):
    count = len(registry.lookup(registry.DOMAIN, op_type).form(form).outputs)
    names = [f"output{index}" for index in range(count)]
    attributes = {"form": form, **attributes, **registry.PLUGIN_ATTRIBUTES}
    node = helper.make_node(op_type, list(feed), names, domain=registry.DOMAIN, **attributes)
    inputs = [
        helpers.vi(name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim)
        for name, array in feed.items()
    ]
    outputs = list(map(helper.make_empty_tensor_value_info, names))
    options = ort.SessionOptions()
    options.intra_op_num_threads = 3
    return create_session(helpers.model(helper.make_graph([node], "g", inputs, outputs)), options)


@pytest.mark.parametrize(("op_type", "form"), NODES)
def test_sizes_change_between_runs_and_threads_change_nothing(op_type, form):
    make_inputs, attributes = NODES[op_type, form]
    session = None
    for coords in (COORDS[:3000], COORDS[-3000:], COORDS[:0], COORDS[:1], COORDS):
        inputs = list(map(np.array, make_inputs(features(len(coords)), coords)))
        feed = {f"input{index}": array for index, array in enumerate(inputs)}
        session = session or open_node(op_type, form, feed, attributes)
        wanted = kernels.run(op_type, form, *inputs, **attributes)
        for actual, expected in zip(session.run(None, feed), wanted, strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
