"""What is not fused comes out as it went in."""

import codecs
import copy
from pathlib import Path

import numpy as np
import onnx
import pytest
import spellings as s
from building import assert_same_outputs, run_original, voxels
from filing import contents
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import set_external_data

import companionforge_rewrite as cf
from companionforge_rewrite import files
from companionforge_rewrite.errors import ModelError

FLOAT = TensorProto.FLOAT


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sparse(name, values=(1, 2), indices=(0, 3), dims=(4,)):
    values, indices = np.array(values, np.float32), np.array(indices, np.int64)
    halves = numpy_helper.from_array(values, name), numpy_helper.from_array(indices)
    return helper.make_sparse_tensor(*halves, dims)


def add(model, op_type, inputs, kind=None, **attributes):
    """Append a node, whose result is an output."""
    name = f"extra{len(model.graph.node)}"
    model.graph.node.append(helper.make_node(op_type, inputs, [name], name, **attributes))
    kind = kind or helper.make_tensor_type_proto(FLOAT, [None, 4])
    model.graph.output.append(helper.make_value_info(name, kind))
    return name


def sparse_initializer(model):
    model.graph.sparse_initializer.append(sparse("thin"))
    add(model, "Add", ["feats", "thin"])


def sparse_constant(model):
    value = sparse("", indices=[[0, 1], [0, 2]], dims=(1, 4))
    model.graph.node.append(helper.make_node("Constant", [], ["thin"], sparse_value=value))
    add(model, "Add", ["feats", "thin"])


def sparse_in_a_branch(model):
    sparse_initializer(inner := helper.make_model(helper.make_graph([], "branch", [], [])))
    branch = inner.graph
    model.graph.initializer.append(numpy_helper.from_array(np.array(True), "yes"))
    add(model, "If", ["yes"], then_branch=branch, else_branch=branch)


def overridable(model):
    model.graph.input.append(helper.make_tensor_value_info("gain", FLOAT, [4]))
    model.graph.initializer.append(helper.make_tensor("gain", FLOAT, [4], [1, 1, 1, 1]))
    add(model, "Mul", ["feats", "gain"])


def zip_map(model):
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    scores = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(FLOAT, []))
    kind = helper.make_sequence_type_proto(scores)
    add(model, "ZipMap", ["feats"], kind, domain="ai.onnx.ml", classlabels_int64s=range(4))


def custom_domain(model):
    model.opset_import.append(helper.make_opsetid("org.example", 7))
    tables = {"dense": [helper.make_tensor("t", FLOAT, [1], [3])], "thin": [sparse("t")]}
    add(model, "Mystery", ["feats", "", "coords"], domain="org.example", **tables)


def quantised(model):
    model.graph.initializer.extend(
        [
            numpy_helper.from_array(np.float32(0.5), "scale"),
            helper.make_tensor("nibbles", TensorProto.INT4, [1, 4], [1, -2, 3, 7]),
        ]
    )
    note = model.graph.quantization_annotation.add(tensor_name="nibbles")
    note.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="scale")
    add(model, "DequantizeLinear", ["nibbles", "scale"])


def described(model):
    model.producer_name, model.producer_version, model.domain = "maker", "1.2", "org.example"
    model.model_version, model.graph.name = 42, "named"
    model.graph.initializer.append(numpy_helper.from_array(np.ones(4, np.float32), "ones"))
    add(model, "Mul", ["feats", "ones"])
    graph = model.graph
    for part in (
        model,
        graph,
        graph.node[-1],
        graph.initializer[-1],
        graph.input[0],
        graph.output[0],
    ):
        part.doc_string = "naïve\nwords"
        part.metadata_props.add(key="a", value="1")
        part.metadata_props.add(key="b", value="2")
    graph.input[0].type.denotation = "TENSOR"
    graph.output.insert(0, helper.make_tensor_value_info("coords", TensorProto.INT32, [None, 4]))


FEATURES = [
    sparse_initializer,
    sparse_constant,
    sparse_in_a_branch,
    overridable,
    quantised,
    described,
    zip_map,
    custom_domain,
]


def plain():
    g, feats, _ = s.start()
    return g.model(g.Relu(feats))


def with_feature(feature, model):
    feature(model)
    return model


def without_value_info(model):
    """onnx-ir declares the types of initializers, too."""
    model = copy.deepcopy(model)
    model.graph.ClearField("value_info")
    return model


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("suffix", [".onnx", ".textproto", ".json"])
def test_a_model_with_nothing_to_fuse_comes_out_the_same(feature, suffix):
    model = with_feature(feature, plain())
    onnx.save(model, f"in{suffix}")
    cf.optimize_file(f"in{suffix}", f"out{suffix}")
    assert without_value_info(onnx.load(f"out{suffix}")) == without_value_info(model)
    cf.snapshot(model, "snapshot.json")
    assert not cf.diff("snapshot.json", f"out{suffix}").changes
    cf.optimize_file(f"out{suffix}", f"again{suffix}")
    assert Path(f"again{suffix}").read_bytes() == Path(f"out{suffix}").read_bytes()


@pytest.mark.parametrize("feature", FEATURES)
def test_it_survives_beside_a_fusion(feature):
    model = with_feature(feature, s.conv_model())
    onnx.save(model, "in.onnx")
    verify = feature in (sparse_constant, zip_map) and [voxels()]
    assert cf.optimize_file("in.onnx", "out.onnx", verify=verify).counts == {"SparseConv3D": 1}
    fused = onnx.load("out.onnx")
    onnx.checker.check_model(fused)
    for field in ("input", "output", "sparse_initializer", "quantization_annotation"):
        assert getattr(fused.graph, field) == getattr(model.graph, field)
    assert fused.graph.node[-1] == model.graph.node[-1]
    assert (fused.metadata_props, fused.doc_string) == (model.metadata_props, model.doc_string)
    if feature is not custom_domain:
        cf.create_session("out.onnx")
        assert not cf.inspect("out.onnx", {"n": 9}, "onnxruntime").to_json().count("stand_in")
    cf.optimize(model)
    assert model == fused


def test_a_convolution_keeps_its_sparse_weight():
    model = s.conv_model()
    weight = next(t for t in model.graph.initializer if list(t.dims) == [5, 108])
    places = np.arange(0, 540, 7)
    model.graph.sparse_initializer.append(sparse(weight.name, places / 540, places, weight.dims))
    model.graph.initializer.remove(weight)
    model = without_value_info(model)
    fused = copy.deepcopy(model)
    assert cf.optimize(fused).counts == {"SparseConv3D": 1}
    assert fused.graph.sparse_initializer == model.graph.sparse_initializer
    assert_same_outputs(model, fused, [voxels()])


@pytest.mark.parametrize("dims", [(4,), (10**6, 10**6)])
@pytest.mark.parametrize("change", [{"values": (1, 3)}, {"indices": (0, 2)}])
def test_a_changed_sparse_initializer_reads_as_different(dims, change):
    after = copy.deepcopy(before := with_feature(sparse_initializer, plain()))
    before.graph.sparse_initializer[0].CopyFrom(sparse("thin", dims=dims))
    after.graph.sparse_initializer[0].CopyFrom(sparse("thin", dims=dims, **change))
    assert [len(cf.diff(before, other).changes) for other in (before, after)] == [0, 1]


def test_a_map_is_told_by_its_keys_and_values():
    after = copy.deepcopy(before := with_feature(zip_map, plain()))
    after.graph.output[-1].type.sequence_type.elem_type.map_type.key_type = TensorProto.STRING
    assert "sequence(map(string,float[]))" in str(cf.diff(before, after))
    assert cf.inspect(after).outputs[-1].type == "sequence(map(string, float))"


@pytest.mark.parametrize(("ir_version", "opset"), [(3, 7), (4, 9), (6, 11)])
def test_an_old_model_keeps_its_versions(ir_version, opset):
    model = with_feature(overridable, plain())
    model.ir_version, model.opset_import[0].version = ir_version, opset
    onnx.save(model, "in.onnx")
    cf.optimize_file("in.onnx", "out.onnx")
    assert onnx.load("out.onnx") == without_value_info(model)


@pytest.mark.parametrize("suffix", [".textproto", ".json", ".onnxtxt"])
def test_text_formats_fuse_and_run_even_with_a_bom_and_crlf(suffix):
    model, source = s.conv_model(), Path(f"in{suffix}")
    onnx.save(model, source)
    source.write_bytes(codecs.BOM_UTF8 + source.read_bytes().replace(b"\n", b"\r\n"))
    assert not cf.diff(source, model).changes
    assert cf.optimize_file(source, f"out{suffix}").counts == {"SparseConv3D": 1}
    assert_same_outputs(model, f"out{suffix}", [voxels()])


@pytest.mark.parametrize("feature", [described, sparse_initializer])
def test_a_syntax_that_would_lose_something_is_refused(feature):
    onnx.save(with_feature(feature, plain()), "in.onnx")
    with pytest.raises(ModelError, match="no place for some of this model"):
        cf.optimize_file("in.onnx", "out.onnxtxt")
    assert list(contents(Path())) == [Path("in.onnx")]


def test_external_data_is_followed_wherever_a_tensor_can_stand():
    """In a constant, a function, a sparse initializer, and twice over for tied weights."""
    data = np.arange(1024, dtype=np.float32)
    Path("in").mkdir()
    data.tofile("in/w")

    def stored(name, *dims):
        tensor = numpy_helper.from_array(np.zeros(dims, np.float32), name)
        set_external_data(tensor, "w", 0, len(tensor.raw_data))
        tensor.ClearField("raw_data")
        return tensor

    model = with_feature(sparse_initializer, plain())
    model.graph.sparse_initializer[0].values.CopyFrom(stored("thin", 2))
    model.graph.initializer.extend([stored("a", 256, 4), stored("b", 256, 4)])
    add(model, "Add", ["a", "b"])
    add(model, "Constant", [], value=stored("c", 256, 4))
    body = [helper.make_node("Constant", [], ["y"], value=stored("d", 1, 4))]
    model.functions.append(helper.make_function("f", "F", [], ["y"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("f", 1))
    add(model, "F", [], domain="f")
    Path("in/m.onnx").write_bytes(model.SerializeToString())
    cf.optimize_file("in/m.onnx", "out.onnx")
    assert not cf.diff("in/m.onnx", "out.onnx").changes
    Path("in/w").unlink()
    assert Path("out.onnx.data").stat().st_size == data.nbytes
    _, added, *others = cf.create_session("out.onnx").run(None, feed := voxels())
    np.testing.assert_array_equal(added, feed["feats"] + np.float32([0, 0, 0, 1]))
    for actual, wanted in zip(others, (2 * data, data, data[:4]), strict=True):
        np.testing.assert_array_equal(actual.ravel(), wanted)


def test_a_sparse_tensor_reads_as_onnxruntime_reads_it():
    model = with_feature(sparse_constant, plain())
    (tensor,) = files.all_tensors(files.from_proto(model))
    feed = {**voxels(), "feats": np.zeros((1, 4), np.float32)}
    np.testing.assert_array_equal(tensor.numpy(), run_original(model, feed)[1], strict=True)
