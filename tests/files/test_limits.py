"""Small files that ask for much are refused or left alone, and large ones take little memory."""

import json
import math
import runpy
import subprocess
import sys
from pathlib import Path

import onnx
import onnx_ir as ir
import pytest
import spellings as s
from building import FLOAT, TESTDATA, Graph
from onnx import helper

import companionforge_rewrite as cf
from companionforge_rewrite import files, limits
from companionforge_rewrite.analysis import constants, evaluate
from companionforge_rewrite.engine.functions import inline
from companionforge_rewrite.errors import ModelError

MODELS = runpy.run_path(TESTDATA.parent / "benchmarks/files.py")


def nested_branches(depth):
    model = MODELS["plain"](1)
    model.graph.input.append(helper.make_tensor_value_info("flag", onnx.TensorProto.BOOL, []))
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["flag"], output=[f"y{level}"])
        for name in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.node.add(op_type="Relu", input=["x0"], output=[f"{name}{level}"])
            graph.output.append(helper.make_tensor_value_info(f"{name}{level}", FLOAT, ["n"]))
    return model


def nested_calls(depth, calls, last=None):
    """Each function calls the next one so many times."""
    model = MODELS["calls"](1)
    del model.functions[:]
    for level in range(depth):
        op, domain = (f"F{level + 1}", "local") if level + 1 < depth else last or ("Relu", "")
        body = [helper.make_node(op, [f"v{n}"], [f"v{n + 1}"], domain=domain) for n in range(calls)]
        signature = "local", f"F{level or ''}", ["v0"], [f"v{calls}"]
        model.functions.append(helper.make_function(*signature, body, model.opset_import))
    return model


def many_nodes():
    """Two messages one after the other read as one, with the nodes of both."""
    one = onnx.ModelProto(graph=onnx.GraphProto(node=[onnx.NodeProto(op_type="Relu")]))
    return MODELS["plain"](1).SerializeToString() + one.SerializeToString() * limits.MAX_NODES


def expanded_constant():
    g, feats, _ = s.start()
    huge = g.Expand(1.0, [10**6, 10**6])
    return g.model(g.Add(feats, g.ReduceSum(huge)), g.NonZero(huge), g.CumSum(huge, 0))


def expanded_weight():
    g = Graph()
    feats, table = g.input("feats", FLOAT, ["n", 10**5]), g.input("table", 7, ["n", 27])
    rows = g.Flatten(s.masked_rows(g, feats, table))
    return g.model(g.MatMul(rows, g.Expand(0.5, [27 * 10**5, 10**5])))


CAPPED = """
import contextlib, io, json, resource, sys, time
from pathlib import Path
from companionforge_rewrite import api, cli

def status(field):
    return int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0]) * 1024

resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
start, results = status("VmHWM"), {}
for name in sys.argv[1:]:
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        code = cli.main(["optimize", name, "-o", "out.onnx"])
    results[name] = code, out.getvalue(), status("VmHWM") - start
print(json.dumps(results))
"""


def optimize_capped(folder, models):
    """The status, the message and the peak memory so far, with 1 GiB to spare and 60 s of CPU."""
    for name, model in models.items():
        content = model if isinstance(model, bytes) else model.SerializeToString()
        Path(folder, name).write_bytes(content)
    command = [sys.executable, "-c", CAPPED, *models]
    return json.loads(
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout
    )


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@on_linux
def test_each_limit_holds_under_a_cap_on_memory_and_time(tmp_path):
    deep_text = "g () => () {" + "y = If <then_branch = g () => () {" * 10**5
    cases = {
        "nodes": (many_nodes(), 2, "limit of 1,000,000 nodes"),
        "calls of calls": (nested_calls(20, 10), 2, "limit of 1,000,000 nodes"),
        "deep calls": (nested_calls(2000, 1), 2, "deeper than the limit of 30"),
        "recursion": (nested_calls(2, 1, ("F", "local")), 2, "in a cycle"),
        "deepest branches": (nested_branches(30), 0, ""),
        "deep branches": (nested_branches(31), 2, "deeper than the limit of 30"),
        "deeper than protobuf": (nested_branches(40), 2, "deeper than the limit of 30"),
        "deep.onnxtxt": (deep_text.encode(), 2, "deeper than the limit of 30"),
        "deep.textproto": (b"graph {" + b"node { attribute { g {" * 10**4, 2, "deeper than"),
        "deep.json": (b'{"graph": ' + b'{"node": [{"attribute": [{"g": ' * 10**4, 2, "deeper than"),
        "constant": (expanded_constant(), 0, ""),
        "weight": (expanded_weight(), 0, "past the limit of 33,554,432"),
        "masks": (MODELS["masks"](1000), 0, ""),
    }
    results = optimize_capped(tmp_path, {name: case[0] for name, case in cases.items()})
    for name, (_, status, message) in cases.items():
        assert (results[name][0], message in results[name][1]) == (status, True), results[name]


@on_linux
def test_weights_are_not_held_in_memory(tmp_path):
    """Each model has over 130 MB of them."""
    models = {
        "int4": MODELS["one_weight"](tmp_path / "int4.data", 2**14 + 2, onnx.TensorProto.INT4),
        "convolutions": MODELS["convolutions"](tmp_path / "conv.data", 19, 256),
    }
    results = optimize_capped(tmp_path, models)
    assert "19 x SparseConv3D" in results["convolutions"][1]
    assert [(status, peak < 70e6) for status, _, peak in results.values()] == [(0, True)] * 2
    for data in tmp_path.glob("*.data"):
        data.unlink()


def reordered_taps(_):
    g, feats, coords = s.start()
    table = s.checked_table(g, coords, s.offsets()[::-1].copy())
    return g.model(g.Mul(s.one_product(g, s.masked_rows(g, feats, table)), g.weight(5)))


@pytest.mark.parametrize("build", [lambda data: MODELS["convolutions"](data, 2, 7), reordered_taps])
def test_weights_that_are_made_in_pieces_are_the_same(tmp_path, monkeypatch, build):
    monkeypatch.chdir(tmp_path)
    onnx.save(build(Path("in.data")), "in.onnx")
    assert cf.optimize_file("in.onnx", "out.onnx").combined
    whole, sizes, tiles = onnx.load("out.onnx"), [], evaluate._tiles

    def watched(box):
        sizes.append(math.prod(side.stop - side.start for side in box))
        return tiles(box)

    monkeypatch.setattr(evaluate, "_tiles", watched)
    monkeypatch.setattr(evaluate, "_TILE", 50)
    monkeypatch.setattr(files.tensors, "SLAB", 400)
    monkeypatch.setattr(files.saving, "MAX_EMBEDDED_BYTES", 0)
    monkeypatch.setattr(constants, "MAX_FOLDED", 400)
    cf.optimize_file("in.onnx", "out.onnx")
    assert 50 < max(sizes) <= 400
    assert not cf.diff(whole, "out.onnx").changes


def test_a_model_in_memory_meets_the_limit_before_it_is_inlined():
    with pytest.raises(ModelError, match="limit of 1,000,000 nodes"):
        cf.optimize(ir.from_proto(nested_calls(20, 10)))


def test_the_inliner_never_has_to_search_for_a_free_name():
    """Its search takes quadratic time, and would skip `_1`."""
    model = ir.from_proto(MODELS["calls"](3))
    inline(model)
    assert [node.name for node in model.graph][::2] == ["Neg", "Neg_1", "Neg_2"]
