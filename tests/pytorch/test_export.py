"""`export` itself: names, dynamic axes, the check, and what is left when it fails."""

import collections
import contextlib
import re
import subprocess
import sys
import threading
import types

import onnx
import pytest
import torch
from building import op_types
from pytorch.modules import Lambda, as_feed, example
from torch import nn

import companionforge_rewrite as cf
from companionforge_rewrite import files
from companionforge_rewrite.errors import InputError
from companionforge_rewrite.pytorch import ExportError, checking, export, layers


def shapes(values):
    return {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in values
    }


def test_inputs_and_outputs_are_named_and_only_voxel_counts_are_dynamic(tmp_path):
    class Nested(nn.Module):
        def forward(self, batch, factor, *, fine, style):
            out = batch["feats"].mul_(factor) + style
            pair = collections.namedtuple("Pair", "sum count")(out, len(fine))
            return {"pair": pair, "fine": fine, "rest": [None, batch["coords"] + 1]}

    (feats, coords), path = example(), tmp_path / "model.onnx"
    kwargs = {"style": torch.ones(1, 4), "fine": coords[:40, 1:]}
    assert export(Nested(), ({"feats": feats, "coords": coords}, 2), path, kwargs) is None
    graph = onnx.load(path).graph
    assert shapes(graph.input) == {
        "batch_feats": ["voxels", 4],
        "batch_coords": ["voxels", 4],
        "fine": ["voxels_2", 3],
        "style": [1, 4],
    }
    assert list(shapes(graph.output)) == ["pair_sum", "pair_count", "fine_out", "rest_1"]
    assert torch.equal(feats, example()[0])


def test_the_module_stays_as_it_was_and_the_file_holds_none_of_its_source(tmp_path):
    class Caching(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.conv, self.known = nn.BatchNorm1d(4), layers.SubMConv3d(4, 9), {}
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, feats, coords):
            self.calls += 1
            self.known[0] = self.last = self.norm(feats)
            return self.conv(layers.SparseTensor(self.last, coords))

    module, path = Caching(), tmp_path / "model.onnx"
    module(*example())
    state, last = {name: x.clone() for name, x in module.state_dict().items()}, module.last
    report = export(module, example(), path, fuse=True, output_names=["a", "b"])
    assert report.counts == {"SparseConv3D": 1}
    assert report.layers[0].module == "conv"
    torch.testing.assert_close(dict(module.state_dict()), state)
    assert module.norm.training
    assert module.last is last is module.known[0]
    assert not {"int", "len"} & set(globals())
    assert b".py" not in path.read_bytes()
    assert list(tmp_path.iterdir()) == [path]
    wanted = module.eval()(*example(1, 99)).features
    actual = cf.create_session(path).run(["a"], as_feed(example(1, 99)))[0]
    torch.testing.assert_close(torch.from_numpy(actual), wanted)


def test_large_weights_go_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(files.saving, "MAX_EMBEDDED_BYTES", 0)
    module = Lambda(lambda feats, _, linear: linear(feats), nn.Linear(4, 300))
    export(module, example(), tmp_path / "model.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert op_types(onnx.load(tmp_path / "model.onnx")) == ["Gemm"]


class Frozen:
    """Hides the row count from the tracer."""

    def __call__(self, feats, coords):
        return feats / (150 if torch.compiler.is_compiling() else len(feats))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (Frozen(), r"differs from the module on fewer voxels: output\[0, 0\]"),
        (lambda feats, _: feats + torch.rand_like(feats), "differs from the module on the example"),
        (lambda f, _: sum(f[i] for i in range(len(f))), r"export.py:\d+ fixes the voxel count"),
        (lambda feats, c: sum(feats * n for n in c.unique()), r"data-dependent(.|\n)*c.unique"),
        (lambda feats, _: feats.view(150, 4), "fails on fewer voxels.*Give check_args"),
        (lambda feats, _: object(), "forward returns a object"),
    ],
)
def test_a_wrong_export_raises_and_leaves_the_old_file(function, message, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_text("old")
    with pytest.raises(ExportError, match=message):
        export(Lambda(function), example(), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_check_args_of_the_same_size_do_not_replace_a_second_count(tmp_path):
    with pytest.raises(ExportError, match="differs from the module on fewer voxels"):
        export(Lambda(Frozen()), example(), tmp_path / "model.onnx", check_args=[example(1)])


def test_a_layer_that_a_lambda_calls_is_exported_in_eval_mode_and_stays_as_it_was(tmp_path):
    norm, path = nn.BatchNorm1d(4), tmp_path / "model.onnx"
    export(Lambda(lambda feats, *_: norm(feats), norm), example(), path)
    assert (norm.training, norm.num_batches_tracked, norm.running_mean.any()) == (True, 0, False)
    (actual,) = cf.create_session(path).run(None, as_feed(example(1)))
    torch.testing.assert_close(torch.from_numpy(actual), norm.eval()(example(1)[0]))


def test_a_module_that_cannot_be_copied_says_so(tmp_path):
    with pytest.raises(ExportError, match="needs a deepcopy of the module"):
        export(Lambda(threading.Lock()), example(), tmp_path / "model.onnx")


def test_int_may_still_serve_as_a_dtype(tmp_path):
    export(Lambda(lambda _, coords: coords.to(int)), example(), tmp_path / "model.onnx")
    assert op_types(onnx.load(tmp_path / "model.onnx")) == ["Cast"]


class Clouds(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = layers.SubMConv3d(4, 4)

    def forward(self, a, b, a_coords, b_coords, queries):
        first, second = (self.conv(layers.SparseTensor(*x)) for x in ((a, a_coords), (b, b_coords)))
        return first.features / len(a), second.features / len(b), queries * len(queries)


def test_axes_share_a_name_only_where_the_module_needs_them_equal(tmp_path):
    def clouds(*counts):
        (a, a_coords), (b, b_coords), (queries, _) = (example(*x) for x in enumerate(counts))
        return a, b, a_coords, b_coords, queries

    export(module := Clouds(), clouds(90, 90, 90), path := tmp_path / "model.onnx", fuse=True)
    inputs = shapes(onnx.load(path).graph.input)
    assert [name for name, _ in inputs.values()] == [*["voxels", "voxels_2"] * 2, "voxels_3"]
    args, session = clouds(40, 70, 5), cf.create_session(path)
    feed = {name: x.numpy() for name, x in zip(inputs, args, strict=True)}
    results = tuple(map(torch.from_numpy, session.run(None, feed)))
    torch.testing.assert_close(results, module(*args))
    with pytest.raises(InputError, match="axis 0 of a is as long as axis 0 of a_coords"):
        session.run(None, feed | {"a": feed["b"]})


def test_rows_that_are_only_gathered_share_the_name_of_their_coords(tmp_path):
    module = Lambda(lambda feats, coords: feats[coords[:, 1].argsort(stable=True)])
    export(module, example(), tmp_path / "model.onnx")
    inputs = shapes(onnx.load(tmp_path / "model.onnx").graph.input)
    assert inputs == {"feats": ["voxels", 4], "coords": ["voxels", 4]}


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (example()[:1], {}, "do not fit forward"),
        ((1, 2), {}, "no argument is a tensor"),
        ((example()[0], example()[1].numpy()), {}, "coords is a ndarray"),
        ((layers.SparseTensor(*example()), 0), {}, "feats is a SparseTensor"),
        ((example()[0], types.SimpleNamespace(all=[*example()])), {}, "is a SimpleNamespace"),
        ((example()[0], collections.UserDict(all=example())), {}, "coords is a UserDict"),
        ((example()[0], 2), {"check_args": [(example()[0], 3)]}, "the model fixes {'coords': 2}"),
        (example(), {"dynamic_axes": {"feats": [0]}}, "must name each axis of feats"),
        (example(count=1), {}, "give 2 or more rows"),
        (example(), {"dynamic_axes": {"x": {0: "n"}}}, "the inputs are"),
        (example(), {"dynamic_axes": {"feats": {2: "n"}}}, "which it lacks"),
        (
            (example()[0], example(count=9)[1]),
            {"dynamic_axes": {"feats": {0: "n"}, "coords": {0: "n"}}},
            "'n' to axes of lengths",
        ),
        (example(), {"output_names": ["feats"]}, "a new name for each"),
        (example(), {"opset": 11}, "opset must be from 18"),
    ],
)
def test_bad_arguments_are_named(args, options, message, tmp_path):
    with pytest.raises(ExportError, match=message):
        export(Lambda(lambda feats, _: feats + 1), args, tmp_path / "model.onnx", **options)


@pytest.mark.parametrize(("error", "passes"), [(1e-6, True), (1e-1, False)])
def test_only_rounding_may_take_a_value_across_a_threshold(error, passes, tmp_path):
    feats, coords = example()
    feats[0, 0], path = 0, tmp_path / "model.onnx"
    export(Lambda(lambda feats, coords: coords[feats[:, 0] > 0]), (feats, coords), path)

    def eager(inputs):
        return {"output": inputs["coords"][inputs["feats"][:, 0] + error > 0]}

    inputs = {"feats": feats, "coords": coords}
    checker = checking.Checker(path, eager, 1e-4, is_fused=False)
    with contextlib.nullcontext() if passes else pytest.raises(ExportError, match="output is"):
        (difference,) = checker.check("it", inputs, eager(inputs))
        assert difference.startswith("output is int32[")


def test_an_output_that_a_threshold_changes_is_not_called_the_same(tmp_path):
    def forward(feats, coords):
        if len(feats) == 0:
            return coords
        return coords[feats[:, 0] + (0 if torch.compiler.is_compiling() else 1e-6) > 0]

    feats, coords = example()
    feats[0, 0] = 0
    kept = int((feats[:, 0] > 0).sum())
    told = rf"on the example, output is int32\[{kept}, 4\], not int32\[{kept + 1}, 4\]"
    with pytest.warns(UserWarning, match=told):
        report = export(Lambda(forward), (feats, coords), tmp_path / "model.onnx", fuse=True)
    assert re.search(told, str(report))
    assert "same outputs" not in str(report)


def test_without_torch_the_error_names_the_extra():
    code = "import sys; sys.modules['torch'] = None; import companionforge_rewrite.pytorch"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "`torch` extra" in result.stderr
