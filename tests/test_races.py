"""The reducing scatters that fusion leaves: each is named, and our session runs it in order."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from building import INT64, Graph
from scattering import PLACES, declare, model_of, operands, scattered, with_indices

import companionforge_rewrite as cf
from companionforge_rewrite.cli import main


def column(g, x):
    return g.Unsqueeze(x, [-1])


def row_numbers(g, x):
    return g.Range(0, g.rows(x), 1)


def integers(g, x):
    return g.Cast(x, to=INT64)


def kept(g, x):
    return g.Transpose(g.NonZero(g.Greater(x, 0.0)))


def best(g, x):
    return g.TopK(x, [2], outputs=2)[1]


def beside_row_numbers(g, x, picks):
    rows = g.Expand(column(g, row_numbers(g, x)), g.Shape(picks))
    return g.Concat(column(g, rows), column(g, picks), axis=-1)


def distinct_rows(g, x):
    return g.Unique(g.Max(integers(g, g.Slice(x, [0], [2], [1])), 0), axis=0)


DISTINCT = {
    "constants": lambda g, x: g.constant([[0, 1], [1, 0], [1, 1]]),
    "one index": lambda g, x: integers(g, g.Slice(g.Gather(x, 0), [0], [2])),
    "a range": lambda g, x: column(g, g.Add(g.Mul(row_numbers(g, x), 2), 3)),
    "a mask": kept,
    "a mask of rows": lambda g, x: kept(g, g.Gather(x, 0, axis=1)),
    "a sort": lambda g, x: column(g, best(g, g.Gather(x, 0, axis=1))),
    "the best of each row": lambda g, x: beside_row_numbers(g, x, best(g, x)),
    "a Unique": distinct_rows,
}
REPEATING = {
    "constants": lambda g, x: g.constant([[0, 1], [1, 0], [0, 1]]),
    "constants of both signs": lambda g, x: g.constant([[49], [-1]]),
    "a range through zero": lambda g, x: column(g, g.Sub(row_numbers(g, x), 3)),
    "a range that may be broadcast": lambda g, x: column(
        g, g.Expand(row_numbers(g, x), g.Shape(g.input("other", INT64, ["m"])))
    ),
    "a halved range": lambda g, x: column(g, g.Div(row_numbers(g, x), 2)),
    "one column of a mask": lambda g, x: g.Slice(kept(g, x), [0], [1], [1]),
    "the best of all rows": lambda g, x: column(g, best(g, x)),
    "data beside row numbers": lambda g, x: beside_row_numbers(g, x, integers(g, x)),
    "a Unique of both signs": lambda g, x: column(g, g.Unique(integers(g, x))),
    "one column of a Unique": lambda g, x: g.Slice(distinct_rows(g, x), [0], [1], [1]),
}


@pytest.mark.parametrize("name", DISTINCT)
def test_indices_that_cannot_repeat_are_neither_named_nor_fused(name):
    model = with_indices(DISTINCT[name])
    assert not cf.inspect(model).races
    assert not cf.optimize(model).changed


@pytest.mark.parametrize("name", REPEATING)
def test_indices_that_may_repeat_are_named_until_they_are_fused(name):
    model = with_indices(REPEATING[name])
    (race,) = cf.inspect(model).races
    assert "cf-rewrite optimize" in race.advice
    assert cf.optimize(model).changed
    assert not cf.inspect(model).races


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("dtype", "reduction"), [("i8", "add"), ("f8", "max"), ("f4", "mul")])
def test_what_cannot_fuse_is_left_and_named(dtype, reduction, place):
    model = model_of(operands(dtype=dtype), reduction, place)
    before, report, found = model.SerializeToString(), cf.optimize(model), cf.inspect(model)
    assert model.SerializeToString() == before
    (race,) = report.races
    assert (found.races, race.function) == ((race,), "Pool" * (place == "function"))
    assert "ScatterElements" in race.advice
    for text in (str(report), report.explain(), str(found)):
        assert all(part in text for part in (race.node, race.reason, race.advice))


def test_a_scatter_that_no_output_needs_is_not_named():
    g = Graph()
    values = declare(g, operands())
    g.ScatterND(*values, reduction="add")
    assert not cf.inspect(g.model(g.Relu(values[0]))).races


def test_a_scatter_with_no_reduction_is_not_named():
    assert not cf.inspect(model_of(operands(), "none", "function")).races


@pytest.mark.parametrize("command", [["inspect"], ["explain"], ["optimize", "--dry-run"]])
def test_the_commands_name_it_as_text(command, tmp_path, capsys):
    model = model_of(operands(dtype=np.int64))
    model.graph.node[0].name = "counts\x1b[2J"
    onnx.save(model, path := tmp_path / "model.onnx")
    assert main([*command, str(path)]) == 0
    assert "    counts\\x1b[2J\n" in capsys.readouterr().out
    assert main([*command, str(path), "--json"]) == 0
    assert [r["node"] for r in json.loads(capsys.readouterr().out)["races"]] == ["counts\x1b[2J"]


def many_threads():
    options = ort.SessionOptions()
    options.intra_op_num_threads = 4
    return options


@pytest.mark.parametrize("place", PLACES)
def test_our_session_loses_no_update(place):
    feed = operands(grid=(2, 2), lead=(100_000,), row=(8,), dtype=np.int64)
    session = cf.create_session(model_of(feed, "add", place), many_threads())
    wanted = scattered(feed, "add")
    for _ in range(3):
        np.testing.assert_array_equal(session.run(None, feed)[0], wanted, strict=True)


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_our_session_takes_any_ranks(reduction):
    model = model_of(operands(dtype=np.float64), reduction, sizes="unranked")
    session = cf.create_session(model)
    for grid, lead, row in [((3,), (), ()), ((3, 2), (4, 2), (2, 3)), ((3,), (2, 0), (4,))]:
        feed = operands(grid, lead, row, np.float64)
        np.testing.assert_allclose(session.run(None, feed)[0], scattered(feed, reduction))
    with pytest.raises(Exception, match="invalid index"):
        session.run(None, operands((3, 2), (1,), dtype=np.float64) | {"indices": [[0, 2]]})


@pytest.mark.parametrize("opener", [str, ir.load, onnx.load])
def test_our_session_keeps_external_weights_and_the_callers_model(opener, tmp_path):
    feed, g = operands(grid=(300,), dtype=np.int64), Graph()
    wanted, data = scattered(feed, "add"), feed.pop("data")
    model = g.model(g.ScatterND(data, *declare(g, feed), reduction="add"))
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True)
    source = opener(path)
    np.testing.assert_array_equal(cf.create_session(source).run(None, feed)[0], wanted)
    assert cf.inspect(source).op_counts == {"ScatterND": 1}
