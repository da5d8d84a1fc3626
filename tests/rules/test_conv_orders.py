"""Convolutions that search, multiply or add up in another order than gather, product, sum."""

import numpy as np
import pytest
import spellings as s
from building import FLOAT, INT64, forms, fuse, voxels

import companionforge_rewrite as cf

FEEDS = [voxels(0, dtype=np.int64), voxels(1, count=1, dtype=np.int64)]
ROOMY = (2, 8, 8, 8)


def keys_and_queries(g, coords):
    keys = s.linear_key(g, g.Add(coords, (0, 1, 1, 1)), ROOMY)
    return keys, g.Add(g.Unsqueeze(keys, [1]), s.offsets() @ s.strides_of(ROOMY))


def bisected(steps, *, reads_before):
    """A search for the first key that is not below the query, or for the key before a greater."""
    g, feats, coords = s.start(INT64)
    keys, wanted = keys_and_queries(g, coords)
    ordered, order = g.TopK(keys, g.Shape(keys), largest=0, outputs=2)
    low, high = (g.Expand(end, g.Shape(wanted)) for end in (0, g.Sub(g.rows(keys), 1)))
    for _ in range(steps):
        middle = g.Div(g.Add(low, high), 2)
        is_low = (g.LessOrEqual if reads_before else g.Less)(g.Gather(ordered, middle), wanted)
        low = g.Where(is_low, g.Min(g.Add(middle, 1), high), low)
        high = g.Where(is_low, high, middle)
    place = g.Max(g.Sub(low, 1), 0) if reads_before else low
    table = g.Where(g.Equal(g.Gather(ordered, place), wanted), g.Gather(order, place), -1)
    return g.model(s.one_product(g, s.masked_rows(g, feats, table)))


def test_a_bisection_refuses_more_rows_than_its_steps_cover():
    fused, report = fuse(bisected(8, reads_before=False), FEEDS)
    assert forms(report) == ["keyed"]
    with pytest.raises(cf.InputError, match="256"):
        cf.create_session(fused).run(None, voxels(count=257, dtype=np.int64))


def test_a_bisection_that_never_finds_the_last_key_is_kept():
    assert forms(fuse(bisected(32, reads_before=True), FEEDS)[1]) == ["indexed"]


@pytest.mark.parametrize("is_flat", [False, True])
def test_products_may_come_before_the_gather(is_flat):
    g, feats, _ = s.start(INT64)
    table, taps = g.input("table", INT64, ["n", 27]), np.arange(27)
    products = g.Reshape(g.MatMul(feats, g.weight(4, 27 * 5)), [-1, 27, 5])
    padded = g.Concat(products, np.zeros((1, 27, 5), np.float32), axis=0)
    if is_flat:
        picked = g.Gather(g.Reshape(padded, [-1, 5]), g.Add(g.Mul(table, 27), taps))
    else:
        digits = (g.Unsqueeze(digit, [2]) for digit in (table, g.Expand(taps, g.Shape(table))))
        picked = g.GatherND(padded, g.Concat(*digits, axis=2))
    feed = FEEDS[0] | {"table": np.random.default_rng(0).integers(-1, 151, (150, 27))}
    assert forms(fuse(g.model(g.ReduceSum(picked, [1], keepdims=0)), [feed])[1]) == ["indexed"]


def added_by_pairs(g, rows, taps, targets, count):
    products = g.Einsum(rows, g.Gather(g.weight(8, 4, 5), taps), equation="pc,pco->po")
    zeros = g.Expand(0.0, g.Concat(g.Unsqueeze(count, [0]), [5], axis=0))
    return g.ScatterND(zeros, g.Unsqueeze(targets, [1]), products, reduction="add")


def test_each_voxel_may_be_one_pair():
    g, feats, coords = s.start(INT64)
    sites, _, parents = g.Unique(s.floor_div(g, coords, (1, 2, 2, 2)), axis=0, outputs=3)
    octants = s.linear_key(g, g.Mod(coords, (1, 2, 2, 2)), (1, 2, 2, 2))
    _, report = fuse(g.model(added_by_pairs(g, feats, octants, parents, g.rows(sites))), FEEDS)
    assert forms(report) == ["pairs"]


def test_a_spare_last_row_that_is_sliced_off_may_collect_pairs():
    g, feats, _ = s.start(INT64)
    limits = {"sources": 150, "taps": 8, "targets": 151}
    sources, taps, targets = (g.input(name, INT64, ["pairs"]) for name in limits)
    total = added_by_pairs(g, g.Gather(feats, sources), taps, targets, g.Add(g.rows(feats), 1))
    random = np.random.default_rng(0)
    feed = FEEDS[0] | {name: random.integers(limit, size=900) for name, limit in limits.items()}
    _, report = fuse(g.model(g.Add(g.Slice(total, [0], [-1], [0]), g.weight(5))), [feed])
    assert forms(report) == ["pairs"]


def test_a_match_of_all_keys_by_argmax():
    g, feats, coords = s.start(INT64)
    keys, wanted = keys_and_queries(g, coords)
    matches = g.Cast(g.Equal(g.Unsqueeze(wanted, [2]), keys), to=FLOAT)
    is_found = g.Greater(g.ReduceMax(matches, [2], keepdims=0), 0.0)
    table = g.Where(is_found, g.ArgMax(matches, axis=2, keepdims=0), -1)
    repeated = FEEDS[0] | {"coords": FEEDS[0]["coords"] // 2}
    model = g.model(s.one_product(g, s.masked_rows(g, feats, table)))
    assert fuse(model, [*FEEDS, repeated])[1].counts == {"SparseConv3D": 1}


def test_a_tap_may_list_only_the_first_rows():
    g, feats, _ = s.start(INT64)
    total = g.Expand(0.0, g.Concat(g.Shape(feats, end=1), [5], axis=0))
    for name, rows in (("all", "n"), ("first", 20)):
        column = g.input(name, INT64, [rows])
        listed = g.Transpose(g.NonZero(g.GreaterOrEqual(column, 0)))
        products = g.MatMul(g.Gather(feats, g.GatherND(column, listed)), g.weight(4, 5))
        total = g.ScatterND(total, listed, products, reduction="add")
    column = np.random.default_rng(0).integers(-1, 150, 150)
    _, report = fuse(g.model(total), [FEEDS[0] | {"all": column, "first": column[:20]}])
    assert forms(report) == ["indexed"]
