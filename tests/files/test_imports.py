"""The many ways in which ordinary files import their opsets."""

import copy

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from building import exported, fuse, run_original
from onnx import helper
from scattering import PLACES, model_of, operands, scattered

import companionforge_rewrite as cf
from companionforge_rewrite.cli import main
from companionforge_rewrite.files.parts import Parts
from companionforge_rewrite.registry import DOMAIN

FEED = operands()
LEVELS = ort.GraphOptimizationLevel.__members__


def imports_of(model):
    return {entry.domain: entry.version for entry in model.opset_import}


def rename_imports(model):
    for entry in (e for body in (model, *model.functions) for e in body.opset_import):
        entry.domain = entry.domain or "ai.onnx"


def rename_nodes(model):
    for node in (n for body in (*Parts(model).graphs, *model.functions) for n in body.node):
        node.domain = node.domain or "ai.onnx"


def import_an_old_opset_first(model):
    model.opset_import.insert(0, helper.make_opsetid("ai.onnx", 9))


def import_twice(model):
    model.opset_import.append(helper.make_opsetid("ai.onnx", 21))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "change", [rename_imports, rename_nodes, import_an_old_opset_first, import_twice]
)
def test_the_standard_domain_by_its_other_name(change, place):
    plain = model_of(FEED, place=place)
    change(model := copy.deepcopy(plain))
    for convert in (copy.deepcopy, ir.from_proto):
        assert not cf.diff(plain, convert(model)).changes
        found, wanted = (cf.inspect(convert(each), target="onnxruntime") for each in (model, plain))
        assert found == wanted
        (result,) = cf.create_session(convert(model)).run(None, FEED)
        np.testing.assert_allclose(result, scattered(FEED, "add"), atol=1e-4)
        fused, wanted = convert(model), convert(plain)
        assert cf.optimize(fused) == cf.optimize(wanted)
        assert not cf.diff(fused, wanted).changes


def test_a_function_in_the_other_name_is_verified(tmp_path):
    model = model_of(FEED, place="function")
    rename_imports(model)
    rename_nodes(model)
    onnx.save(model, path := tmp_path / "model.onnx")
    assert cf.optimize_file(path, None, verify=[FEED]).verified


def test_a_function_may_import_another_opset_than_its_model():
    model = model_of(FEED, place="function")
    model.functions[0].opset_import[0].version = 18
    assert cf.optimize(model).counts == {"SparseDownsample": 1}


def saved_by_onnxruntime(model, level, path):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.graph_optimization_level = str(path), LEVELS[level]
    options.log_severity_level = 4
    cf.register_kernels(options)
    ort.InferenceSession(model.SerializeToString(), options)
    return path


@pytest.mark.parametrize("level", LEVELS)
def test_a_model_that_onnxruntime_saved(level, tmp_path):
    model, (feed, *_) = exported("conv/grid_im2col/dynamo")
    source, target = saved_by_onnxruntime(model, level, tmp_path / "a.onnx"), tmp_path / "b.onnx"
    assert imports_of(onnx.load(source))[DOMAIN] == 1000
    assert not cf.inspect(source, target="onnxruntime").target.unsupported
    assert cf.optimize_file(source, target).counts == {"SparseConv3D": 1}
    assert imports_of(onnx.load(target))[DOMAIN] == 1
    again = saved_by_onnxruntime(onnx.load(target), level, tmp_path / "c.onnx")
    for path in (source, target, again):
        (result,) = cf.create_session(path).run(None, feed)
        np.testing.assert_allclose(result, run_original(model, feed)[0], atol=1e-4)


def test_a_layer_fuses_through_the_operators_that_onnxruntime_made(tmp_path):
    model, feeds = exported("attention/masked_fill_shifted/dynamo")
    saved = onnx.load(saved_by_onnxruntime(model, "ORT_ENABLE_ALL", tmp_path / "saved.onnx"))
    assert any(node.domain == "com.microsoft" for node in saved.graph.node)
    assert fuse(saved, feeds)[1].counts == cf.optimize(model).counts


def with_our_version(version):
    model = model_of(FEED)
    cf.optimize(model)
    model.opset_import[1].version = version
    return model


def test_fused_nodes_under_the_version_that_onnxruntime_writes():
    model = with_our_version(1000)
    (plugin,) = cf.inspect(model, target="onnxruntime").target.plugins
    assert (plugin.version, cf.optimize(model).changed) == ("1", False)
    (result,) = cf.create_session(model).run(None, FEED)
    np.testing.assert_allclose(result, scattered(FEED, "add"), atol=1e-4)


@pytest.mark.parametrize("version", [2, 999, 1001])
@pytest.mark.parametrize("call", [cf.optimize, cf.inspect, cf.create_session])
def test_a_newer_version_is_still_refused(call, version):
    with pytest.raises(cf.ContractError, match=f"version {version}, but this release"):
        call(with_our_version(version))


OLD = onnx.parser.parse_model("""
    <ir_version: 7, opset_import: ["": 12]>
    conv (float[n, 1] x, int64[n, 2] table) => (float[n, 1] y)
    <float[1, 1] zero = {0}, int64[2] shape = {-1, 2}, float[2, 1] weight = {2, 3}> {
        padded = Concat <axis = 0> (x, zero)
        rows = Gather (padded, table)
        columns = Reshape (rows, shape)
        y = MatMul (columns, weight)
    }
""")
ADVICE = r"opset 12, and nothing is fused below opset 13\. .*convert_version\(model, 13\)"


@pytest.mark.parametrize(
    "apply",
    [cf.apply_fusion_rules(), cf.optimize, cf.FusionPass(), cf.builtin_rules().apply_to_model],
)
def test_an_old_opset_gets_a_warning_whose_advice_works(apply):
    with pytest.warns(cf.OpsetWarning, match=ADVICE):
        apply(ir.from_proto(OLD))
    apply(model := ir.from_proto(onnx.version_converter.convert_version(OLD, 13)))
    assert len(cf.inspect(model).layers) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "command", [["optimize", "--dry-run", "--verify"], ["explain"], ["inspect"]]
)
def test_each_command_says_that_an_opset_is_too_old(command, tmp_path, capsys):
    onnx.save(OLD, path := tmp_path / "model.onnx")
    assert main([*command, str(path)]) == 0
    printed = capsys.readouterr().out
    assert "nothing is fused below opset 13" in printed
    assert "convert_version(model, 13)" in printed
