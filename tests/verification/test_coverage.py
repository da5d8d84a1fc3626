"""No fused node passes unseen, wherever it is and whatever hides it."""

import numpy as np
import onnx
import onnx_ir as ir
import planting
import pytest
import spellings as s
from building import BOOL, FLOAT, INT64, Graph, voxels
from planting import fused_nodes, pair

import companionforge_rewrite as cf
from companionforge_rewrite.verification import bodies


def conv(g, feats, coords):
    table = s.checked_table(g, coords, grid=(2, 9, 9, 9))
    return s.one_product(g, s.masked_rows(g, feats, table), out=4)


def never(g, feats):
    return g.Greater(g.rows(feats), 10**6)


def branch(g, condition, inside, feats, coords):
    then, otherwise = Graph(), Graph()
    return g.If(
        condition,
        then_branch=then.returning(inside(then, feats, coords)),
        else_branch=otherwise.returning(otherwise.Neg(feats)),
    )


def in_branch(g, feats, coords):
    return branch(g, never(g, feats), conv, feats, coords)


def in_loop(g, feats, coords, inside=conv):
    body = Graph()
    _, goes_on = body.input("trip", INT64, []), body.input("goes_on", BOOL, [])
    result = inside(body, body.input("state", FLOAT, ["n", 4]), coords)
    trips = g.Div(g.rows(feats), 10**6)
    return g.Loop(trips, True, feats, body=body.returning(body.Identity(goes_on), result))


def in_branch_in_loop(g, feats, coords):
    return in_loop(g, feats, coords, in_branch)


def in_scan_in_branch(g, feats, coords):
    def scan(g, feats, coords):
        body = Graph()
        state, gain = body.input("state", FLOAT, ["n", 4]), body.input("gain", FLOAT, [])
        result = body.Mul(conv(body, state, coords), gain)
        return g.Scan(feats, [0.5, 2.0], body=body.returning(result), num_scan_inputs=1)

    return branch(g, never(g, feats), scan, feats, coords)


def not_chosen(g, feats, coords):
    return g.Where(never(g, feats), conv(g, feats, coords), feats)


def on_late_rows(g, feats, coords):
    late = (g.Slice(x, [700], [10**7]) for x in (feats, coords))
    return g.Concat(feats, conv(g, *late), axis=0)


def model_of(layer):
    g, feats, coords = s.start()
    return g.model(layer(g, feats, coords))


def plant(path, fault):
    fault(model := ir.load(path))
    ir.save(model, path)
    return model


@pytest.mark.parametrize(
    ("layer", "inputs"),
    [
        (in_loop, None),
        (in_branch_in_loop, voxels()),
        (in_scan_in_branch, voxels()),
        (not_chosen, voxels()),
    ],
)
def test_a_node_that_no_output_shows_is_compared_alone(tmp_path, layer, inputs):
    original, fused = pair(tmp_path, model_of(layer))
    assert cf.verify(original, fused, inputs, voxels=80).same_outputs
    (wrong,) = fused_nodes(plant(fused, planting.wrong_tap_order), "SparseConv3D")
    assert cf.verify(original, fused, inputs, voxels=80).failure.reason.count(wrong.name)


def test_more_rows_are_made_up_for_a_node_that_had_none(tmp_path):
    def attention(g, feats, coords):
        feats, coords = (g.Slice(x, [700], [10**7]) for x in (feats, coords))
        same = s.same_window(g, coords)
        return s.attend(g, feats, lambda scores: g.Where(same, scores, -np.inf))

    wrong = planting.set_attribute("SparseWindowAttention", "scale", 2.0)
    result = cf.verify(*pair(tmp_path, model_of(attention), wrong))
    assert (result.passed, result.trials[-1].label) == (False, "made up, more rows")


def hidden_and_renamed(model):
    planting.wrong_tap_order(model)
    planting.rename(model)


@pytest.mark.parametrize(
    ("layer", "fault"),
    [
        (on_late_rows, planting.wrong_tap_order),
        (lambda g, x, coords: g.Add(x, conv(g, g.Sub(x, x), coords)), planting.wrong_tap_order),
        (not_chosen, hidden_and_renamed),
    ],
)
def test_a_node_that_cannot_be_seen_is_no_pass(tmp_path, layer, fault):
    with pytest.raises(cf.InputError, match="nothing that was compared depends on SparseConv3D"):
        cf.verify(*pair(tmp_path, model_of(layer), fault), voxels())


def test_a_layer_whose_weights_are_zero_passes(tmp_path):
    def zeroed(g, feats, coords):
        rows = g.Flatten(s.masked_rows(g, feats, s.checked_table(g, coords)))
        return g.Add(g.MatMul(rows, np.zeros((108, 4), np.float32)), feats)

    assert cf.verify(*pair(tmp_path, model_of(zeroed)), voxels())


def test_names_that_are_alike_by_chance_fail_nothing(tmp_path):
    model = model_of(lambda g, x, coords: g.Exp(g.Tanh(conv(g, x, coords))))
    original, fused = pair(tmp_path, model)

    def swap(model):
        first, second = (fused_nodes(model, op)[0].outputs[0] for op in ("SparseConv3D", "Tanh"))
        first.name, second.name = second.name, first.name

    plant(fused, swap)
    assert cf.verify(original, fused, voxels())


def test_a_node_in_a_function_is_seen_at_each_call(tmp_path):
    def called(path):
        inner = onnx.load(path)
        weights = inner.graph.initializer
        nodes = [onnx.helper.make_node("Constant", [], [x.name], value=x) for x in weights]
        ends = (["feats", "coords"], [inner.graph.output[0].name])
        block = onnx.helper.make_function(
            "local", "Block", *ends, [*nodes, *inner.graph.node], inner.opset_import
        )
        g, feats, coords = s.start()
        g.graph.opset_imports.update({"local": 1, "com.companionforge": 1})
        call = branch(g, never(g, feats), lambda g, *x: g.Block(*x, domain="local"), feats, coords)
        call.name = "out"
        onnx.save(g.model(call, functions=[ir.from_proto(block)]), path)
        return path

    for fault in (None, planting.wrong_tap_order):
        paths = map(called, pair(tmp_path, model_of(conv), fault))
        assert cf.verify(*paths, voxels()).passed == (fault is None)


def test_a_guard_for_no_rows_is_tried_both_ways(tmp_path):
    g, feats, coords = s.start()
    empty, usual = Graph(), Graph()
    nothing = (empty.Slice(x, [10**6], [10**7]) for x in (feats, coords))
    result = g.If(
        g.Equal(g.rows(feats), 0),
        then_branch=empty.returning(conv(empty, *nothing)),
        else_branch=usual.returning(conv(usual, feats, coords)),
    )
    original, fused = pair(tmp_path, g.model(result))
    result = cf.verify(original, fused, voxels=80)
    assert result.same_outputs
    assert (0, 4) in [trial.inputs["coords"] for trial in result.trials]
    wrong = fused_nodes(plant(fused, planting.wrong_weight(1)), "SparseConv3D")[1]
    assert cf.verify(original, fused, voxels()).failure.layer == wrong.name


@pytest.mark.parametrize(
    ("test", "empty"),
    [
        (lambda g, n: g.Equal(0, n), "then_branch"),
        (lambda g, n: g.Not(g.Less(n, 1)), "else_branch"),
        (lambda g, n: g.Less(0, n), "else_branch"),
        (lambda g, n: g.Cast(n, to=BOOL), "else_branch"),
        (lambda g, n: g.Equal(n, 1), None),
        (lambda g, n: g.Less(n, 16), None),
        (lambda g, n: g.Equal(g.Div(n, 1000), 0), None),
    ],
)
def test_only_a_test_for_no_rows_is_a_guard(test, empty):
    g, feats, _ = s.start()
    guard = bodies.guard_of(g.If(test(g, g.rows(feats))).producer())
    assert guard == (empty and (empty, feats))
