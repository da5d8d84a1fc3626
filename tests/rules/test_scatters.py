import math

import numpy as np
import onnx
import pytest
import spellings as s
from building import FLOAT, INT64, Graph, exported, forms, fuse, op_types, reasons, voxels
from scattering import PLACES, declare, model_of, operands, scattered

import companionforge_rewrite as cf

LAYOUTS = {
    "rows": {},
    "a map": {"grid": (2, 5, 3)},
    "scalars": {"row": ()},
    "scalars on a map": {"grid": (4, 3), "row": ()},
    "heads": {"row": (2, 3)},
    "leading axes": {"grid": (4, 3), "lead": (5, 2, 6)},
    "one output row": {"grid": (1,)},
}


def fused_session(model):
    report = cf.optimize(model)
    assert (report.counts, report.races, report.misses) == ({"SparseDownsample": 1}, (), ())
    assert "ScatterND" not in cf.inspect(model).op_counts
    return cf.create_session(model)


def assert_scatters(session, feed, reduction):
    (result,) = session.run(None, feed)
    np.testing.assert_allclose(result, scattered(feed, reduction), atol=1e-4, strict=True)


@pytest.mark.parametrize("sizes", ["fixed", "open", "unranked"])
@pytest.mark.parametrize("reduction", ["add", "max", "min"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_scatter_into_features(layout, reduction, sizes):
    feed = operands(**LAYOUTS[layout])
    session = fused_session(model_of(feed, reduction, sizes=sizes))
    assert_scatters(session, feed, reduction)
    for rows in (0, 1) * (sizes != "fixed"):
        fewer = {name: feed[name][:rows] for name in ("indices", "updates")}
        assert_scatters(session, feed | fewer, reduction)


def test_a_batch_of_no_rows_each():
    g, feed = Graph(), operands(grid=(7,), lead=(4, 3), row=(5,))
    indices, updates = (
        g.input("indices", INT64, [4, "n", 1]),
        g.input("updates", FLOAT, [4, "n", 5]),
    )
    model = g.model(g.ScatterND(g.Expand(0.0, [7, 5]), indices, updates, reduction="add"))
    assert fuse(model, [feed, {name: x[:, :0] for name, x in feed.items()}])[1].layers


@pytest.mark.parametrize("place", PLACES)
def test_at_any_depth(place):
    feed = operands(grid=(4, 3))
    assert_scatters(fused_session(model_of(feed, "add", place)), feed, "add")


@pytest.mark.parametrize("start", [0.0, 1.5, -math.inf, math.inf, np.finfo(np.float32).min])
@pytest.mark.parametrize("reduction", ["add", "max", "min"])
def test_any_start(reduction, start):
    feed, g = operands(grid=(4, 3)), Graph()
    data = np.full_like(feed.pop("data"), start)
    base = g.Expand(np.float32(start), data.shape)
    model = g.model(g.ScatterND(base, *declare(g, feed), reduction=reduction))
    (result,) = fused_session(model).run(None, feed)
    np.testing.assert_allclose(result, scattered(feed | {"data": data}, reduction), atol=1e-4)


@pytest.mark.parametrize("sizes", ["fixed", "open", "unranked"])
@pytest.mark.parametrize("stray", [(0, 3), (1, -4), (4, -3), (-5, 0), (2**62, 0)])
def test_an_index_out_of_range_reaches_no_other_cell(stray, sizes):
    feed = operands(grid=(4, 3))
    feed["indices"][9] = stray
    with pytest.raises(Exception, match="invalid index"):
        fused_session(model_of(feed, sizes=sizes)).run(None, feed)


def test_a_scatter_of_constants_whose_result_is_a_weight():
    feed, g = operands(), Graph()
    weight = g.ScatterND(*feed.values(), reduction="add")
    model = g.model(g.MatMul(g.input("x", FLOAT, ["n", 7]), weight))
    assert not fuse(model, [{"x": np.eye(7, dtype=np.float32)}])[1].races


@pytest.mark.parametrize("reduction", ["add", "max", "min"])
@pytest.mark.parametrize(
    ("data", "index", "axis"),
    [
        ((7, 4), (60, 1), 0),
        ((7, 2, 3), (60, 1, 1), 0),
        ((4, 7), (1, 60), -1),
        ((3, 7, 4), (2, 60, 1), 1),
        ((2, 4, 7), (2, 1, 60), 2),
    ],
)
def test_scatter_elements_by_an_expanded_index(data, index, axis, reduction):
    random, g = np.random.default_rng(0), Graph()
    full = [size if n == 1 else n for size, n in zip(data, index, strict=True)]
    feed = {
        "data": random.normal(size=data).astype(np.float32),
        "index": random.integers(-7, 7, index),
        "updates": random.normal(size=full).astype(np.float32),
    }
    base, picks, updates = declare(g, feed, "fixed")
    out = g.ScatterElements(base, g.Expand(picks, full), updates, axis=axis, reduction=reduction)
    assert forms(fuse(g.model(out), [feed])[1]) == ["indexed"]


def test_scatter_elements_with_an_index_for_each_element_is_left():
    g = Graph()
    data, updates = g.input("data", FLOAT, [7, 4]), g.input("updates", FLOAT, ["n", 4])
    out = g.ScatterElements(data, g.input("index", INT64, ["n", 4]), updates, reduction="add")
    report = cf.optimize(g.model(out))
    assert (report.layers, report.races) == ((), ())


@pytest.mark.parametrize(("reduction", "start"), [("min", math.inf), ("max", 0.0), ("add", 1.0)])
def test_the_unique_that_makes_the_groups_goes_too(reduction, start):
    g, feats, coords = s.start(INT64)
    coarse, _, parents = g.Unique(s.floor_div(g, coords, (1, 2, 2, 2)), axis=0, outputs=3)
    base = g.Expand(start, g.Concat(g.Shape(coarse, end=1), [2, 2], axis=0))
    heads = g.Reshape(feats, [-1, 2, 2])
    out = g.ScatterND(base, g.Unsqueeze(parents, [1]), heads, reduction=reduction)
    fused, report = fuse(g.model(out, coarse), [voxels(dtype=np.int64)])
    assert forms(report) == ["coordinate"]
    assert "Unique" not in op_types(fused)


@pytest.mark.parametrize("name", ["dynamo", "script"])
def test_an_exported_maximum_that_starts_from_zero(name):
    fused, report = fuse(*exported(f"traps/down_max_from_zero/{name}"))
    assert report.counts == {"SparseDownsample": 1}
    assert "Max" in op_types(fused)


def test_a_chain_of_scatters_that_is_sliced():
    feed, g = operands(), Graph()
    out, *others = declare(g, feed)
    for reduction in ("add", "max", "add", "min"):
        out = g.ScatterND(out, *others, reduction=reduction)
    fused, report = fuse(g.model(g.Slice(out, [1], [-1])), [feed])
    assert forms(report) == ["indexed"] * 4
    assert not cf.optimize(fused).changed


def test_a_base_of_unknown_type():
    feed, g = operands(), Graph()
    g.graph.opset_imports["com.microsoft"] = 1
    data, *others = declare(g, feed)
    out = g.ScatterND(g.FastGelu(data, domain="com.microsoft"), *others, reduction="max")
    out.type, out.shape = data.type, data.shape
    assert forms(fuse(g.model(out), [feed])[1]) == ["indexed"]


def test_half_precision():
    feed = operands(grid=(4, 3), dtype=np.float16)
    assert_scatters(fused_session(model_of(feed, "min")), feed, "min")


def test_a_result_too_large_for_the_kernel_is_left():
    g = Graph()
    shapes = {"data": (FLOAT, [1024] * 3), "indices": (INT64, ["n", 3]), "ones": (FLOAT, ["n"])}
    values = [g.input(name, *kind) for name, kind in shapes.items()]
    model = g.model(g.ScatterND(*values, reduction="add"))
    before, report = onnx.ModelProto.SerializeToString(model), cf.optimize(model)
    assert "larger than a fused op may give" in reasons(report)
    assert (len(report.races), model.SerializeToString()) == (1, before)
