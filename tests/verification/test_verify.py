import json
import os
import pickle
import signal
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import planting
import pytest
import spellings as s
from building import TESTDATA, Graph, run_original, voxels
from planting import change_constant, fused_nodes, pair

import companionforge_rewrite as cf
from companionforge_rewrite import assertions, cli
from companionforge_rewrite.comparison import compare, tolerance_for
from companionforge_rewrite.verification import runners

DECODER = "models/trellis2_pruning_decoder/slim"


def command(*arguments):
    return cli.main(list(map(str, arguments)))


@pytest.mark.parametrize(
    ("actual", "expected", "difference"),
    [
        ([1.00001, np.nan, np.inf], [1.0, np.nan, np.inf], None),
        ([1.0, np.nan], [1.0, 2.0], "x[1] is nan, not 2.0"),
        ([1.0, 2.0], [1.0, np.nan], "x[1] is 2.0, not nan"),
        ([np.inf], [-np.inf], "x[0] is inf, not -inf"),
        ([2e-9, 1e-9], [1e-9, 1e-9], "1 of 2 elements differ"),
        ([1.0, 1.0, 1.1, -1e9], [1.0, 1.0, 1.0, -1e9], "x[2] is 1.1"),
        ([2**60], [2**60 + 1], "x[0] is"),
        ([[1.0]], [1.0], "x is float64[1, 1], not float64[1]"),
        ([1], [1.0], "x is int64[1], not float64[1]"),
        (1.5, 1.0, "x[] is 1.5, not 1.0"),
    ],
)
def test_the_comparison(actual, expected, difference):
    found = compare("x", np.array(actual), np.array(expected), 1e-4).difference
    assert found is None if difference is None else difference in found


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_tolerances_allow_rounding_and_no_more(dtype):
    expected = np.random.default_rng(0).normal(size=100).astype(dtype)
    tolerance, step = tolerance_for([expected.dtype]), float(ml_dtypes.finfo(dtype).eps)
    rounded, wrong = ((expected.astype(float) * x).astype(dtype) for x in (1 + 4 * step, 1.2))
    assert compare("x", rounded, expected, tolerance).difference is None
    assert compare("x", wrong, expected, tolerance).difference


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("conv/fp16_index_select/script", "cpu"),
        ("resample/up_by_lookup/dynamo", "cpu"),
        ("mesh/marching_cubes/dynamo", "cpu"),
        (DECODER, "cpu"),
        ("conv/table_input/dynamo", "triton"),
        ("attention/masked_fill_shifted/dynamo", "triton"),
        ("resample/down_then_up/dynamo", "triton"),
        ("resample/subdivide_by_counts/script", "triton"),
        ("mesh/dual_grid_fixed/dynamo", "triton"),
    ],
)
def test_exports_verify_on_made_up_inputs(tmp_path, name, backend):
    if backend == "triton":
        pytest.importorskip("triton")
    result = cf.verify(
        *pair(tmp_path, name), backend=backend, voxels=40 if backend != "cpu" else None
    )
    assert result.passed
    assert len(result.trials) >= 3
    assert all(output.compared for output in result.trials[1].outputs)


@pytest.mark.parametrize(
    ("name", "fault", "op", "number"),
    [
        (DECODER, planting.wrong_weight(2), "SparseConv3D", 2),
        ("conv/grid_im2col/dynamo", planting.wrong_tap_order, "SparseConv3D", 0),
        (planting.attention_model(), planting.wrong_shift, "SparseWindowAttention", 0),
        ("mesh/dual_grid_fixed/dynamo", planting.wrong_winding, "MeshTopologyExtract", 0),
    ],
)
def test_a_planted_fault_is_traced_to_its_layer(tmp_path, capsys, name, fault, op, number):
    original, fused = pair(tmp_path, name, fault)
    assert command("verify", original, fused, "--json", "--save-failure", "kept") == 1
    failure = json.loads(capsys.readouterr().out)["failure"]
    assert failure["layer"] == fused_nodes(ir.load(fused), op)[number].name
    saved = Path(failure["saved"])
    assert saved.parent.samefile("kept")
    assert command("verify", original, fused, "--inputs", saved / "inputs.npz") == 1
    assert "is the first layer to diverge" in capsys.readouterr().out
    # The saved layer runs alone, and does not give the original's result that is saved with it.
    data = saved / "layer/test_data_set_0"
    session = cf.create_session(saved / "layer/model.onnx")
    results = session.run(None, tensors(data, "input"))
    wanted = tensors(data, "output").values()
    assert any(compare("", *both, 1e-4).difference for both in zip(results, wanted, strict=True))


def tensors(folder, kind):
    protos = map(onnx.load_tensor, sorted(folder.glob(f"{kind}_*.pb")))
    return {proto.name: onnx.numpy_helper.to_array(proto) for proto in protos}


def two_convolutions(then=lambda g, x: [x]):
    g, feats, coords = s.start()
    table = s.checked_table(g, coords)
    hidden = g.Relu(s.one_product(g, s.masked_rows(g, feats, table), out=4))
    return g.model(*then(g, s.one_product(g, s.masked_rows(g, hidden, table))))


def test_a_layer_is_found_where_its_values_have_no_twins(tmp_path):
    def fault(model):
        planting.wrong_weight(1)(model)
        first, second = fused_nodes(model, "SparseConv3D")
        first.outputs[0].name, second.inputs[0].name = "strange", "stranger"

    original, fused = pair(tmp_path, two_convolutions(), fault)
    result = cf.verify(original, fused, voxels())
    assert result.failure.layer == fused_nodes(ir.load(fused), "SparseConv3D")[1].name


def test_a_fault_outside_the_layers_is_not_blamed_on_them(tmp_path):
    def fault(model):
        fused_nodes(model, "Neg")[0].op_type = "Abs"

    model = two_convolutions(lambda g, x: [g.Exp(g.Neg(x))])
    result = cf.verify(*pair(tmp_path, model, fault), voxels())
    assert not result
    assert result.failure.layer is None
    assert "but Abs node" in result.failure.reason


def test_input_that_only_the_fused_model_refuses_fails(tmp_path):
    feed = voxels()
    feed["coords"][3] = feed["coords"][0]
    result = cf.verify(*pair(tmp_path, s.conv_model()), feed)
    assert "row 3 repeats the voxel" in result.failure.reason


def thresholded(g, logits):
    kept = g.Gather(g.NonZero(g.Greater(g.Gather(g.Erf(logits), 0, axis=1), 0.0)), 0)
    return [g.Tanh(g.Gather(logits, kept))]


def nudged(by, also=lambda model: None):
    def fault(model):
        bias = fused_nodes(model, "SparseConv3D")[1].inputs[2]
        change_constant(bias, lambda values: values + np.float32(by))
        also(model)

    return fault


@pytest.fixture(scope="module")
def on_the_edge():
    """A model that keeps rows by a logit, and an input for which one logit is just below zero."""
    (logits,) = run_original(two_convolutions(), feed := voxels())
    model = two_convolutions(thresholded)
    name = [node for node in model.graph.node if node.op_type == "Gemm"][1].input[2]
    bias = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    shift = logits[7, 0] + np.float32(1e-5)
    bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) - shift, name))
    return model, feed


def test_rounding_across_a_threshold_is_reported_as_that(tmp_path, on_the_edge):
    model, feed = on_the_edge
    paths = pair(tmp_path, model, nudged(2e-5))
    result = cf.verify(*paths, feed)
    assert result.passed
    (crossing,) = result.crossings
    assert crossing.node.startswith("Greater")
    assert "[7] is" in crossing.detail
    assert "across a threshold" in str(result)
    (changed,) = result.changed
    rows = changed.shape[0]
    change = f"is float32[{rows + 1}, 5], not float32[{rows}, 5]"
    content = json.loads(result.to_json())
    assert (content["passed"], content["same_outputs"]) == (True, False)
    for text in (str(result), content["summary"], content["trials"][0]["changed"][0]["difference"]):
        assert change in text
        assert "same outputs" not in text
    strict = cf.verify(*paths, feed, strict=True)
    assert (strict.passed, strict.failure.layer) == (False, None)


def test_a_crossing_hides_no_fault_before_or_after_it(tmp_path, on_the_edge):
    def after(model):
        fused_nodes(model, "Tanh")[0].op_type = "Sin"

    model, feed = on_the_edge
    assert cf.verify(*pair(tmp_path, model, nudged(0.01)), feed).failure.layer
    assert "Sin node" in cf.verify(*pair(tmp_path, model, nudged(2e-5, after)), feed).failure.reason


def test_a_divisor_near_zero_is_reported_as_that(tmp_path):
    model = two_convolutions(lambda g, x: [g.Div(1.0, x)])
    result = cf.verify(*pair(tmp_path, model, nudged(2e-5)), voxels())
    assert result.passed
    assert [crossing.kind for crossing in result.crossings] == ["division"]
    assert f"elements differ, by up to {result.changed[0].absolute_error:.3g}" in result.summary


def test_rounding_to_a_narrower_float_is_a_crossing(tmp_path):
    model = two_convolutions(lambda g, x: [g.Cast(g.Transpose(g.Cast(x, to=10)), to=1)])
    result = cf.verify(*pair(tmp_path, model, nudged(2e-5)), voxels())
    assert result.passed
    assert result.crossings[0].node.startswith("Cast")


def test_a_crossing_is_found_in_a_branch(tmp_path, on_the_edge):
    inner, feed = ir.from_proto(on_the_edge[0]).graph, on_the_edge[1]
    (g, *outer), empty = s.start(), Graph()
    ir.convenience.replace_all_uses_with(list(inner.inputs), outer)
    inner.inputs.clear()
    nothing = empty.returning(empty.Identity(np.zeros((0, 5), np.float32)))
    model = g.model(g.If(g.Equal(g.rows(outer[0]), 0), then_branch=nothing, else_branch=inner))
    result = cf.verify(*pair(tmp_path, model, nudged(2e-5)), feed)
    assert result.passed
    assert result.crossings[0].node.startswith("Greater")


def test_magnified_rounding_fails_with_no_layer_blamed(tmp_path):
    model = two_convolutions(lambda g, x: [g.Sin(g.Mul(x, 1000.0))])
    paths = pair(tmp_path, model, nudged(2e-5))
    failure = cf.verify(*paths, voxels()).failure
    assert (failure.layer, "magnifies their rounding" in failure.reason) == (None, True)
    assert cf.verify(*paths, voxels(), tolerance=0.1)


@pytest.mark.parametrize("inputs", [None, voxels()])
@pytest.mark.parametrize(
    "blank",
    [
        lambda g, x: [g.NonZero(g.Greater(x, 1e30))],
        lambda g, x: [g.Sqrt(g.Sub(x, 1e30))],
    ],
)
def test_nothing_compared_is_no_pass(tmp_path, blank, inputs):
    with pytest.raises(cf.InputError, match="finite element"):
        cf.verify(*pair(tmp_path, two_convolutions(blank)), inputs, voxels=40)


def test_one_empty_output_is_noted(tmp_path):
    model = two_convolutions(lambda g, x: [x, g.NonZero(g.Greater(x, 1e30))])
    result = cf.verify(*pair(tmp_path, model), voxels())
    assert result.passed
    assert f"not compared, for want of a finite element: '{model.graph.output[1].name}'" in str(
        result
    )


def test_zeros_alone_are_no_pass(tmp_path):
    model = two_convolutions(lambda g, x: [g.Relu(g.Sub(x, 1e3))])
    with pytest.raises(cf.InputError, match="nothing was compared but zeros"):
        cf.verify(*pair(tmp_path, model), voxels())
    model = two_convolutions(lambda g, x: [x, g.Relu(g.Sub(x, 1e3))])
    assert "only zeros were compared" in cf.verify(*pair(tmp_path, model), voxels()).summary


def int8_weight(g, *shape):
    steps = np.random.default_rng(1).integers(-127, 128, shape).astype(np.int8)
    return g.DequantizeLinear(steps, np.full(shape[1], 0.003, np.float32), axis=1)


def test_the_optimiser_is_no_reference_and_is_not_blamed_on_the_fusion(tmp_path):
    g, feats, coords = s.start(channels=32)
    rows = g.Flatten(s.masked_rows(g, feats, s.checked_table(g, coords)))
    hidden = g.Tanh(g.MatMul(rows, int8_weight(g, 27 * 32, 32)))
    model = g.model(g.MatMul(hidden, int8_weight(g, 32, 32)))
    result = cf.verify(*pair(tmp_path, model), feed := voxels(channels=32))
    assert result.same_outputs
    assert result.trials[0].outputs[0].error < 1e-5
    wrong = planting.set_attribute("SparseConv3D", "activation", "relu")
    assert cf.verify(*pair(tmp_path, model, wrong), feed).failure.layer


def test_a_failed_check_is_a_refusal(capsys):
    g, feats, _ = s.start()
    model = ir.from_proto(g.model(g.Neg(feats), g.Greater(g.rows(feats), 200)))
    assertions.require(model.graph, {"there are over 200 rows": model.graph.outputs.pop()})
    ir.save(ir.passes.common.NameFixPass()(model).model, "m.onnx")
    np.savez("in.npz", **voxels())
    assert command("run", "m.onnx", "--inputs", "in.npz") == 2
    assert capsys.readouterr().err.endswith(
        "error: the model requires that there are over 200 rows\n"
    )


def test_a_layer_that_is_narrower_than_its_original_fails(tmp_path):
    def halve(model):
        (conv,) = fused_nodes(model, "SparseConv3D")
        half, wide = ir.val("half", ir.DataType.FLOAT16), conv.outputs[0]
        casts = [ir.node("Cast", [value], {"to": half.dtype}) for value in conv.inputs[:3]]
        inputs = [*(cast.outputs[0] for cast in casts), conv.inputs[3]]
        narrow = ir.Node(conv.domain, conv.op_type, inputs, conv.attributes, outputs=[half])
        result = ir.val(wide.name, wide.dtype, wide.shape)
        back = ir.node("Cast", [half], {"to": wide.dtype}, outputs=[result])
        model.graph.extend([*casts, narrow, back])
        model.graph.outputs[0] = result
        model.graph.remove(conv, safe=True)

    result = cf.verify(*pair(tmp_path, s.conv_model(), halve), voxels())
    assert 1e-4 < result.trials[0].outputs[0].error < 1e-2
    assert not result


def test_outputs_in_another_order_are_refused(tmp_path):
    model = two_convolutions(lambda g, x: [x, g.Neg(x)])
    paths = pair(tmp_path, model, lambda m: m.graph.outputs.append(m.graph.outputs.pop(0)))
    with pytest.raises(cf.ModelError, match="has the outputs"):
        cf.verify(*paths, voxels())


def test_bfloat16_strings_and_sequences_are_compared(tmp_path):
    def model(factor):
        g = Graph()
        x = g.input("x", ir.DataType.BFLOAT16, ["n", 2])
        return g.model(g.Cast(g.Mul(g.Cast(x, to=1), factor), to=16))

    def listed(axis):
        g = Graph()
        words, x = g.input("words", ir.DataType.STRING, [2]), g.input("x", 1, [2, 2])
        outputs = g.Identity(words), g.SplitToSequence(x, axis=axis, keepdims=0)
        outputs[0].name, outputs[1].name = "same", "parts"
        return g.model(*outputs)

    for build, right, wrong, inputs in (
        (model, 2.0, 3.0, None),
        (listed, 0, 1, {"words": ["a", "bc"], "x": np.float32([[1, 2], [3, 4]])}),
    ):
        for name, proto in (("a.onnx", build(right)), ("b.onnx", build(wrong))):
            if build is model:
                proto.graph.node[-1].output[0] = proto.graph.output[0].name = "y"
            onnx.save(proto, name)
        assert cf.verify("a.onnx", "a.onnx", inputs, voxels=21)
        assert not cf.verify("a.onnx", "b.onnx", inputs, voxels=21)


def test_an_original_that_kills_its_process_is_an_error(tmp_path, monkeypatch):
    def die_first(pipe):
        os.kill(started[-1].pid, signal.SIGKILL)
        started[-1].wait()
        return receive(pipe)

    started, receive, start = [], runners.worker.receive, subprocess.Popen
    paths = pair(tmp_path, s.conv_model())
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1]
    )
    monkeypatch.setattr(runners.worker, "receive", die_first)
    with pytest.raises(cf.InputError, match=r"the original cannot run on .* died \(Killed"):
        cf.verify(*paths, voxels())


def test_vectors_are_tests_of_one_node_each(tmp_path):
    original, fused = pair(tmp_path, DECODER)
    feeds = [original.with_name(f"feed_{number}.npz") for number in range(2)]
    assert command("verify", original, fused, "--inputs", *feeds, "--save-vectors", "vectors") == 0
    folders = sorted(Path("vectors").iterdir())
    assert len(folders) == 7
    for folder in folders:
        model = onnx.load(folder / "model.onnx")
        onnx.checker.check_model(model, full_check=True)
        assert [node.domain for node in model.graph.node] == ["com.companionforge"]
        for data in (folder / "test_data_set_0", folder / "test_data_set_1"):
            results = cf.create_session(model).run(None, tensors(data, "input"))
            for actual, wanted in zip(results, tensors(data, "output").values(), strict=True):
                np.testing.assert_array_equal(actual, wanted, strict=True)
    assert command("verify", original, fused, "--save-vectors", "vectors") == 2


def test_test_data_folders_are_read_by_name_or_by_number(tmp_path):
    for number, named in enumerate((True, False)):
        (folder := Path(f"data/test_data_set_{number}")).mkdir(parents=True)
        for slot, (name, array) in enumerate(voxels(number, 50 + number).items()):
            tensor = onnx.numpy_helper.from_array(array, name if named else None)
            onnx.save_tensor(tensor, folder / f"input_{slot}.pb")
    result = cf.verify(*pair(tmp_path, s.conv_model()), "data")
    assert result.passed
    assert [trial.inputs["coords"] for trial in result.trials] == [(50, 4), (51, 4)]


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def saved(**changes):
    arrays = {name: x for name, x in (voxels() | changes).items() if x is not None}
    return lambda path: np.savez(path, **arrays)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (
            saved(feats=None, features=voxels()["feats"]),
            "'features', which is no input, and it lacks 'feats'",
        ),
        (saved(coords=np.zeros((150, 3), np.int32)), "shape [150, 3], but the model takes [n, 4]"),
        (saved(coords=np.zeros(150, np.int32)), "shape [150], but"),
        (
            saved(coords=np.zeros((9, 4), np.int32)),
            "'coords' has 9 along the axis n, but 'feats' has 150",
        ),
        (saved(feats=np.zeros((150, 4))), "'feats' is float64, but the model takes float32"),
        (saved(feats=np.array([Bomb()])), "cannot read 'feats': Object arrays"),
        (lambda path: path.write_bytes(pickle.dumps(Bomb())), "not a whole .npz"),
        (lambda path: path.write_bytes(b""), "not a whole .npz"),
        (lambda path: None, "cannot read in.npz: No such file"),
        (lambda path: path.mkdir(), "holds no input_0.pb"),
    ],
)
def test_a_bad_npz_gets_one_line(capsys, write, message):
    onnx.save(s.conv_model(), "m.onnx")
    write(Path("in.npz"))
    for words in (
        ["run", "m.onnx", "-o", "out.npz"],
        ["verify", "m.onnx", "m.onnx"],
        ["bench", "m.onnx", "m.onnx"],
    ):
        assert command(*words, "--inputs", "in.npz") == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert not Path("unpickled").exists()
    assert not Path("out.npz").exists()


def test_functions_defaults_and_text_formats_are_followed(tmp_path):
    inner = two_convolutions()
    constants = [
        onnx.helper.make_node("Constant", [], [x.name], value=x) for x in inner.graph.initializer
    ]
    signature = (["feats", "coords"], [inner.graph.output[0].name])
    nodes = [*constants, *inner.graph.node]
    function = onnx.helper.make_function("local", "Block", *signature, nodes, inner.opset_import)
    g, feats, coords = s.start()
    g.graph.opset_imports["local"] = 1
    g.graph.inputs.append(gain := g.constant(2.0))
    gain.dtype, gain.shape = ir.DataType.FLOAT, ir.Shape([])
    model = g.model(
        g.Mul(g.Block(feats, coords, domain="local"), gain), functions=[ir.from_proto(function)]
    )
    onnx.save(model, "in.textproto")
    assert cf.optimize_file("in.textproto", "out.onnx", verify=True).verified
    planting.wrong_weight(1)(fused := ir.load("out.onnx"))
    ir.save(fused, "out.onnx")
    result = cf.verify("in.textproto", "out.onnx", voxels() | {gain.name: np.float32(3)})
    assert result.failure.layer == fused_nodes(fused, "SparseConv3D")[1].name


def test_a_partly_fused_original_is_noted(tmp_path):
    onnx.save(two_convolutions(), "in.onnx")
    cf.optimize_file("in.onnx", "half.onnx", skip=["combine.*"])
    report = cf.optimize_file("half.onnx", "out.onnx", verify=voxels())
    assert "the original has fused nodes too" in report.numerics


def test_models_that_are_no_pair_are_refused(tmp_path):
    original, fused = pair(tmp_path, s.conv_model())
    with pytest.raises(cf.ModelError, match="give the unfused model first"):
        cf.verify(fused, original)
    with pytest.raises(cf.ModelError, match="has the inputs"):
        cf.verify(TESTDATA / "conv/table_input/dynamo.onnx", fused)


@pytest.fixture
def external():
    """A model in another folder, with its weights in a file beside it."""
    Path("far").mkdir()
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 256}
    onnx.save(two_convolutions(), "far/in.onnx", **options)
    return "far/in.onnx"


def test_optimize_verifies_external_weights_in_place(external, capsys):
    assert command("optimize", external, "--dry-run") == 0
    assert "Numerics: not checked" in capsys.readouterr().out
    assert cf.optimize_file(external, None, verify=voxels()).verified
    assert command("optimize", external, "-o", external, "--verify", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["verified"]
    assert report["numerics"].startswith("checked, same outputs on ")
    assert not cf.optimize_file(external, None, verify=True).verified  # nothing is left to fuse


def test_optimize_writes_nothing_on_a_failure(external, capsys):
    Path("wrong.py").write_text(
        "from onnxscript.rewriter import RewriteRule\n"
        "PACK = [RewriteRule(lambda op, x: op.Relu(x), lambda op, x: op.Abs(x), name='my.wrong')]"
    )
    Path("far/out.onnx").write_text("precious")
    before = {path: path.read_bytes() for path in Path("far").iterdir()}
    options = ["--rules", "wrong.py", "--verify", "--report", "far/report.json"]
    assert command("optimize", external, "-o", "far/out.onnx", *options) == 1
    assert "but Abs node" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path("far").iterdir()} == before


def test_run_writes_the_outputs_and_over_no_input(external, capsys):
    np.savez("in.npz", **voxels())
    cf.optimize_file(external, "fused.onnx")
    for model, target in ((external, "before.npz"), ("fused.onnx", "after.npz")):
        assert command("run", model, "--inputs", "in.npz", "-o", target) == 0
    assert "float32[150, 5]" in capsys.readouterr().out
    (before,), (after,) = (np.load(name).values() for name in ("before.npz", "after.npz"))
    np.testing.assert_allclose(after, before, atol=1e-4)
    for target in ("in.npz", "fused.onnx", "far/weights"):
        assert command("run", external, "--inputs", "in.npz", "-o", target) == 2


def test_bench_measures_the_model_and_each_layer(external):
    cf.optimize_file(external, "fused.onnx")
    result = cf.bench(external, "fused.onnx", voxels(), repeats=1)
    assert [layer.op for layer in result.layers] == ["SparseConv3D"] * 2
    costs = [cost for x in (result.model, *result.layers) for cost in (x.original, x.fused)]
    assert all(cost.seconds > 0 for cost in costs)
    assert json.loads(result.to_json())["model"]["fused"]["seconds"] == result.model.fused.seconds
    assert "whole model" in str(result)


def test_a_fault_that_shows_only_below_zero_is_found(tmp_path):
    def unsigned(model):
        (node,) = fused_nodes(model, "SparseWindowAttention")
        node.prepend(clamp := ir.node("Abs", [node.inputs[3]]))
        node.replace_input_with(3, clamp.outputs[0])

    result = cf.verify(*pair(tmp_path, planting.attention_model(), unsigned), voxels=80)
    assert (result.passed, result.trials[-1].label) == (False, "made up, across zero")
