"""What reaches the user's model, and what never does."""

import os
import subprocess
import sys

import numpy as np
import onnx_ir as ir
import pytest
import spellings as s
from building import BOOL, FLOAT, INT32, TESTDATA, Graph, forms, fuse, op_types, reasons, voxels

import companionforge_rewrite as cf

FEEDS = [voxels(0), voxels(1, count=30)]


def conv(g, feats, coords):
    return s.one_product(g, s.masked_rows(g, feats, s.checked_table(g, coords)), out=4)


def test_the_rest_of_the_model_is_left_as_it_was():
    g, feats, coords = s.start()
    g.Tanh(g.weight(3))  # never used
    hidden = g.Clip(g.Gemm(feats, g.weight(4, 4), transB=1), 0.0, 6.0)
    model = g.model(g.Identity(conv(g, hidden, coords)))
    model.graph.node[-2].name = "encoder.conv"
    model.graph.node[-2].metadata_props.add(key="namespace", value="Encoder")
    fused, report = fuse(model, FEEDS)
    assert fused.graph.node[:3] == model.graph.node[:3]
    assert fused.graph.node[-1] == model.graph.node[-1]
    assert fused.graph.node[-2].name == report.layers[0].node == "encoder.conv/SparseConv3D"
    assert fused.graph.node[-2].metadata_props == model.graph.node[-2].metadata_props
    assert {entry.domain for entry in fused.opset_import} == {"", cf.helpers.DOMAIN}


def test_an_ir_model_with_nothing_to_fuse_is_untouched():
    g, feats, _ = s.start()
    model = ir.from_proto(g.model(g.Gemm(feats, g.weight(4, 4))))
    before = ir.to_proto(model)
    assert not cf.optimize(model).layers
    assert ir.to_proto(model) == before


def test_layers_in_branches_share_a_table_from_outside():
    g, feats, coords = s.start()
    flag, table, branches = g.input("flag", BOOL, []), s.checked_table(g, coords), {}
    for name in ("then_branch", "else_branch"):
        inner = Graph()
        rows = s.masked_rows(inner, inner.Relu(feats) if name == "then_branch" else feats, table)
        branches[name] = inner.returning(s.one_product(inner, rows))
    feeds = [FEEDS[0] | {"flag": np.array(value)} for value in (True, False)]
    fused, report = fuse(g.model(g.If(flag, **branches)), feeds)
    assert forms(report) == ["coordinate"] * 2
    assert op_types(fused) == ["If"]


def test_a_layer_in_a_loop():
    g, feats, coords = s.start()
    body = Graph()
    body.input("step", 7, [])
    going, state = body.input("going", BOOL, []), body.input("state", FLOAT, ["n", 4])
    body = body.returning(body.Identity(going), conv(body, state, coords))
    out = g.Loop(2, True, feats, body=body)
    out.type, out.shape = feats.type, feats.shape
    assert forms(fuse(g.model(out), FEEDS)[1]) == ["coordinate"]


def as_function(name, build):
    g = Graph()
    g.returning(build(g, g.input("a", FLOAT, None), g.input("b", INT32, None)))
    for value in list(g.graph.initializers.values()):
        constant = ir.node("Constant", [], {"value": value.const_value})
        g.graph.insert_before(g.graph[0], constant)
        value.replace_all_uses_with(constant.outputs[0])
    g.graph.initializers.clear()
    return ir.Function("local", name, graph=g.graph, attributes=[])


def test_only_functions_that_hold_a_layer_are_inlined():
    functions = [as_function("Layer", conv), as_function("Act", lambda g, x, _: g.Relu(x))]
    g, x, coords = s.start()
    g.graph.opset_imports["local"] = 1
    for name in ("Layer", "Act", "Layer"):
        x = getattr(g, name)(x, coords, domain="local")
    fused, _ = fuse(g.model(x, functions=functions), FEEDS)
    assert op_types(fused) == ["SparseConv3D", "Act", "SparseConv3D"]
    assert [function.name for function in fused.functions] == ["Act"]


def test_a_deep_graph_needs_no_recursion():
    g, feats, coords = s.start()
    for _ in range(1500):
        feats, coords = g.Add(feats, 0.001), g.Neg(coords)
    assert fuse(g.model(conv(g, feats, coords)), FEEDS[:1], tolerance=1e-3)[1].layers


def test_an_old_opset_is_left_with_a_reason():
    g, feats, _ = s.start(opset=11)
    with pytest.warns(cf.OpsetWarning):
        assert "opset 11" in reasons(cf.optimize(g.model(g.Relu(feats))))


def test_a_staged_rule_that_matches_its_own_output_is_stopped():
    forever = cf.rule("forever", cf.Stage.CANONICALISE, lambda op, x: op.Relu(x))(
        lambda op, x: op.Relu(x)
    )
    g, feats, _ = s.start()
    with pytest.raises(cf.RuleError, match="forever keeps matching"):
        cf.optimize(g.model(g.Relu(feats)), forever)


def test_a_users_canonical_rule_lets_the_built_in_ones_see_through_an_op():
    @cf.rule("mine.mean", cf.Stage.CANONICALISE, lambda op, x: op.Mean(x))
    def mean_of_one(op, x):
        return x

    g, feats, coords = s.start()
    rows = g.Mean(s.masked_rows(g, feats, s.checked_table(g, coords)))
    model = g.model(g.Mean(s.one_product(g, rows)))
    assert not fuse(model, [])[1].layers
    fused, _ = fuse(model, FEEDS, rules=[*cf.builtin_rules(), mean_of_one])
    assert op_types(fused) == ["SparseConv3D", "Mean"]


def test_output_is_the_same_for_any_hash_seed_and_needs_no_heavy_import(tmp_path):
    script = (
        "import sys, companionforge_rewrite as cf; cf.optimize_file(*sys.argv[1:]);"
        "assert not {'torch', 'triton', 'numba'} & set(sys.modules)"
    )
    for seed in "12":
        command = [sys.executable, "-c", script, TESTDATA / "conv/grid4d_tap_loop/slim.onnx"]
        environment = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([*command, tmp_path / f"{seed}.onnx"], check=True, env=environment)
    assert (tmp_path / "1.onnx").read_bytes() == (tmp_path / "2.onnx").read_bytes()
