import dataclasses

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from building import FLOAT, INT32, INT64, voxels

import companionforge_rewrite as cf
from companionforge_rewrite import helpers, ops, registry

WEIGHT = np.ones((5, 3, 3, 3, 4), np.float32)


def conv_proto(columns=4, **attributes):
    shapes = {"f": ["n", 4], "w": WEIGHT.shape, "b": [5]}
    inputs = [helpers.vi(name, FLOAT, shape) for name, shape in shapes.items()]
    inputs.append(helpers.vi("c", INT32, ["n", columns]))
    node = helpers.sparse_conv3d(list("fwbc"), ["o"], **{"form": "coordinate"} | attributes)
    output = helpers.vi("o", FLOAT, [None, None])
    return helpers.model(onnx.helper.make_graph([node], "g", inputs, [output]))


def test_onnx_infers_shapes_and_checks_nodes():
    dims = (
        onnx.shape_inference.infer_shapes(conv_proto()).graph.output[0].type.tensor_type.shape.dim
    )
    assert (dims[0].dim_param, dims[1].dim_value) == ("n", 5)
    with pytest.raises(onnx.shape_inference.InferenceError, match="3 columns"):
        onnx.checker.check_model(conv_proto(columns=3), full_check=True)
    with pytest.raises(onnx.checker.ValidationError, match="colour"):
        onnx.checker.check_model(conv_proto(colour=1))


def test_lookup_takes_the_newest_version_not_above_the_import():
    first = registry.OPS[0]
    known = [first, dataclasses.replace(first, since_version=3)]
    found = [registry.lookup(first.domain, first.name, v, known).since_version for v in (1, 2, 3)]
    assert found == [1, 1, 3]


def test_unknown_ops_and_newer_imports_are_named():
    unknown, newer = conv_proto(), conv_proto()
    unknown.graph.node[0].op_type = "SparseMagic"
    newer.opset_import[1].version = 2
    for model, message in ((unknown, "SparseMagic"), (newer, "com.companionforge version 2")):
        with pytest.raises(cf.ContractError, match=message):
            cf.optimize(model)


@pytest.mark.parametrize("name", [n for n in helpers.__all__ if n.startswith(("sparse", "mesh"))])
def test_helpers_fill_in_the_plugin_attributes_unless_given(name):
    node = getattr(helpers, name)(["a"], ["b"], plugin_version="7", anything=1)
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    assert (node.domain, node.op_type.lower()) == (helpers.DOMAIN, name.replace("_", ""))
    assert attributes == {
        "plugin_namespace": b"companionforge",
        "plugin_version": b"7",
        "anything": 1,
    }


def test_helpers_model_takes_the_lowest_ir_version():
    graph = onnx.helper.make_graph([], "g", [helpers.scalar("x")], [helpers.scalar("x")])
    assert (helpers.model(graph).ir_version, helpers.model(graph, 17).ir_version) == (11, 8)
    assert graph.input[0].type == onnx.helper.make_tensor_type_proto(INT32, [])


def test_factories_make_a_model_that_runs():
    feats, coords = ir.val("feats", FLOAT, ["n", 4]), ir.val("coords", INT32, ["n", 4])
    out = ops.sparse_conv3d(feats, WEIGHT[:, :1, :1, :1], coords=coords, name="layer")
    imports = {"": 21, helpers.DOMAIN: helpers.VERSION}
    graph = ir.Graph(
        [feats, coords], [out], nodes=ops.nodes_of(out), opset_imports=imports, name="g"
    )
    feed = voxels()
    (result,) = cf.create_session(ir.Model(graph, ir_version=10)).run(None, feed)
    assert (out.producer().name, out.shape) == ("layer", ["n", 5])
    np.testing.assert_allclose(result, feed["feats"] @ np.ones((4, 5)), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dilation": (1, 0, 1)}, "dilation takes integers from 1"),
        ({"dilation": (1, 1)}, "dilation takes a list of 3"),
        ({"padding": (0, 0, 2**31)}, "padding"),
        ({"lower": (0, 0, 0, 0)}, "lower and upper"),
        ({"zero_row": "last"}, "coordinate form has no attribute 'zero_row'"),
        ({"bias": np.zeros(6, np.float32)}, "bias has 6 out_channels, but weight has 5"),
        ({"bias": np.zeros(5, np.float16)}, "bias is FLOAT16, not FLOAT"),
        ({"coords": None, "neighbours": ir.val("t", INT64, ["n", 26])}, "27 taps"),
        ({"coords": None}, "give"),
    ],
)
def test_the_conv_factory_rejects_at_the_call(options, message):
    arguments = {"coords": ir.val("c", INT32, ["n", 4])} | options
    with pytest.raises(cf.ContractError, match=message):
        ops.sparse_conv3d(ir.val("f", FLOAT, ["n", 4]), WEIGHT, **arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "needs the attribute window"), ({"window": (4, 4, 4), "mask_value": 1.0}, "negative")],
)
def test_the_attention_factory_rejects_at_the_call(options, message):
    x = ir.val("x", FLOAT, ["n", 2, 8])
    with pytest.raises(cf.ContractError, match=message):
        ops.sparse_window_attention(x, x, x, coords=ir.val("c", INT32, ["n", 4]), **options)
