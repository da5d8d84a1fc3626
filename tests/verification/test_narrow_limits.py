"""A fused node may refuse only what its original does not cover."""

import numpy as np
import onnx_ir as ir
import planting
import pytest
import spellings as s
from planting import fused_nodes, pair, set_attribute

import companionforge_rewrite as cf

CONV, ATTENTION = "SparseConv3D", "SparseWindowAttention"


def keyed_model():
    g, feats, coords = s.start()
    return g.model(s.one_product(g, s.masked_rows(g, feats, s.padded_table(g, coords))))


def shorter_grid(model):
    constant = fused_nodes(model, CONV)[0].inputs[6].producer()
    constant.attributes["value"] = ir.AttrTensor("value", ir.tensor(np.array([900])))


def with_a_short_table(model):
    """Standard ops that fail on the last cell of an axis."""
    (node,) = fused_nodes(model, CONV)
    table = ir.node("Constant", [], {"value": ir.tensor(np.zeros(5, np.int32))})
    zeros = ir.node("Gather", [table.outputs[0], node.inputs[3]])
    node.prepend([table, zeros, same := ir.node("Add", [node.inputs[3], zeros.outputs[0]])])
    node.replace_input_with(3, same.outputs[0])


def without_strays(model):
    del fused_nodes(model, CONV)[0].attributes["least"]


def with_no_proof(model):
    """No rule gives a node of its name, or with its result's."""
    (node,) = fused_nodes(model, CONV)
    same = ir.node("Identity", [node.outputs[0]])
    node.append(same)
    same.outputs[0].name, same.outputs[0].type = node.outputs[0].name, node.outputs[0].type
    model.graph.outputs[0] = same.outputs[0]
    planting.rename(model)


def renamed(fault):
    return lambda model: (fault(model), planting.rename(model))


def both(first, second):
    return lambda model: (first(model), second(model))


@pytest.mark.parametrize(
    ("model", "fault", "reason"),
    [
        (s.conv_model, renamed(set_attribute(CONV, "upper", [2, 6, 5, 6])), "outside the grid"),
        (s.conv_model, both(set_attribute(CONV, "upper", [2, 6, 5, 6]), with_no_proof), "outside"),
        (s.conv_model, both(set_attribute(CONV, "lower", [1, 0, 0, 0]), without_strays), "outside"),
        (s.conv_model, without_strays, "outside the grid"),
        (keyed_model, shorter_grid, "outside"),
        (s.conv_model, with_a_short_table, "out of data bounds"),
        (lambda: "conv/table_input/dynamo", set_attribute(CONV, "zero_row", "none"), "has index"),
        (keyed_model, renamed(shorter_grid), "outside"),
        (keyed_model, set_attribute(CONV, "max_rows", 10**6), "the original has no such limit"),
        (keyed_model, renamed(set_attribute(CONV, "max_rows", 50)), "more than max_rows=50"),
        (planting.attention_model, set_attribute(ATTENTION, "mask_value", -1e4), "mask_value=-1"),
        (
            lambda: "attention/fixed_slots/dynamo",
            set_attribute(ATTENTION, "max_window", 5),
            "max_window=5",
        ),
    ],
)
def test_a_narrower_limit_fails(tmp_path, model, fault, reason):
    original, fused = pair(tmp_path, model(), fault)
    failure = cf.verify(original, fused, voxels=60).failure
    assert reason in failure.reason
    assert failure.layer in [node.name for node in ir.load(fused).graph if node.domain]


@pytest.mark.parametrize("model", [s.conv_model, keyed_model])
def test_limits_past_which_keys_alias_pass_without_a_proof(tmp_path, model):
    original, fused = pair(tmp_path, model(), planting.rename)
    assert cf.verify(original, fused, voxels=40)


def test_the_failing_input_is_one_that_the_original_covers(tmp_path):
    paths = pair(tmp_path, s.conv_model(), set_attribute(CONV, "upper", [1, 2, 2, 2]))
    coords = np.load(f"{cf.verify(*paths, voxels=40).failure.saved}/inputs.npz")["coords"]
    assert (coords.min(), coords.max(axis=0).tolist()) == (0, [1, 5, 5, 5])


def test_a_node_that_refuses_repeats_passes_with_a_note(tmp_path):
    paths = pair(tmp_path, s.conv_model(), set_attribute(CONV, "repeats", "error"))
    result = cf.verify(*paths, voxels=40)
    assert result.passed
    assert "it has repeats=error" in result.summary


@pytest.mark.parametrize(
    ("export", "fault", "reason"),
    [
        ("sorted_bisect_bmm", set_attribute(CONV, "repeats", "first"), "first layer to diverge"),
        ("sorted_bisect_bmm", set_attribute(CONV, "repeats", "equal"), "repeats the key"),
        # It refuses rows that differ, and counts equal ones once where the original sums them.
        (
            "pairwise_anisotropic",
            both(set_attribute(CONV, "repeats", "equal"), with_no_proof),
            ", not ",
        ),
    ],
)
def test_a_wrong_reading_of_repeats_fails(tmp_path, export, fault, reason):
    paths = pair(tmp_path, f"conv/{export}/dynamo", fault)
    assert reason in cf.verify(*paths, voxels=40).failure.reason
