import json
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from building import BOOL, FLOAT, INT32, INT64, TESTDATA, Graph, exported
from measuring import dims_of, measure, opens

import companionforge_rewrite as cf
from companionforge_rewrite import registry
from companionforge_rewrite.cli import main

BLOCK = str(TESTDATA / "demo/block.onnx")
T = ir.DataType


def single(op_type, *dtypes, opset=21, shape=("n", 4), extra=(), outputs=1, **attributes):
    g = Graph(opset)
    if domain := attributes.get("domain"):
        g.graph.opset_imports[domain] = 1
    inputs = [g.input(f"x{slot}", dtype, shape) for slot, dtype in enumerate(dtypes)]
    result = getattr(g, op_type)(*inputs, *extra, outputs=outputs, **attributes)
    return g.model(*(result if outputs > 1 else [result]))


def fused(name):
    model, feeds = exported(name)
    assert cf.optimize(model).layers
    return model, feeds


def reasons(model, target, **dims):
    return [each.reason for each in cf.inspect(model, dims, target).target.unsupported]


def function(name, op_type, domain="local"):
    g = Graph()
    body = g.returning(getattr(g, op_type)(g.input("a", FLOAT, None)))
    body.inputs[0].type = None
    return ir.Function(domain, name, graph=body, attributes=[])


def calling(*functions, dtype=FLOAT):
    g = Graph()
    x = g.input("x", dtype, ["n"])
    for each in functions:
        g.graph.opset_imports[each.domain] = 1
        x = getattr(g, each.name)(x, domain=each.domain)
    return g.model(x, functions=functions)


def branching(x, g, condition, then, otherwise):
    arms = [Graph(), Graph()]
    bodies = [
        arm.returning(make(arm, x)) for arm, make in zip(arms, (then, otherwise), strict=True)
    ]
    return g.If(condition, then_branch=bodies[0], else_branch=bodies[1])


# Contents


def test_contents():
    g = Graph()
    x = g.input("x", FLOAT, ["n", 4])
    scale = g.Constant(value=ir.tensor(np.ones(8, np.float16)))
    model = g.model(g.Relu(g.Relu(g.MatMul(x, g.weight(4, 8)))), scale)
    before = model.SerializeToString()
    found = cf.inspect(model)
    assert (found.opsets, found.nodes) == ({"ai.onnx": 21}, 4)
    assert list(found.op_counts.items()) == [("Relu", 2), ("Constant", 1), ("MatMul", 1)]
    assert (found.inputs[0].type, found.inputs[0].shape) == ("float", ("n", 4))
    assert found.weights.bytes_by_dtype == {"float": 128, "float16": 16}
    assert (found.unbound, found.memory) == (("n",), None)
    assert "give --dim n=SIZE" in str(found)
    assert model.SerializeToString() == before


def test_strings_and_a_graph_with_no_nodes():
    words = onnx.helper.make_tensor("words", onnx.TensorProto.STRING, [2], [b"a", b"bc"])
    g = Graph()
    model = g.model(g.input("x", FLOAT, [3]))
    model.graph.initializer.append(words)
    found = cf.inspect(model, target="onnxruntime")
    assert (found.weights.bytes, found.memory.estimate) == (3, 12)


def test_an_ir_model_is_left_as_it_was():
    model = ir.from_proto(calling(function("f", "Relu")))
    before = ir.to_proto(model)
    cf.inspect(model, {"n": 5}, "onnxruntime")
    assert ir.to_proto(model) == before


def test_weights_are_not_read(tmp_path, monkeypatch):
    g = Graph()
    weight = g.weight(300, 4)
    mask = g.Greater(g.Mul(g.Cast(g.input("x", INT64, [300, 4]), to=FLOAT), weight), 0.0)
    model = g.model(g.NonZero(mask), g.NonZero(weight), g.Neg(np.ones(2000, np.int8)))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    loaded = cf.files.load(tmp_path / "m.onnx")
    read = []
    monkeypatch.setattr(ir.ExternalTensor, "_load", lambda tensor: read.append(tensor.name))
    assert cf.inspect(loaded).weights.external_bytes == 4800 + 2000
    assert not read


# Memory


def test_peak_counts_live_buffers_and_neither_views_nor_folded_weights():
    g = Graph()
    x = g.input("x", FLOAT, ["n", 4])
    wide = g.MatMul(x, g.Transpose(g.weight(100, 4)))
    total = g.ReduceSum(g.Relu(g.Reshape(wide, [-1])))
    memory = cf.inspect(g.model(total), {"n": 10}).memory
    assert memory.at_least == memory.estimate == memory.at_most == 4 * (40 + 1000 + 1000)
    assert [each.op for each in memory.largest] == ["MatMul", "Relu", "input"]


def test_a_mask_gives_a_bound_that_the_caller_can_replace():
    g = Graph()
    rows = g.Squeeze(g.NonZero(g.input("keep", BOOL, ["n"])), [0])
    model = g.model(g.Gather(g.input("x", FLOAT, ["n", 8]), rows))
    found = cf.inspect(model, {"n": 100})
    (size,) = found.memory.sizes
    assert (size.op, size.basis, size.assumed) == ("NonZero", "bound", 100)
    assert (found.memory.at_least, found.memory.at_most) == (3300, 3300 + 100 * 40)
    assert "at most 7.1 KiB" in str(found)
    assert cf.inspect(model, {"n": 100, size.name: 10}).memory.at_most == 3300 + 10 * 40
    with pytest.raises(cf.InputError, match="at most 100"):
        cf.inspect(model, {"n": 100, size.name: 101})


def test_a_size_taken_from_values_is_unknown():
    g = Graph()
    extent = g.ReduceMax(g.input("coords", INT32, ["n"]))
    found = cf.inspect(g.model(g.ConstantOfShape(g.Cast(extent, to=INT64))), {"n": 5})
    assert [size.basis for size in found.memory.sizes] == ["unknown"]
    assert found.memory.at_most is None
    assert "no upper bound" in str(found)


def test_what_a_foreign_op_makes_is_named_as_left_out():
    model = single("Mystery", FLOAT, domain="other")
    memory = cf.inspect(model, {"n": 5}).memory
    assert (memory.unshaped, memory.at_most) == ((model.graph.output[0].name,), None)


def test_unnamed_and_derived_sizes_of_inputs():
    g = Graph()
    shapes = {"a": ["n"], "b": ["8*n"], "c": [None]}
    model = g.model(*(g.Neg(g.input(name, FLOAT, shape)) for name, shape in shapes.items()))
    assert cf.inspect(model).unbound == ("n", "c:0")
    assert cf.inspect(model, {"n": 2, "c:0": 5}).memory.at_most == 2 * 4 * (2 + 16 + 5)


@pytest.mark.parametrize(("is_decided", "most"), [(False, 41 + 2 * 400), (True, 41 + 2 * 40)])
def test_the_larger_branch_counts_unless_shapes_rule_it_out(is_decided, most):
    g = Graph()
    x, flag = g.input("x", FLOAT, ["n"]), g.input("flag", BOOL, [])
    condition = g.Equal(g.rows(x), 0) if is_decided else flag
    result = branching(x, g, condition, lambda b, x: b.Tile(x, [10]), lambda b, x: b.Neg(x))
    assert cf.inspect(g.model(result), {"n": 10}).memory.at_most == most + is_decided


@pytest.mark.parametrize("grows", [False, True])
def test_loops(grows):
    g, body = Graph(), Graph()
    body.input("turn", INT64, [])
    go, carried = body.input("go", BOOL, []), body.input("carried", FLOAT, [None])
    after = body.Concat(carried, carried, axis=0) if grows else body.Neg(carried)
    graph = body.returning(body.Identity(go), after, body.Abs(carried))
    x = g.input("x", FLOAT, ["n"])
    memory = cf.inspect(g.model(*g.Loop(3, True, x, body=graph, outputs=2)), {"n": 10}).memory
    assert memory.at_most == (None if grows else 40 + (40 + 3 * 40) + 2 * 40)


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("attention/sort_pad_unsort/dynamo", exported),
        ("conv/bounds_masked_assign/dynamo", exported),
        ("conv/strided_new_coords/dynamo", exported),
        ("conv/strided_new_coords/dynamo", fused),
        ("mesh/dual_grid_fixed/dynamo", fused),
        ("resample/down_max_anisotropic/script", exported),
        ("resample/down_unique_rows/dynamo", fused),
        ("resample/subdivide_by_counts/dynamo", exported),
        ("resample/subdivide_by_counts/script", exported),
        ("resample/subdivide_by_counts/dynamo", fused),
    ],
)
def test_memory_against_a_real_run(name, load):
    model, feeds = load(name)
    dims = dims_of(model, feeds[0])
    peak, sizes = measure(model, feeds[0])
    memory = cf.inspect(model, dims).memory
    assert memory.at_least <= peak <= memory.at_most
    assert peak / 2 < memory.estimate < peak * 5
    assert all(sizes[size.name] <= size.at_most for size in memory.sizes if size.name in sizes)
    assert cf.inspect(model, dims | sizes).memory.estimate == pytest.approx(peak, rel=0.02)


def test_every_size_output_has_a_bound():
    attributes = {"kernel": (3, 3, 1), "stride": (2, 2, 2), "dilation": (1, 2, 1)}
    for form in (form for op in registry.OPS for form in op.forms):
        sizes = {axis: 10 for operand in form.inputs for axis in operand.axes}
        for extent in (operand.counts for operand in form.outputs if operand.counts):
            assert any(extent.axis in operand.axes for operand in form.outputs)
            most = extent.most(attributes, sizes)
            assert most == 10 * 2 * 3 * 1 if form.name == "strided" else most >= 10


# Targets


def too_new(**fields):
    model = single("Relu", FLOAT)
    model.ir_version = fields.get("ir_version", 10)
    model.opset_import[0].version = fields.get("opset", 21)
    return model


def in_a_branch():
    g = Graph()
    x = g.input("x", T.INT16, ["n"])
    arms = (lambda b, x: b.Max(x, x), lambda b, x: b.Identity(x))
    return g.model(branching(x, g, g.input("flag", BOOL, []), *arms))


def after_an_op_of_its_own():
    g = Graph()
    g.graph.opset_imports["com.microsoft"] = 1
    x = g.QuickGelu(g.input("x", FLOAT, ["n"]), domain="com.microsoft")
    return g.model(g.Not(x))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (single("Relu", FLOAT), None),
        (single("Erf", T.FLOAT16), None),  # through casts
        (single("Mish", FLOAT), None),  # through its function
        (single("Resize", FLOAT, shape=(2, 2), extra=(None, None, [4, 4])), None),
        (single("QuickGelu", FLOAT, domain="com.microsoft"), None),
        (calling(function("f", "Erf")), None),
        (single("Max", T.INT16, T.INT16), "no kernel for int16: it takes double, float"),
        (single("Unique", INT32), "no kernel for int32"),
        (single("Bernoulli", FLOAT, opset=22), "it expands to RandomUniformLike"),
        (single("Mystery", FLOAT, domain="other"), "no such op"),
        (single("Gelu", FLOAT, opset=17), "needs opset 20"),
        (calling(function("f", "Erf"), dtype=T.BFLOAT16), "no kernel for bfloat16"),
        (in_a_branch(), "no kernel for int16"),
        (after_an_op_of_its_own(), "tensor(float)"),
        (too_new(opset=99), "opset 99"),
        (too_new(ir_version=99), "IR version: 99"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_onnxruntime_agrees_with_a_real_session(model, reason):
    found = reasons(model, "onnxruntime")
    assert opens(model) == (reason is None)
    assert [reason in each for each in found] == [True] * (reason is not None)


def test_types_pass_through_a_loop_over_a_sequence():
    model, _ = exported("resample/subdivide_by_counts/script")
    support = cf.inspect(model, target="onnxruntime").target
    assert support.doubts == support.unsupported == ()


def test_a_finding_names_its_function():
    model = calling(function("f", "Erf"), dtype=T.BFLOAT16)
    (finding,) = cf.inspect(model, target="onnxruntime").target.unsupported
    assert (finding.op, finding.function) == ("Erf", "f")
    assert finding.node.startswith("f#1/")


def test_a_function_may_import_another_opset():
    model = calling(function("f", "Relu"))
    model.functions[0].opset_import[0].version = 18
    assert opens(model)
    assert not reasons(model, "onnxruntime")


def scatter(op_type, reduction):
    return single(op_type, FLOAT, INT64, FLOAT, shape=(4, 1), reduction=reduction)


def top_k(k, **attributes):
    return single("TopK", FLOAT, shape=(5000,), extra=([k],), outputs=2, **attributes)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (single("NonZero", BOOL), None),
        (scatter("ScatterND", "none"), None),
        (top_k(3839), None),
        (single("ReduceSum", FLOAT, extra=([0],)), None),
        (single("Unique", INT64), "no such op"),
        (single("BitwiseAnd", INT32, INT32), "no such op"),
        (scatter("ScatterND", "add"), "reduction='add'"),
        (top_k(3840), "K must be below 3840, and is 3840"),
        (top_k(5, sorted=0), "sorted=0"),
        (single("ReduceSum", FLOAT, INT64, shape=(1,)), "axes must be a constant"),
        (single("MatMul", INT32, INT32, shape=(4, 4)), "does not take int32"),
        (single("Neg", T.INT16), "no int16"),
        (single("Relu", FLOAT, opset=25), "opset 25"),
        (single("Mystery", BOOL, domain="other"), "no bool input"),
        (single("Mystery", FLOAT, domain="other", size=2**31), "does not fit int32"),
        (calling(function("f", "Relu"), function("f", "Neg", "other")), "by name alone"),
        (calling(function("Relu", "Neg")), "read as the standard op"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_tensorrt(model, reason):
    assert [reason in each for each in reasons(model, "tensorrt")] == [True] * (reason is not None)


def test_an_argsort_is_in_doubt_until_its_length_is_given():
    g = Graph()
    x = g.input("x", FLOAT, ["n"])
    model = g.model(*g.TopK(x, g.Shape(x), outputs=2))
    verdicts = [cf.inspect(model, d, "tensorrt").target for d in ({}, {"n": 100}, {"n": 20000})]
    assert [(len(v.doubts), len(v.unsupported)) for v in verdicts] == [(1, 0), (0, 0), (0, 1)]


def test_plugins():
    model, _ = fused("conv/table_input/dynamo")
    for target, namespace in (("tensorrt", "companionforge"), ("onnxruntime", registry.DOMAIN)):
        found = cf.inspect(model, target=target)
        (plugin,) = found.target.plugins
        assert (plugin.name, plugin.namespace, plugin.version) == ("SparseConv3D", namespace, "1")
        assert not found.target.unsupported
    assert [(layer.op, layer.form) for layer in found.layers] == [("SparseConv3D", "indexed")]
    (plugin,) = cf.inspect(scatter("ScatterElements", "add"), target="tensorrt").target.plugins
    assert plugin.name == "ScatterElements"


# The commands


def test_exit_status_and_json(tmp_path, capsys):
    model = single("Unique", INT64)
    model.graph.node[0].name = "evil\x1b[2J\nname"
    onnx.save(model, path := str(tmp_path / "m.onnx"))
    assert main(["inspect", path, "--target", "tensorrt", "--dim", "n=3"]) == 1
    assert "evil\\x1b[2J\\nname" in (text := capsys.readouterr().out)
    assert "\x1b" not in text
    assert main(["inspect", path, "--target", "onnxruntime", "--dim", "n=3", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["version"], found["target"]["unsupported"]) == (1, [])
    assert found["memory"]["at_most"] == 2 * 12 * 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "absent.onnx"], "cannot read"),
        (["inspect", BLOCK, "--dim", "rows=3"], "no size named 'rows': it has voxels"),
        (["ops", "Conv"], "unknown op 'Conv'"),
        (["rules", "nothing.*"], "no rule's name matches"),
    ],
)
def test_bad_input(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_ops(capsys):
    assert main(["ops", "--json"]) == 0
    ops = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["ops"]
    forms = [(op["name"], form["name"]) for op in ops for form in op["forms"]]
    assert forms == [(op.name, form.name) for op in registry.OPS for form in op.forms]
    assert ops[0]["dtypes"] == ["float", "float16", "bfloat16"]
    assert all(op["backends"] == ["cpu", "triton"] for op in ops)
    assert main(["ops"]) == main(["ops", "SparseUpsample"]) == 0
    brief, _, full = capsys.readouterr().out.rpartition("::SparseUpsample")
    assert "features, parents -> output" in brief
    assert "orphans" in full


def test_rules(capsys):
    assert {rule.name for rule in cf.list_rules()} == {rule.name for rule in cf.builtin_rules()}
    assert main(["rules", "conv.*", "--json"]) == 0
    rules = json.loads(capsys.readouterr().out)["rules"]
    assert {rule["name"].split(".")[0] for rule in rules} == {"conv"}
    assert (rules[0]["stage"], rules[-1]["stage"]) == ("lift", "fuse")


def test_no_runtime_is_loaded_unless_it_is_the_target():
    script = f"""
import sys, companionforge_rewrite as cf
cf.inspect({BLOCK!r}, {{"voxels": 9}}, "tensorrt"), cf.list_ops(), cf.list_rules()
assert not {{"numba", "onnxruntime", "torch", "triton"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
