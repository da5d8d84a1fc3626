import math

import ml_dtypes
import numpy as np
import onnx
import pytest
import spellings as s
from building import (
    BOOL,
    FLOAT,
    INT32,
    INT64,
    Graph,
    forms,
    fuse,
    op_types,
    reasons,
    run_original,
    voxels,
)

import companionforge_rewrite as cf

FEEDS = [voxels(0), voxels(1, count=400), voxels(2, count=1)]
CORNERS = s.offsets((2, 2, 2)) + np.array([0, 1, 1, 1])


def group(g, coords):
    """The coarse voxels, each row's parent, and the counts."""
    cells = s.floor_div(g, g.Cast(coords, to=INT64), (1, 2, 3, 2))
    coarse, _, parents, counts = g.Unique(cells, axis=0, outputs=4)
    return coarse, parents, counts


def scatter(g, rows, parents, groups, reduction="add", start=0.0, channels=4):
    base = g.Expand(start, g.Concat(g.Unsqueeze(groups, [0]), [channels], axis=0))
    return g.ScatterND(base, g.Unsqueeze(parents, [1]), rows, reduction=reduction)


def counted(g, feats, parents, groups, start=0.0):
    ones = g.Expand(1.0, g.Concat(g.Shape(feats, end=1), [1], axis=0))
    return scatter(g, ones, parents, groups, start=start, channels=1)


POOLS = {
    "sum": lambda g, *a: scatter(g, *a),
    "max": lambda g, *a: scatter(g, *a, "max", -math.inf),
    "mean": lambda g, *a: g.Div(scatter(g, *a), counted(g, *a)),
    "clamped mean": lambda g, *a: g.Div(scatter(g, *a), g.Clip(counted(g, *a), 1.0)),
    "guarded mean": lambda g, *a: g.Div(scatter(g, *a), g.Add(counted(g, *a), 1e-9)),
    "mean with self": lambda g, *a: g.Div(scatter(g, *a), counted(g, *a, 1.0)),
}


@pytest.mark.parametrize("pool", POOLS)
def test_each_reduction_takes_its_unique_with_it(pool):
    g, feats, coords = s.start()
    coarse, parents, counts = group(g, coords)
    fused, _ = fuse(g.model(POOLS[pool](g, feats, parents, g.rows(coarse)), coarse, counts), FEEDS)
    assert op_types(fused) == ["SparseDownsample"]


@pytest.mark.parametrize("pool", POOLS)
def test_given_parents_may_be_negative_or_leave_a_group_empty(pool):
    g = Graph()
    feats, parents = g.input("feats", FLOAT, ["n", 4]), g.input("parents", INT64, ["n"])
    feed = FEEDS[0] | {"parents": np.random.default_rng(0).integers(-20, 20, 150)}
    assert forms(fuse(g.model(POOLS[pool](g, feats, parents, g.constant(90))), [feed])[1]) == [
        "indexed"
    ]


def test_a_divisor_that_is_not_the_count_stays_in_the_graph():
    g, feats, coords = s.start()
    coarse, parents, _ = group(g, coords)
    arguments = feats, parents, g.rows(coarse)
    out = g.Div(scatter(g, *arguments), g.Clip(counted(g, *arguments), 2.0))
    assert {"SparseDownsample", "Div"} <= set(op_types(fuse(g.model(out), FEEDS)[0]))


def test_two_poolings_share_one_grouping():
    g, feats, coords = s.start()
    coarse, parents, _ = group(g, coords)
    pooled = [POOLS[pool](g, feats, parents, g.rows(coarse)) for pool in ("mean", "max")]
    fused, report = fuse(g.model(*pooled), FEEDS)
    assert forms(report) == ["coordinate", "indexed"]
    assert "Unique" not in op_types(fused)


def test_features_that_depend_on_the_groups_make_no_cycle():
    g, feats, coords = s.start()
    coarse, parents, _ = group(g, coords)
    centred = g.Sub(feats, g.Gather(g.Cast(coarse, to=FLOAT), parents))
    fused, _ = fuse(g.model(scatter(g, centred, parents, g.rows(coarse))), FEEDS)
    assert {"SparseDownsample", "Unique"} <= set(op_types(fused))


def test_an_unsorted_unique_is_left_to_make_the_groups():
    g, feats, coords = s.start()
    keys, _, parents = g.Unique(
        s.linear_key(g, g.Div(g.Cast(coords, to=INT64), 2), s.GRID), sorted=0, outputs=3
    )
    _, report = fuse(g.model(scatter(g, feats, parents, g.rows(keys))), FEEDS)
    assert forms(report) == ["indexed"]
    assert "sorted Unique" in reasons(report)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_fused_in_its_own_dtype(dtype):
    half = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def model(cast):
        g, feats, coords = s.start()
        coarse, parents, _ = group(g, coords)
        rows = g.Cast(feats, to=half) if cast else feats
        start = np.array(-math.inf, dtype if cast else np.float32)
        pooled = scatter(g, rows, parents, g.rows(coarse), "max", start)
        return g.model(g.Cast(g.Gather(pooled, parents), to=FLOAT))

    fused = model(cast=True)
    assert cf.optimize(fused).counts == {"SparseDownsample": 1, "SparseUpsample": 1}
    (result,) = cf.create_session(fused).run(None, FEEDS[0])
    np.testing.assert_array_equal(
        result, run_original(model(cast=False), FEEDS[0])[0].astype(dtype)
    )


ORPHANS = {
    "zero": s.masked_rows,
    "first": lambda g, feats, rows: g.Gather(feats, g.Max(rows, 0)),
    "last": lambda g, feats, rows: g.Gather(feats, rows),
}


def upsampling(orphans, shift=0):
    g, feats, coords = s.start(INT64)
    fine = g.input("fine", INT64, ["m", 4])
    wanted = s.floor_div(g, g.Add(fine, (0, shift, 0, 0)), (1, 2, 1, 3))
    model = g.model(ORPHANS[orphans](g, feats, s.lookup(g, coords, wanted)))
    return model, [
        voxels(dtype=np.int64) | {"fine": voxels(1, 300, (2, 10, 6, 18), dtype=np.int64)["coords"]}
    ]


@pytest.mark.parametrize("orphans", ORPHANS)
def test_an_upsample_keeps_what_a_voxel_with_no_parent_gets(orphans):
    assert op_types(fuse(*upsampling(orphans))[0]) == ["SparseUpsample"]


def test_an_upsample_by_shifted_coords_keeps_its_lookup():
    _, report = fuse(*upsampling("last", shift=1))
    assert forms(report) == ["indexed"]
    assert "not always that of the coarse voxel" in reasons(report)


def test_an_ordinary_gather_or_repeat_is_left_alone():
    g, feats, _ = s.start()
    repeated = g.Reshape(g.Tile(feats, [1, 8]), [-1, 4])
    report = cf.optimize(g.model(g.Gather(feats, g.input("rows", INT64, ["m"])), repeated))
    assert (report.layers, report.misses) == ((), ())


def subdivision(g, feats, coords, corners, factor, dtype=np.int32):
    scaled = g.Unsqueeze(g.Mul(coords, np.array(factor, dtype)), [1])
    children = g.Reshape(g.Add(scaled, corners.astype(dtype)), [-1, len(factor)])
    return g.Reshape(g.Tile(feats, [1, len(corners)]), [-1, 4]), children


@pytest.mark.parametrize(
    ("corners", "factor"),
    [
        (CORNERS[::-1], (1, 2, 2, 2)),
        (CORNERS[:, ::-1], (2, 2, 2, 1)),
        (np.argwhere(np.ones((1, 3, 1, 2))), (1, 3, 1, 2)),
    ],
)
def test_any_child_order_and_factor_with_overflow_kept(corners, factor):
    g, feats, coords = s.start()
    huge = FEEDS[0] | {"coords": FEEDS[0]["coords"] + 2**30}
    fused, _ = fuse(g.model(*subdivision(g, feats, coords, corners, factor)), [*FEEDS, huge])
    assert op_types(fused) == ["SparseSubdivide", "Cast"]


def test_a_mask_by_compress_on_two_branches():
    g, feats, coords = s.start()
    keep = g.Reshape(g.Greater(g.Tile(feats, [1, 2]), 0.0), [-1])
    first, children = subdivision(g, feats, coords, CORNERS, (1, 2, 2, 2))
    second, _ = subdivision(g, g.Neg(feats), coords, CORNERS, (1, 2, 2, 2))
    fused, report = fuse(
        g.model(*(g.Compress(x, keep, axis=0) for x in (first, second, children))), FEEDS
    )
    assert forms(report) == ["masked", "masked"]
    assert "Compress" not in op_types(fused)


@pytest.mark.parametrize("lowest", [0, -1])
def test_a_spare_last_group_that_is_sliced_off_may_collect_rows(lowest):
    g, feats, _ = s.start()
    layer = (feats, g.input("parents", INT64, ["n"]), g.constant(11))
    total, count = (g.Slice(step(g, *layer), [0], [10], [0]) for step in (scatter, counted))
    parents = np.random.default_rng(0).integers(lowest, lowest + 11, 150)
    _, report = fuse(g.model(g.Div(total, g.Max(count, 1.0))), [FEEDS[0] | {"parents": parents}])
    assert forms(report) == ["indexed"]


@pytest.mark.parametrize(
    ("dtype", "shift", "form"),
    [(np.uint8, -3, "keyed"), (np.int16, 2**15 - 3, "keyed"), (np.int32, 2**31 - 3, "coordinate")],
)
def test_coords_that_overflow_a_narrow_cast_are_grouped_as_before(dtype, shift, form):
    g, feats, coords = s.start(INT64)
    coarse, parents, _ = group(
        g, g.Cast(coords, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    )
    feed = voxels(dtype=np.int64)
    feed["coords"][:, 1] += shift
    _, report = fuse(g.model(scatter(g, feats, parents, g.rows(coarse)), coarse), [feed])
    assert forms(report) == [form]


def test_a_count_that_overflows_is_no_mean():
    g, feats, _ = s.start()
    parents, groups = g.input("parents", INT64, ["n"]), g.constant(2)
    ones = g.Expand(np.array(1, np.uint8), g.Concat(g.Shape(feats, end=1), [1], axis=0))
    count = scatter(g, ones, parents, groups, start=np.array(0, np.uint8), channels=1)
    mean = g.Div(scatter(g, feats, parents, groups), g.Cast(count, to=FLOAT))
    fused, _ = fuse(g.model(mean), [FEEDS[1] | {"parents": (np.arange(400) < 300) * 1}])
    assert "Div" in op_types(fused)


def test_a_product_is_left_with_a_reason():
    g, feats, coords = s.start()
    coarse, parents, _ = group(g, coords)
    _, report = fuse(g.model(scatter(g, feats, parents, g.rows(coarse), "mul", 1.0)), FEEDS)
    assert "multiplied" in reasons(report)


def test_groups_as_runs_of_sorted_keys():
    g, feats, coords = s.start(INT64)
    keys = s.linear_key(g, s.floor_div(g, coords, (1, 2, 2, 2)), s.GRID)
    ordered, order = g.TopK(keys, g.Shape(keys), largest=0, outputs=2)
    changes = g.Not(g.Equal(g.Slice(ordered, [1], [2**62]), g.Slice(ordered, [0], [-1])))
    runs = g.CumSum(g.Concat([0], g.Cast(changes, to=INT64), axis=0), 0)
    pooled = scatter(g, g.Gather(feats, order), runs, g.Add(g.Gather(runs, -1), 1))
    _, report = fuse(g.model(pooled), [voxels(dtype=np.int64)])
    assert report.counts == {"SparseDownsample": 1}


def branch():
    body = Graph()
    body.graph.opset_imports.clear()
    return body


def subdivided(g, feats, coords):
    return subdivision(g, feats, coords, CORNERS, (1, 2, 2, 2))


CHOICES = [FEEDS[0] | {"choice": np.array(choice)} for choice in (True, False)]


def test_each_branch_subdivides_its_own_coords():
    g, feats, coords = s.start()
    first, second = (
        body.returning(*subdivided(body, *(getattr(body, op)(x) for x in (feats, coords))))
        for body, op in ((branch(), "Abs"), (branch(), "Neg"))
    )
    choice = g.input("choice", BOOL, [])
    outputs = g.If(choice, then_branch=first, else_branch=second, outputs=2)
    assert forms(fuse(g.model(*outputs), CHOICES)[1]) == ["coordinate", "coordinate"]


def test_coords_inside_a_branch_cannot_serve_rows_outside():
    g, feats, coords = s.start()
    first, second = (
        body.returning(subdivided(body, feats, body.Neg(coords))[1])
        for body in (branch(), branch())
    )
    children = g.If(g.input("choice", BOOL, []), then_branch=first, else_branch=second)
    assert not fuse(g.model(subdivided(g, feats, coords)[0], children), CHOICES)[1].layers


def test_coords_that_depend_on_the_repeated_rows_make_no_cycle():
    g, feats, coords = s.start()
    rows = g.Reshape(g.Tile(feats, [1, 8]), [-1, 4])
    moved = g.Add(coords, g.Cast(g.ReduceMax(g.Relu(rows), [0]), to=INT32))
    assert not fuse(g.model(rows, subdivided(g, feats, moved)[1]), FEEDS)[1].layers


def test_coords_behind_a_condition_on_the_repeated_rows_make_no_cycle():
    g, feats, coords = s.start()
    rows = g.Reshape(g.Tile(feats, [1, 8]), [-1, 4])
    first, second = (body.returning(body.Identity(coords)) for body in (branch(), branch()))
    always = g.Equal(g.Gather(g.Shape(rows), 1), 4)
    moved = g.CumSum(g.If(always, then_branch=first, else_branch=second), 0)
    assert not fuse(g.model(rows, subdivided(g, feats, moved)[1]), FEEDS)[1].layers
