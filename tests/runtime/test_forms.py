"""Each op through a real session, on three threads, against the same kernel on one."""

import itertools

import numpy as np
import onnxruntime as ort
import pytest
from kernels.nodes import COORDS, NODES, inputs_of
from onnx import helper

from companionforge_rewrite import helpers, kernels, registry
from companionforge_rewrite.runtime import create_session


def open_node(op_type, form, feed, attributes, backend="cpu"):
    count = len(
        registry.lookup(registry.DOMAIN, op_type).select({"form": form, **attributes})[0].outputs
    )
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
    model = helpers.model(helper.make_graph([node], "g", inputs, outputs))
    return create_session(model, options, backend=backend)


@pytest.mark.parametrize(("op_type", "form"), NODES)
def test_sizes_change_between_runs_and_threads_change_nothing(op_type, form):
    attributes, session = NODES[op_type, form][1], None
    for coords in (COORDS[:3000], COORDS[-3000:], COORDS[:0], COORDS[:1], COORDS):
        inputs = inputs_of(op_type, form, coords)
        feed = {f"input{index}": array for index, array in enumerate(inputs)}
        session = session or open_node(op_type, form, feed, attributes)
        wanted = kernels.run(op_type, form, *inputs, **attributes)
        for actual, expected in zip(session.run(None, feed), wanted, strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(("op_type", "form"), NODES)
def test_any_output_may_be_bound_over_any_input(op_type, form):
    attributes, inputs = NODES[op_type, form][1], inputs_of(op_type, form, COORDS[:700])
    feed = {f"input{index}": array for index, array in enumerate(inputs)}
    session = open_node(op_type, form, feed, attributes)
    wanted = kernels.run(op_type, form, *inputs, **attributes)
    for name, (shared, expected), shift in itertools.product(feed, enumerate(wanted), (0, 8)):
        memory = np.zeros(max(feed[name].nbytes, expected.nbytes) + shift, np.uint8)
        given = np.ndarray(feed[name].shape, feed[name].dtype, memory)
        given[()] = feed[name]
        outputs = list(map(np.empty_like, wanted))
        outputs[shared] = np.ndarray(expected.shape, expected.dtype, memory, shift)
        binding = session.io_binding()
        for key, x in (feed | {name: given}).items():
            binding.bind_input(key, "cpu", 0, x.dtype, x.shape, x.ctypes.data)
        for index, x in enumerate(outputs):
            binding.bind_output(f"output{index}", "cpu", 0, x.dtype, x.shape, x.ctypes.data)
        session.run_with_iobinding(binding)
        assert all(map(np.array_equal, outputs, wanted)), (name, shared, shift)


@pytest.mark.parametrize(("op_type", "form"), NODES)
def test_a_session_on_triton(op_type, form):
    pytest.importorskip("triton")
    attributes, session = NODES[op_type, form][1], None
    for coords in (COORDS[:40], COORDS[:0], COORDS[-40:]):
        inputs = inputs_of(op_type, form, coords)
        feed = {f"input{index}": array for index, array in enumerate(inputs)}
        session = session or open_node(op_type, form, feed, attributes, "triton")
        wanted = kernels.run(op_type, form, *inputs, **attributes)
        for actual, expected in zip(session.run(None, feed), wanted, strict=True):
            slack = 1e-4 if expected.dtype.kind == "f" else 0
            np.testing.assert_allclose(actual, expected, slack, slack, strict=True)
