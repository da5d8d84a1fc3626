"""No disguise is reported, and every single edit is, as one change."""

import copy
import random

import edits
import onnx
import pytest
from building import TESTDATA
from onnx import helper

import companionforge_rewrite as cf

CORPUS = sorted(TESTDATA.rglob("*.onnx"))


@pytest.mark.parametrize("path", CORPUS, ids=lambda path: str(path.relative_to(TESTDATA)))
def test_corpus(path, tmp_path):
    number = CORPUS.index(path)
    model, chance = onnx.load(path), random.Random(number)
    baseline = tmp_path / "baseline.json"
    cf.snapshot(model, baseline)
    disguised = edits.disguised(model, chance)
    assert cf.diff(model, disguised).same
    assert cf.snapshot(disguised) == cf.snapshot(baseline) == baseline.read_text()
    for edit in edits.EDITS[number % 5 :: 5]:
        if (mutant := edits.edited(model, edit, chance)) is not None:
            (change,) = cf.diff(baseline, edits.disguised(mutant, chance)).changes
            assert max(len(change.before), len(change.after)) == 1, edit.__name__


@pytest.mark.parametrize("edit", edits.EDITS[:-1])
def test_one_edit_among_identical_blocks_is_one_change(edit):
    model = edits.repeated_blocks(30)
    for seed in range(4):
        chance = random.Random(seed)
        mutant = edits.disguised(edits.edited(model, edit, chance), chance)
        for pair in ((model, mutant), (mutant, model)):
            (change,) = cf.diff(*pair).changes
            assert max(len(change.before), len(change.after)) == 1


def test_edits_far_apart_among_identical_blocks_stay_apart():
    model = edits.repeated_blocks(60)
    mutant = copy.deepcopy(model)
    mutant.graph.node[5 * 10 + 4].op_type = "Sub"
    mutant.graph.node[5 * 30 + 3].attribute[0].i = 1
    for node in mutant.graph.node[5 * 50 : 5 * 51]:
        node.input[:] = ["late" if name == "x50" else name for name in node.input]
    mutant.graph.node.append(helper.make_node("Neg", ["x50"], ["early"]))
    mutant.graph.node.append(helper.make_node("Abs", ["early"], ["late"]))
    summaries = [change.summary for change in cf.diff(model, mutant).changes]
    assert summaries == ["2 nodes", "Sub 'x11'", "Softmax 'd30'"]


def test_an_early_edit_of_10000_nodes_is_one_change_and_a_few_lines():
    model = edits.repeated_blocks(2000)
    mutant = copy.deepcopy(model)
    mutant.graph.node[7].op_type = "Div"
    result = cf.diff(model, mutant)
    assert [change.details for change in result.changes] == [("op: Mul -> Div",)]
    before, after = (cf.diffing.snapshots.dumps(side).splitlines() for side in result.outlines)
    assert sum(old != new for old, new in zip(before, after, strict=True)) <= 5


@pytest.mark.parametrize("seed", range(20))
def test_unused_nodes_have_an_order_too(seed):
    """Random graphs of two ops, most of whose nodes no output needs."""
    chance = random.Random(seed)
    model, names = edits.repeated_blocks(1), ["x0", "w"]
    for number in range(30):
        inputs = chance.choices(names[: chance.choice([2, 6, 40])], k=chance.choice([1, 1, 2]))
        model.graph.node.append(
            helper.make_node(["Neg", "Add"][len(inputs) - 1], inputs, [f"u{number}"])
        )
        names.append(f"u{number}")
    assert cf.snapshot(edits.disguised(model, chance)) == cf.snapshot(model)
    assert cf.diff(model, edits.edited(model, edits.change_op, chance))
