"""What is the same and what is not, from a model and from its snapshot."""

import copy

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from building import TESTDATA
from onnx import numpy_helper

import companionforge_rewrite as cf


def parse(body, head="(float[n] x, bool c) => (float[n] y)", extra="", functions="", opset=21):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "my": 1, "com.companionforge": 1]> '
        f"g {head} {f'<{extra}>' * bool(extra)} {{ {body} }} {functions}"
    )


def function(
    body="b = LeakyRelu<alpha: float = @p>(a)", attributes="p: float = 0.5, q: float = 2.0"
):
    return f'<domain: "my", opset_import: ["": 21]> F <{attributes}> (a) => (b) {{ {body} }}'


def call(text="y = my.F(x)", **changes):
    return parse(text, functions=function(**changes))


def branches(then="t = Neg(x)", otherwise="e = Neg(a)", before="a = Abs(x)"):
    return parse(
        f"{before} y = If<then_branch = g1() => (float[n] t) {{ {then} }}, "
        f"else_branch = g2() => (float[n] e) {{ {otherwise} }}>(c)"
    )


def loop(body):
    return parse(
        "y = Loop<body = g(int64 i, bool k, float[n] p, float[n] q) => (bool l, float[n] r) "
        f"{{ l = Identity(k) {body} }}>( , c, x, x)"
    )


def weighted(array, op="Mul"):
    model = parse(f"y = {op}(x, w)")
    model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), "w"))
    return model


def fused(attributes=""):
    return parse(
        f'y = com.companionforge.SparseConv3D<form = "coordinate"{attributes}>(x, x, x, c)'
    )


def many(value, dtype=np.float32):
    return weighted(np.array([1] * 20 + [value], dtype))


def nan_with(bits):
    return weighted(np.array([bits], np.uint32).view(np.float32))


def heads(first, second):
    return parse("y = Neg(x)", first), parse("y = Neg(x)", second)


def bodies(first, second, **options):
    return parse(first, **options), parse(second, **options)


KERNEL = "float[1,1,2] w = {1, 2}"
SAME = {
    "constant or initializer": (
        parse("w = Constant<value_floats = [1.0, 2.0]>() y = Mul(x, w)"),
        weighted(np.float32([1, 2])),
    ),
    "scalar constant": (parse("w = Constant<value_int = 3>() y = Mul(x, w)"), weighted(3)),
    "string constant": (
        parse('w = Constant<value_strings = ["a", "b"]>() y = Mul(x, w)'),
        weighted(np.array(["a", "b"], object)),
    ),
    "constant in another scope": (
        branches("k = Constant<value_float = 2.0>() t = Mul(x, k)"),
        branches("t = Mul(x, k)", before="a = Abs(x) k = Constant<value_float = 2.0>()"),
    ),
    "raw or typed data": (
        parse("y = Mul(x, w)", extra="float[1] w = {2}"),
        weighted(np.float32([2])),
    ),
    "default": bodies("y = LeakyRelu(x)", "y = LeakyRelu<alpha = 0.01>(x)"),
    "default of an old opset": bodies("y = Softmax(x)", "y = Softmax<axis = 1>(x)", opset=12),
    "defaults in prose": bodies(
        "y = Conv(x, w)",
        "y = Conv<strides = [1], pads = [0, 0], dilations = [1], kernel_shape = [2]>(x, w)",
        extra=KERNEL,
    ),
    "default permutation": bodies("y = Transpose(x)", "y = Transpose<perm = [2, 1, 0]>(x)"),
    "default of our own op": (fused(), fused(", dilation = [1, 1, 1]")),
    "default of a function": (call(), call("y = my.F<p = 0.5>(x)")),
    "trailing empty input": bodies("y = Clip(x, x)", 'y = Clip(x, x, "")'),
    "trailing empty output": bodies("y = Dropout(x)", 'y, "" = Dropout(x)'),
    "symmetric branches": bodies(
        "a = Neg(x) b = Neg(x) y = Sub(a, b)", "a = Neg(x) b = Neg(x) y = Sub(b, a)"
    ),
    "names in a function": (call(body="m = Neg(a) b = Abs(m)"), call(body="z = Neg(a) b = Abs(z)")),
    "inner types": (
        parse("a = Neg(x) y = Abs(a)"),
        parse("a = Neg(x) y = Abs(a)", extra="float[n] a"),
    ),
    "NaN": (many(np.nan), many(np.nan)),
}
DIFFERENT = {
    "sharing": (
        "added",
        *bodies("a = Neg(x) y = Add(a, a)", "a = Neg(x) b = Neg(x) y = Add(a, b)"),
    ),
    "which twin is shared": (
        "changed",
        *bodies("a = Neg(x) b = Neg(x) y = Sum(a, b, a)", "a = Neg(x) b = Neg(x) y = Sum(a, b, b)"),
    ),
    "sharing a constant": (
        "sharing",
        parse("y = Sum(x, v, v)", extra="float v = {1}"),
        parse("y = Sum(x, v, w)", extra="float v = {1}, float w = {1}"),
    ),
    "commuted operands": (
        "changed",
        *bodies("a = Neg(x) y = Add(x, a)", "a = Neg(x) y = Add(a, x)"),
    ),
    "omitted input": ("changed", *bodies("y = Clip(x, x)", 'y = Clip(x, "", x)')),
    "omitted output": ("changed", *bodies('y, i, "" = Unique(x)', 'y, "", i = Unique(x)')),
    "unread output": ("changed", *bodies("y, a = Split(x)", "y, a, b = Split(x)")),
    "other output": ("changed", *bodies("y, a = Split(x)", "a, y = Split(x)")),
    "unused node": ("added", *bodies("y = Neg(x)", "y = Neg(x) u = Neg(x)")),
    "unused initializer": ("added", parse("y = Neg(x)"), parse("y = Neg(x)", extra=KERNEL)),
    "domain": ("changed", *bodies("y = Neg(x)", "y = my.Neg(x)")),
    "int or float": ("changed", *bodies("y = my.G<a = 1>(x)", "y = my.G<a = 1.0>(x)")),
    "int or string": ("changed", *bodies("y = my.G<a = 1>(x)", 'y = my.G<a = "1">(x)')),
    "split strings": (
        "changed",
        *bodies('y = my.G<a = ["b", "c"]>(x)', "y = my.G<a = [\"b','c\"]>(x)"),
    ),
    "attribute's zero": ("changed", *bodies("y = Elu<alpha = 0.0>(x)", "y = Elu<alpha = -0.0>(x)")),
    "long attribute": (
        "changed",
        *bodies(f"y = my.G<a = {[7] * 300}>(x)", f"y = my.G<a = {[7] * 299 + [8]}>(x)"),
    ),
    "old default in a new opset": (
        "changed",
        *bodies("y = Softmax(x)", "y = Softmax<axis = 1>(x)"),
    ),
    "our own attribute": ("changed", fused(), fused(", dilation = [1, 2, 1]")),
    "opset": ("version", parse("y = Neg(x)"), parse("y = Neg(x)", opset=20)),
    "signed zero": ("weight", weighted(np.float32([0.0])), weighted(np.float32([-0.0]))),
    "signed zero among many": ("weight", many(0.0), many(-0.0)),
    "NaN for a number": ("weight", many(1), many(np.nan)),
    "bits of a NaN": ("weight", nan_with(0x7FC00000), nan_with(0x7FC00001)),
    "last bit of a double": ("constant", weighted(1.0), weighted(np.nextafter(1.0, 2))),
    "large integers": ("constant", many(2**63 - 1, np.int64), many(2**63 - 2, np.int64)),
    "4 bits": ("weight", many(-1, ml_dtypes.int4), many(7, ml_dtypes.int4)),
    "bfloat16": ("weight", many(1, ml_dtypes.bfloat16), many(2, ml_dtypes.bfloat16)),
    "complex": ("weight", many(1, np.complex128), many(1 + 1j, np.complex128)),
    "strings": ("constant", *(weighted(np.array(s, object)) for s in (["ab", ""], ["a", "b"]))),
    "empty tensors": ("constant", weighted(np.zeros((0, 2))), weighted(np.zeros((2, 0)))),
    "captured value": ("changed", branches(), branches("t = Neg(a)")),
    "captured or recomputed": ("added", branches(), branches(otherwise="b = Abs(x) e = Neg(b)")),
    "hoisted node": (
        "changed",
        branches(otherwise="a = Abs(x) e = Neg(a)", before=""),
        branches(),
    ),
    "loop-carried values": ("changed", loop("r = Sub(p, q)"), loop("r = Sub(q, p)")),
    "carried or captured": ("changed", loop("r = Neg(p)"), loop("r = Neg(x)")),
    "attribute reference": ("changed", call(), call(body="b = LeakyRelu<alpha: float = @q>(a)")),
    "reference or value": ("changed", call(), call(body="b = LeakyRelu<alpha = 0.5>(a)")),
    "function's default": ("changed", call(), call(attributes="p: float = 0.25, q: float = 2.0")),
    "weight in a function": (
        "weight",
        *(call(body=f"k = Constant<value_floats = [{k}]>() b = Mul(a, k)") for k in (1.0, 2.0)),
    ),
    "unused function": ("added", parse("y = Neg(x)"), call("y = Neg(x)")),
    "dimension name": (
        "interface",
        *heads("(float[n] x) => (float y)", "(float[m] x) => (float y)"),
    ),
    "name or size": (
        "interface",
        *heads('(float["3"] x) => (float y)', "(float[3] x) => (float y)"),
    ),
    "scalar or any rank": (
        "interface",
        *heads("(float x) => (float y)", "(float[] x) => (float y)"),
    ),
    "sequence": ("interface", *heads("(float x) => (float y)", "(seq(float) x) => (float y)")),
    "input that is an output": (
        "interface",
        *(parse("", f"(float[{dim}] x) => (float[n] x)") for dim in "nm"),
    ),
    "output type": ("interface", *heads("(float x) => (float y)", "(float x) => (double y)")),
    "input order": (
        "interface",
        *heads("(float x, bool c) => (float y)", "(bool c, float x) => (float y)"),
    ),
    "new output": (
        "interface",
        *heads("(float x) => (float y)", "(float x) => (float y, float y)"),
    ),
    "input name": (
        "interface",
        parse("y = Neg(x)", "(float x) => (float y)"),
        parse("y = Neg(z)", "(float z) => (float y)"),
    ),
    "default for an input": (
        "interface",
        *heads("(float x) => (float y)", "(float x = {1}) => (float y)"),
    ),
    "value of a default": (
        "weight",
        *heads("(float[1] x = {1}) => (float y)", "(float[1] x = {2}) => (float y)"),
    ),
}


@pytest.mark.parametrize("case", SAME)
def test_same(case):
    before, after = SAME[case]
    assert str(cf.diff(before, after)) == "before -> after: the same"
    assert cf.snapshot(before) == cf.snapshot(after)


@pytest.mark.parametrize("case", DIFFERENT)
def test_different(case, tmp_path):
    kind, before, after = DIFFERENT[case]
    cf.snapshot(before, baseline := tmp_path / "before.json")
    assert cf.diff(baseline, before).same
    assert cf.diff(before, after).counts == cf.diff(baseline, after).counts == {kind: 1}
    assert len(cf.diff(after, baseline).changes) == 1


def test_an_initializer_that_can_be_overridden_is_no_constant():
    fixed = parse("y = Mul(x, w)", "(float x) => (float y)", extra="float w = {2}")
    result = cf.diff(fixed, parse("y = Mul(x, w)", "(float x, float w = {2}) => (float y)"))
    assert result.changes[0].summary == "input 'w' was added"


def test_a_change_says_where_it_is():
    (change,) = cf.diff(branches(), branches("t = Abs(x)")).changes
    assert (change.where, change.details) == ("then_branch of If 'y'", ("op: Neg -> Abs",))


@pytest.mark.parametrize("dtype", [np.float16, np.int64, ml_dtypes.int4, ml_dtypes.uint2])
def test_external_weights_are_compared_block_by_block(dtype, tmp_path, monkeypatch):
    array = (np.arange(2 * 4099) % 2).reshape(2, -1).astype(dtype)
    other = array.copy()
    other[1, 3], other[1, 4098] = 1, 3
    for name, values in (("a", array), ("b", other)):
        path = tmp_path / f"{name}.onnx"
        onnx.save(weighted(values), path, save_as_external_data=True, location=f"{name}.data")
    whole = cf.snapshot(weighted(array))
    monkeypatch.setattr("companionforge_rewrite.files.tensors.BLOCK", 1024)
    assert cf.snapshot(tmp_path / "a.onnx") == whole
    (change,) = cf.diff(tmp_path / "a.onnx", tmp_path / "b.onnx").changes
    assert change.details == ("largest difference 2 at [1, 4098]; 2 of 8198 values differ",)


@pytest.mark.parametrize(
    ("old", "new", "options", "largest"),
    [
        (1.0, 1.5, {}, 0.5),
        (1.0, 1.5, {"atol": 0.25}, 0.5),
        (1.0, 1.5, {"atol": 0.5}, None),
        (2.0, 3.0, {"rtol": 0.5}, None),
        (2.0, 3.0, {"rtol": 0.4}, 1.0),
        (0.0, -0.0, {}, 0.0),
        (0.0, -0.0, {"atol": 0}, None),
        (1.0, np.nan, {"atol": 1e30}, np.inf),
        (np.inf, 1.0, {"rtol": 1}, np.inf),
        (np.nan, -np.nan, {"atol": 0}, None),
        (1.0, np.nan, {"ignore_weights": True}, None),
    ],
)
def test_tolerance(old, new, options, largest):
    found = [
        change.largest_difference for change in cf.diff(many(old), many(new), **options).changes
    ]
    assert found == ([] if largest is None else [largest])


def test_the_largest_difference_of_integers_is_exact():
    for old, new, largest in ((2**63 - 1, 2**63 - 2, 1), (-(2**63), 2**63 - 1, 2.0**64)):
        (change,) = cf.diff(many(old, np.int64), many(new, np.int64)).changes
        assert change.largest_difference == largest


@pytest.mark.parametrize("options", [{"ignore_weights": True}, {"atol": 9}])
def test_leniency_is_for_the_values_of_weights_alone(options):
    def differ(old, new, op="Mul"):
        return bool(cf.diff(weighted(old, op), weighted(new, op), **options))

    assert not differ(np.float32([1, 2]), np.float32([1, 3]))
    assert not differ(np.int8([1, 2]), np.int8([1, 3]))
    assert not differ(np.float32(1), np.float32(2), "DequantizeLinear")
    assert differ(np.float32([1, 2]), np.float32([[1, 2]]))
    assert differ(np.float32([1, 2]), np.float16([1, 2]))
    assert differ(np.float32(1e-5), np.float32(1e-6))
    assert differ([1, 2], [2, 1], "Reshape")
    assert differ(np.float32([1, 2]), np.float32([1, 3]), "Resize")


def test_a_tolerance_does_not_pass_a_hash(tmp_path):
    cf.snapshot(many(1), baseline := tmp_path / "a.json")
    assert "the tolerance cannot apply" in str(cf.diff(baseline, many(2), atol=9))
    assert cf.diff(baseline, many(2), ignore_weights=True).same


@pytest.fixture(scope="module")
def block():
    model = onnx.load(TESTDATA / "demo/block.onnx")
    optimised = copy.deepcopy(model)
    cf.optimize(optimised, skip=["combine.*", "share.*"])  # which leave no node between layers
    return model, optimised


def test_each_fusion_is_one_change(block):
    result = cf.diff(*block)
    assert result.counts == {"version": 1, "fusion": 3}
    assert result.changes[2].summary == "6 nodes became SparseConv3D 'node_linear_1/SparseConv3D'"
    assert result.fails()
    assert not result.fails("interface", "lost-fusions")


def test_lost_fusions_come_first(block):
    result = cf.diff(*block[::-1], ignore_weights=True)
    assert [change.kind for change in result.changes] == ["lost_fusion"] * 3 + ["version"]
    assert result.fails("lost-fusions")
    assert not result.fails("interface")


def test_a_fusion_gained_elsewhere_does_not_hide_a_lost_one():
    ours, plain = 'com.companionforge.SparseConv3D<form = "indexed">', "Gather"
    body = "a = {}(x, c) b = Relu(a) d = Tanh(b) e = {}(d, c) y = Neg(e)"
    result = cf.diff(*bodies(body.format(ours, plain), body.format(plain, ours)))
    assert result.counts == {"lost_fusion": 1, "fusion": 1}


def test_nor_does_one_gained_right_next_to_it():
    ours, body = "com.companionforge.SparseConv3D", "a = {}(x, v) y = {}(a, w)"
    weights = "float[1] v = {1}, float[1] w = {2}"
    result = cf.diff(*bodies(body.format(ours, "Mul"), body.format("Mul", ours), extra=weights))
    assert result.fails("lost-fusions")


def test_retraining_changes_weights_alone(block):
    retrained = ir.from_proto(block[1])
    for value in retrained.graph.initializers.values():
        if value.dtype == ir.DataType.FLOAT:
            value.const_value = ir.tensor(value.const_value.numpy() + np.float32(0.5))
    assert cf.diff(block[1], retrained).counts == {"weight": 6}
    assert cf.diff(block[1], retrained, atol=0.51).same


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Neg(y) y = Neg(a)", "a cycle through Neg"),
        ("y = Neg(z)", "'z', which nothing provides"),
    ],
)
def test_a_broken_graph_is_refused(body, cause):
    with pytest.raises(cf.ModelError, match=cause):
        cf.diff(parse(body), parse(body))
