import math

import numpy as np
import onnx_ir as ir
import pytest
import spellings as s
from building import FLOAT, INT64, exported, forms, fuse, op_types, reasons, voxels

import companionforge_rewrite as cf


def moved(feed, by):
    return feed | {"coords": feed["coords"] + np.array([0, by, by, by], feed["coords"].dtype)}


FEEDS = [voxels(0), moved(voxels(1), -4), voxels(2, count=1), moved(voxels(3), 2**31 - 6)]

MASKS = {
    "fill": lambda g, keep, x: g.Where(keep, x, -math.inf),
    "fill where not": lambda g, keep, x: g.Where(g.Not(keep), -1e9, x),
    "add": lambda g, keep, x: g.Add(g.Where(keep, 0.0, -1e4), x),
    "subtract": lambda g, keep, x: g.Sub(x, g.Mul(g.Sub(1.0, g.Cast(keep, to=FLOAT)), 1e9)),
    "logarithm": lambda g, keep, x: g.Add(x, g.Log(g.Cast(keep, to=FLOAT))),
    "gain by head": lambda g, keep, x: g.Where(keep, g.Mul(x, g.weight(2, 1, 1)), -math.inf),
    "less the maximum": lambda g, keep, x: g.Sub(y := g.Where(keep, x, -1e9), g.ReduceMax(y, [-1])),
    "multiply and add": lambda g, keep, x: g.Add(
        g.Mul(x, g.Cast(keep, to=FLOAT)), g.Where(keep, 0.0, -1e9)
    ),
    "scale last": lambda g, keep, x: g.Div(g.Where(keep, x, -1e9), 3.0),
}


@pytest.mark.parametrize("mask", MASKS)
def test_each_way_to_apply_a_mask(mask):
    g, feats, coords = s.start()
    keep = s.same_window(g, coords, (1, 2, 3, 4), (0, 1, 0, 2))
    fused, report = fuse(g.model(s.attend(g, feats, lambda x: MASKS[mask](g, keep, x))), FEEDS)
    assert forms(report) == ["coordinate"]
    assert "Softmax" not in op_types(fused)


def windowed(keep):
    g, feats, coords = s.start()
    mask = keep(g, g.Cast(coords, to=INT64))
    return g.model(s.attend(g, feats, lambda scores: g.Where(mask, scores, -math.inf)))


def test_a_packed_key_is_kept_and_so_are_its_collisions():
    model = windowed(lambda g, c: s.same(g, s.linear_key(g, s.floor_div(g, c, 2), (2, 2, 2, 2))))
    _, report = fuse(model, FEEDS)
    assert forms(report) == ["keyed"]
    assert "not an exact floor division" in reasons(report)


@pytest.mark.parametrize("flag", ["Less", "Greater"])
def test_only_a_true_floor_division_is_taken_for_one(flag):
    def keep(g, coords):
        correction = g.And(getattr(g, flag)(coords, 0), g.Cast(g.Mod(coords, (1, 3, 3, 3)), to=9))
        truncated = g.Div(coords, (1, 3, 3, 3))
        return s.every(g, s.same(g, g.Where(correction, g.Sub(truncated, 1), truncated)))

    assert forms(fuse(windowed(keep), FEEDS)[1]) == ["coordinate" if flag == "Less" else "keyed"]


def test_two_masks_make_one_key():
    g, feats, coords = s.start()
    batch, x = (s.same(g, g.Gather(coords, column, axis=1)) for column in (0, 1))
    out = s.attend(g, feats, lambda v: g.Where(x, g.Where(batch, v, -math.inf), -math.inf))
    assert forms(fuse(g.model(out), FEEDS)[1]) == ["keyed"]


@pytest.mark.parametrize(
    ("heads", "shared", "packed"), [(2, 2, False), (2, 2, True), (4, 2, False), (1, 1, True)]
)
def test_the_attention_operator(heads, shared, packed):
    g, feats, coords = s.start(opset=23)

    def project(count, channels):
        x = g.Unsqueeze(g.MatMul(feats, g.weight(4, count * channels)), [0])
        return (
            x if packed else g.Transpose(g.Reshape(x, [1, -1, count, channels]), perm=[0, 2, 1, 3])
        )

    counts = {"q_num_heads": heads, "kv_num_heads": shared} if packed else {}
    operands = project(heads, 3), project(shared, 3), project(shared, 5)
    out = g.Attention(*operands, s.same_window(g, coords), scale=0.9, **counts)
    assert forms(fuse(g.model(out), FEEDS)[1]) == ["coordinate"]


@pytest.mark.parametrize("attributes", [{"is_causal": 1}, {"softcap": 2.0}])
def test_an_attention_operator_that_does_more_is_left(attributes):
    g, feats, coords = s.start(opset=23)
    operands = [g.Unsqueeze(x, [0]) for x in s.heads_of(g, feats)]
    model = g.model(g.Attention(*operands, s.same_window(g, coords), **attributes))
    assert not fuse(model, FEEDS[:1])[1].layers


def pairs(g, coords, op_type, columns=(1, 1)):
    rows, others = (g.Gather(coords, column, axis=1) for column in columns)
    return getattr(g, op_type)(g.Unsqueeze(rows, [1]), g.Unsqueeze(others, [0]))


@pytest.mark.parametrize(
    ("keep", "reason"),
    [
        (lambda g, c: pairs(g, c, "LessOrEqual"), "more than a test for equal integer keys"),
        (lambda g, c: g.Not(pairs(g, c, "Equal")), "more than a test for equal integer keys"),
        (lambda g, c: pairs(g, c, "Equal", (1, 2)), "different keys of the two rows"),
    ],
)
def test_a_mask_that_is_no_partition_is_refused(keep, reason):
    report = cf.optimize(windowed(keep))
    assert not report.layers
    assert reason in reasons(report)


def test_a_bias_on_the_scores_is_refused():
    g, feats, coords = s.start()
    bias, keep = g.input("bias", FLOAT, ["n", "n"]), s.same_window(g, coords)
    model = g.model(s.attend(g, feats, lambda x: g.Where(keep, g.Add(x, bias), -math.inf)))
    assert "more than scaled dot products" in reasons(cf.optimize(model))


def test_dense_and_padded_text_attention_are_no_near_misses():
    g, feats, coords = s.start()
    is_token = g.Cast(g.Gather(coords, 0, axis=1), to=9)
    padded = s.attend(g, feats, lambda scores: g.Where(is_token, scores, -1e9))
    report = cf.optimize(g.model(s.attend(g, feats, lambda scores: scores), padded))
    assert (report.layers, report.misses) == ((), ())


def test_scores_that_overcome_a_finite_mask_are_an_error():
    g, feats, coords = s.start()
    keep = s.same_window(g, coords)
    fused, _ = fuse(g.model(s.attend(g, feats, lambda x: MASKS["add"](g, keep, x))), FEEDS[:1])
    with pytest.raises(cf.InputError, match="mask"):
        cf.create_session(fused).run(None, FEEDS[0] | {"feats": FEEDS[0]["feats"] * 1000})


def test_a_result_with_two_users_leaves_no_softmax():
    g, feats, coords = s.start()
    keep = s.same_window(g, coords)
    out = s.attend(g, feats, lambda scores: g.Where(keep, scores, -math.inf))
    fused, _ = fuse(g.model(g.Relu(out), g.Transpose(out, perm=[1, 0, 2])), FEEDS)
    assert "Softmax" not in op_types(fused)


def test_two_rows_in_one_slot_are_an_error():
    model, (feed, *_) = exported("attention/fixed_slots/dynamo")
    cf.optimize(model)
    feed["coords"][9] = feed["coords"][2]
    with pytest.raises(cf.InputError, match="row 9 repeats"):
        cf.create_session(model).run(None, feed)


def padded_windows(*, marks_empty=False, masked_axis=1):
    """Each voxel goes to its own slot of a 3 x 3 x 3 window."""
    g, feats, coords = s.start(INT64)
    window = s.linear_key(g, g.Div(coords, (1, 3, 3, 3)), (2, 2, 2, 2))
    slot = s.linear_key(g, g.Mod(coords, (1, 3, 3, 3)), (1, 3, 3, 3))
    places = g.Concat(g.Unsqueeze(window, [1]), g.Unsqueeze(slot, [1]), axis=1)
    rows = g.ScatterND(g.Expand(0.0, [16, 27, 4]), places, feats)
    marks = g.Expand(not marks_empty, g.Shape(window))
    mask = g.Unsqueeze(g.ScatterND(g.Expand(marks_empty, [16, 27]), places, marks), [masked_axis])
    q, k, v = (g.MatMul(rows, g.weight(4, 4)) for _ in range(3))
    scores = g.MatMul(q, g.Transpose(k, perm=[0, 2, 1]))
    masked = g.Where(mask, -1e9, scores) if marks_empty else g.Where(mask, scores, -1e9)
    return g.model(g.GatherND(g.MatMul(g.Softmax(masked), v), places))


@pytest.mark.parametrize("marks_empty", [False, True])
def test_padded_windows_refuse_two_rows_in_a_slot(marks_empty):
    feed = voxels(dtype=np.int64)
    fused, report = fuse(padded_windows(marks_empty=marks_empty), [feed])
    assert forms(report) == ["keyed"]
    feed["coords"][1] = feed["coords"][0]
    with pytest.raises(cf.InputError, match="slot"):
        cf.create_session(fused).run(None, feed)


def test_padding_must_be_hidden_among_the_keys():
    _, report = fuse(padded_windows(masked_axis=2), [voxels(dtype=np.int64)])
    assert "not proven to hide exactly the empty slots" in reasons(report)


def test_slots_that_overflow_a_narrow_cast_are_not_counted():
    proto, (feed, *_) = exported("attention/sort_pad_unsort/dynamo")
    model = ir.from_proto(proto)
    scatter = next(node for node in model.graph if node.op_type == "ScatterND")
    window, slot = scatter.inputs[1].producer().inputs
    narrow = ir.node("Cast", [slot], {"to": ir.DataType.UINT8})
    wide = ir.node("Cast", narrow.outputs, {"to": INT64})
    places = ir.node("Concat", [window, *wide.outputs], {"axis": -1})
    for number, node in enumerate((narrow, wide, places)):
        node.outputs[0].name = f"narrowed_{number}"
    model.graph.insert_before(scatter, [narrow, wide, places])
    scatter.replace_input_with(1, places.outputs[0])
    one_window = feed | {"coords": 0 * feed["coords"]}
    assert len(one_window["coords"]) > 256
    assert not fuse(ir.to_proto(model), [one_window])[1].layers
