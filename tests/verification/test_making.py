"""Made-up inputs, for the ways in which coords and tables reach a fused node."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import spellings as s
from building import BOOL, FLOAT, INT32, INT64, Graph
from planting import attention_model, pair

import companionforge_rewrite as cf
from companionforge_rewrite.verification import pairs
from companionforge_rewrite.verification.making import Maker, maker
from companionforge_rewrite.verification.runners import ThisProcess

GRID = (2, 9, 7, 6)


def made_up(folder, model, **options):
    with pairs.opened(*pair(folder, model), ThisProcess(), "cpu") as both:
        made = Maker(both, options.get("seed", 0), options.get("voxels"), lambda *_: None)
        return [case.feed for case in made.cases()]


def convolved(g, feats, coords, table=None):
    table = table or s.checked_table(g, coords, grid=GRID)
    return s.one_product(g, s.masked_rows(g, feats, table))


def plain(g):
    return g.input("coords", INT64, ["n", 4]), lambda f: f["coords"]


def batch_apart(g):
    xyz, batch = g.input("xyz", INT32, ["a", 3]), g.input("batch", INT32, ["b"])
    coords = g.Concat(g.Unsqueeze(batch, [1]), xyz, axis=1)
    return coords, lambda f: np.column_stack([f["batch"], f["xyz"]])


def reordered_and_shifted(g):
    order, shift = [3, 2, 1, 0], np.array([0, 50, -100, 1])
    coords = g.Add(g.Gather(g.input("zyxb", INT64, ["n", 4]), order, axis=1), shift)
    return coords, lambda f: f["zyxb"][:, order] + shift


def transposed_bytes(g):
    coords = g.Transpose(g.Cast(g.input("columns", ir.DataType.UINT8, [4, "n"]), to=INT64))
    return coords, lambda f: f["columns"].T


def among_floats(g):
    size = np.float32([1, 0.25, 0.25, 0.5])
    metres = g.Slice(g.input("points", FLOAT, ["n", 6]), [1], [5], [1])
    coords = g.Cast(g.Floor(g.Div(metres, size)), to=INT64)
    return coords, lambda f: np.floor(f["points"][:, 1:5] / size).astype(int)


def assert_fills_the_grid(lists):
    for coords in lists:
        assert len(np.unique(coords, axis=0)) == len(coords) > 300
        assert (coords >= 0).all()
        assert (coords < GRID).all()
        assert not np.array_equal(coords, np.unique(coords, axis=0)), "the rows are sorted"
    corners = np.indices((2,) * 4).reshape(4, -1).T * (np.array(GRID) - 1)
    assert {*map(tuple, corners)} <= {*map(tuple, lists[0])}


@pytest.mark.parametrize(
    "spelling", [plain, batch_apart, reordered_and_shifted, transposed_bytes, among_floats]
)
def test_coords_are_traced_to_the_inputs(tmp_path, spelling):
    g = Graph()
    feats = g.input("feats", FLOAT, ["n", 4])
    coords, of_feed = spelling(g)
    assert_fills_the_grid(
        list(map(of_feed, made_up(tmp_path, g.model(convolved(g, feats, coords)))))
    )


def test_the_grid_of_keys_is_found(tmp_path):
    g, feats, coords = s.start()
    table = s.padded_table(g, coords, (2, 11, 9, 8))
    feeds = made_up(tmp_path, g.model(convolved(g, feats, coords, table)))
    assert_fills_the_grid([feed["coords"] for feed in feeds])


def test_a_limit_behind_other_layers_is_found(tmp_path):
    feeds = made_up(tmp_path, "models/trellis2_pruning_decoder/slim")
    assert feeds[0]["coords"].max(axis=0).tolist() == [0, 7, 7, 7]


def test_a_fixed_number_of_rows_is_kept(tmp_path):
    g, feats, coords = s.start(rows=(400, 400))
    feeds = made_up(tmp_path, g.model(convolved(g, feats, coords)))
    assert_fills_the_grid([feed["coords"] for feed in feeds])


def test_a_shifted_window_is_filled(tmp_path):
    window, shift = np.array([1, 9, 9, 9]), np.array([0, 2, 3, 4])
    model = attention_model(window, shift)
    cells = (made_up(tmp_path, model)[1]["coords"] + shift) // window
    assert np.unique(cells, axis=0, return_counts=True)[1].max() == 9**3
    assert len(np.unique(cells[:, 0])) > 1


def test_a_table_has_rows_and_gaps_and_a_seed_repeats_it(tmp_path):
    feeds, again, other = (made_up(tmp_path, "conv/table_input/dynamo", seed=x) for x in (0, 0, 1))
    (name,) = (name for name, array in feeds[0].items() if array.dtype.kind == "i")
    table = feeds[0][name]
    assert (table.min(), table.max()) == (-1, len(table))  # the last is the row of zeros
    assert 0.1 < (table < 0).mean() < 0.5
    assert np.array_equal(table, again[0][name])
    assert not np.array_equal(table, other[0][name])


def test_other_inputs_get_values_that_the_model_takes(tmp_path):
    g, feats, coords = s.start()
    labels, masked = g.input("labels", INT64, ["n"]), g.input("masked", BOOL, ["n", 1])
    feats = g.Where(masked, g.Gather(g.weight(7, 4), labels), feats)
    scale = g.Cast(g.input("step", INT64, []), to=FLOAT)
    feeds = made_up(tmp_path, g.model(g.Mul(convolved(g, feats, coords), scale)))
    assert set(feeds[0]["labels"]) == set(range(7))
    assert_fills_the_grid([feed["coords"] for feed in feeds])


def test_layers_in_a_branch_are_fed_too(tmp_path):
    g, feats, coords = s.start()
    body, other = Graph(), Graph()
    branches = {
        "then_branch": body.returning(convolved(body, feats, coords)),
        "else_branch": other.returning(other.MatMul(feats, other.weight(4, 5))),
    }
    feeds = made_up(tmp_path, g.model(g.If(g.Greater(g.rows(feats), 0), **branches)))
    assert_fills_the_grid([feed["coords"] for feed in feeds])


def test_rows_stop_growing_before_memory_runs_out(tmp_path, monkeypatch):
    if not Path("/proc/self/clear_refs").exists():
        pytest.skip("this system cannot measure a peak")
    monkeypatch.setattr(maker, "MEMORY_BUDGET", 2**25)
    feeds = made_up(tmp_path, "attention/masked_fill_shifted/dynamo", voxels=20_000)
    assert 100 < len(feeds[1]["coords"]) < 3000


@pytest.mark.parametrize(
    ("dtype", "shape", "cause"),
    [(INT64, [], "fails"), (INT64, None, "does not say its shape"), (8, [1], "STRING")],
)
def test_an_input_that_cannot_be_guessed_is_named(tmp_path, dtype, shape, cause):
    g, feats, coords = s.start()
    place = g.Sub(g.Cast(g.input("secret", dtype, shape), to=INT64), 1234)
    model = g.model(g.Add(convolved(g, feats, coords), g.Gather(g.weight(2), place)))
    with pytest.raises(
        cf.InputError, match=f"cannot make up 'secret', so give --inputs: .*{cause}"
    ):
        cf.verify(*pair(tmp_path, model))


def test_three_columns_may_be_a_batch_of_images(tmp_path):
    g, feats, coords = s.start(INT64, columns=3)
    cells = g.Add(coords, [0, 1, 1])
    grid = g.ScatterND(g.Expand(-1, [2, 30, 20]), cells, g.Range(0, g.rows(feats), 1))
    table = g.GatherND(grid, g.Add(g.Unsqueeze(cells, [1]), s.offsets((3, 3))))
    model = g.model(s.one_product(g, s.masked_rows(g, feats, table), taps=9))
    assert made_up(tmp_path, model)[0]["coords"].max(axis=0).tolist() == [1, 27, 17]
