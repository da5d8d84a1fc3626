"""Fused nodes count as they are called."""

import onnx
import onnx_ir as ir
import pytest
from onnx_ir.passes.common import InlinePass

import companionforge_rewrite as cf

OURS = 'com.companionforge.SparseConv3D<form = "indexed">'
IMPORTS = '["": 21, "my": 1, "com.companionforge": 1]'
FUNCTIONS = {
    ("Layer", ""): f"b = {OURS}(a, k)",
    ("Layer", "plain"): "b = Mul(a, k)",
    ("Twice", ""): "m = my.Layer(a, k) r = Relu(m) b = my.Layer(r, k)",
    ("Once", ""): "m = my.Layer(a, k) r = Relu(m) b = Mul(r, k)",
    ("Formed", ""): "b = com.companionforge.SparseConv3D<form: string = @form>(a, k)",
}


def model(body):
    functions = " ".join(
        f'<domain: "my", overload: "{overload}", opset_import: {IMPORTS}> '
        f'{name} <form: string = "indexed"> (a, k) => (b) {{ {text} }}'
        for (name, overload), text in FUNCTIONS.items()
    )
    return onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: {IMPORTS}> g (float[n] x, bool c) => (float[n] y) "
        f"<float[1] v = {{1}}, float[1] w = {{2}}> {{ {body} }} {functions}"
    )


def branch(then):
    return (
        f"y = If<then_branch = g1() => (float[n] t) {{ {then} }}, "
        "else_branch = g2() => (float[n] e) { e = my.Layer(x, w) }>(c)"
    )


LOSSES = {
    "one of two calls": ("h = my.Layer(x, v) y = my.Layer(h, w)", "h = my.Layer(x, v) y = Neg(h)"),
    "the only call": ("y = my.Layer(x, v)", "y = Mul(x, v)"),
    "another overload": ("y = my.Layer(x, v)", "y = my.Layer:plain(x, v)"),
    "a nested call": ("y = my.Twice(x, v)", "y = my.Once(x, v)"),
    "a call in a branch": (branch("t = my.Twice(x, v)"), branch("t = my.Layer(x, v)")),
    "a call that is not used": ("y = my.Layer(x, v)", "h = my.Layer(x, v) y = Mul(x, v)"),
    "a node that is not used": (f"y = {OURS}(x, v)", f"h = {OURS}(x, v) y = Mul(x, v)"),
    "one gained elsewhere": (
        "h = my.Layer(x, v) y = Mul(h, w)",
        "h = Mul(x, v) y = my.Layer(h, w)",
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_fused_node_that_no_longer_runs_is_lost(tmp_path, name):
    before, after = map(model, LOSSES[name])
    cf.snapshot(before, baseline := tmp_path / "baseline.json")
    for old in (before, baseline):
        result = cf.diff(old, after)
        assert result.counts["lost_fusion"] == 1
    assert "SparseConv3D" in result.to_html()
    with pytest.raises(AssertionError, match="lost fusion"):
        cf.assert_same_graph(after, baseline, fail_on="lost-fusions")
    assert cf.diff(after, before).fails("lost-fusions") == (name == "one gained elsewhere")


@pytest.mark.parametrize(
    "body", ["h = my.Twice(x, v) y = my.Formed(h, w)", branch("t = my.Twice(x, v)"), "y = Neg(x)"]
)
def test_inlining_and_outlining_lose_nothing(body):
    called = model(body)
    inlined = InlinePass()(ir.from_proto(called)).model
    inlined.functions.clear()
    for result in (cf.diff(called, inlined), cf.diff(inlined, called)):
        assert not result.same
        assert result.counts.keys().isdisjoint(["lost_fusion", "fusion"])


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (lambda m: m.graph.initializer, "the initializer 'v'"),
        (lambda m: m.graph.node[0].attribute, "the attribute 'alpha'"),
        (lambda m: m.functions, "the function 'Layer'"),
    ],
)
def test_a_name_that_is_defined_twice_is_refused(parts, cause):
    right, wrong = (model("y = Elu<alpha = 2.0>(x)") for _ in range(2))
    parts(wrong).insert(0, parts(right)[0])
    with pytest.raises(cf.ModelError, match=f"it defines {cause} twice"):
        cf.diff(right, wrong)
