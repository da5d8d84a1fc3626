"""Padded input, and other repeated or stray voxels, against the original in onnxruntime."""

import functools

import numpy as np
import pytest
import spellings as s
from building import (
    FLOAT,
    INT32,
    INT64,
    LAYERS,
    assert_same_outputs,
    exported,
    forms,
    fuse,
    op_types,
    reasons,
    voxels,
)

import companionforge_rewrite as cf

ROOMY = (2, 8, 8, 8)
# TorchScript flattens a gather from a volume, so these scatter a negative voxel to one cell and
# gather round another.
FLATTENED = ["conv/densify_conv3d/script", "conv/dilated_x_fastest/slim"]
DISTINCT = voxels(dtype=np.int64)
REPEATED = DISTINCT | {"coords": DISTINCT["coords"] // 2}  # with other features


def padded(feed, coords=None):
    """With copies of the last row, or with rows of zeros at these coords."""

    def pad(name, rows):
        filler = rows[-1] if coords is None else coords if name.endswith("coords") else 0
        return np.concatenate([rows, np.full_like(rows[:7], filler)])

    return {name: pad(name, rows) for name, rows in feed.items()}


@pytest.mark.parametrize("name", [name for name in LAYERS if "table_input" not in name])
def test_an_export_takes_input_that_is_padded(name):
    model, (feed, *_) = exported(name)
    feeds = [padded(feed), padded(feed, 0)]
    if name.startswith(("conv", "mesh", "resample/up")) and name not in FLATTENED:
        feeds.append(padded(feed, -1))
    fuse(model, feeds, tolerance=1e-2)


@pytest.mark.parametrize("name", FLATTENED)
def test_a_voxel_below_the_grid_is_refused_unless_its_fate_is_proven(name):
    model, (feed, *_) = exported(name)
    cf.optimize(model)
    with pytest.raises(cf.InputError, match=r"is \[-1, -1, -1, -1\], outside the grid"):
        cf.create_session(model).run(None, padded(feed, -1))


def test_a_decoder_takes_input_that_is_padded():
    model, (feed, *_) = exported("models/trellis2_pruning_decoder/slim")
    fuse(model, [padded(feed), padded(feed, 0), padded(feed, [-1, 0, 0, 0])], tolerance=1e-3)


def keys_and_queries(g, coords):
    keys = s.linear_key(g, g.Add(coords, (0, 1, 1, 1)), ROOMY)
    return keys, g.Add(g.Unsqueeze(keys, [1]), s.offsets() @ s.strides_of(ROOMY))


def counted(g, keys, wanted, *, is_right=False):
    ordered, order = g.TopK(keys, g.Shape(keys), largest=0, outputs=2)
    is_before = (g.LessOrEqual if is_right else g.Less)(ordered, g.Unsqueeze(wanted, [2]))
    count = g.ReduceSum(g.Cast(is_before, to=INT64), [2], keepdims=0)
    place = g.Max(g.Sub(count, 1), 0) if is_right else g.Min(count, g.Sub(g.rows(keys), 1))
    return g.Where(g.Equal(g.Gather(ordered, place), wanted), g.Gather(order, place), -1)


def matches(g, coords):
    same = g.Equal(g.Unsqueeze(g.Add(g.Unsqueeze(coords, [1]), s.offsets()), [2]), coords)
    return s.every(g, same)


def first_match(g, coords, test="Greater", than=0):
    found = g.Cast(matches(g, coords), to=INT64)
    is_found = getattr(g, test)(g.ReduceSum(found, [2], keepdims=0), than)
    return g.Where(is_found, g.ArgMax(found, axis=2, keepdims=0), -1)


def by_table(make):
    return lambda g, feats, coords: s.masked_rows(g, feats, make(g, coords))


def summed_matches(g, feats, coords):
    return g.MatMul(g.Cast(matches(g, coords), to=FLOAT), feats)


DEFINED = {
    "left search": (by_table(lambda g, c: counted(g, *keys_and_queries(g, c))), "first"),
    "right search": (
        by_table(lambda g, c: counted(g, *keys_and_queries(g, c), is_right=True)),
        "last",
    ),
    "argmax": (by_table(first_match), "first"),
    "sum of matches": (summed_matches, "sum"),
}


def repeats_in(model):
    return {
        a.s.decode() for node in model.graph.node for a in node.attribute if a.name == "repeats"
    }


@pytest.mark.parametrize("name", DEFINED)
def test_layers_read_the_row_that_their_original_does_at_a_repeat(name):
    (g, x, coords), (gather, repeats) = s.start(INT64), DEFINED[name]
    for _ in range(2):
        x = g.Relu(s.one_product(g, gather(g, x, coords), out=4))
    fused, report = fuse(g.model(x), [DISTINCT, REPEATED, padded(DISTINCT, -1)], tolerance=1e-3)
    assert report.counts == {"SparseConv3D": 2}
    assert repeats_in(fused) == {repeats}


def test_a_search_with_bounds_checks_takes_voxels_far_below_its_grid():
    g, feats, coords = s.start(INT64)
    wanted = g.Add(g.Unsqueeze(coords, [1]), s.offsets())
    rows = counted(g, *(s.linear_key(g, x, s.GRID) for x in (coords, wanted)))
    inside = g.And(g.GreaterOrEqual(wanted, 0), g.Less(wanted, s.GRID))
    table = g.Where(s.every(g, g.Gather(inside, [1, 2, 3], axis=2)), rows, -1)
    feeds = [padded(DISTINCT, -1), moved(DISTINCT, 1, -5000), moved(DISTINCT, 3, -1)]
    _, report = fuse(g.model(s.one_product(g, s.masked_rows(g, feats, table))), feeds)
    assert forms(report) == ["coordinate"]


def test_a_test_for_just_one_match_misses_a_repeated_voxel():
    g, feats, coords = s.start(INT64)
    rows = s.masked_rows(g, feats, first_match(g, coords, "Equal", 1))
    assert forms(fuse(g.model(s.one_product(g, rows)), [REPEATED])[1]) == ["indexed"]


@pytest.mark.parametrize("name", ["left search", "sum of matches"])
def test_a_centre_tap_with_no_lookup_reads_its_own_row(name, monkeypatch):
    monkeypatch.setattr(s, "offsets", functools.partial(np.delete, s.offsets(), 13, axis=0))
    g, feats, coords = s.start(INT64)
    others = s.one_product(g, DEFINED[name][0](g, feats, coords), taps=26)
    fused, _ = fuse(g.model(g.Add(others, g.MatMul(feats, g.weight(4, 5)))), [DISTINCT, REPEATED])
    assert op_types(fused)[-1] == "SparseConv3D"
    assert "MatMul" not in op_types(fused)


def test_a_scatter_takes_repeats_that_are_equal_but_for_rounding():
    feed = padded(voxels())
    feed["feats"][-1] *= np.float32(1 + 1e-6)
    fused, _ = fuse(s.conv_model(), [feed])
    feed["feats"][-1] *= np.float32(1.001)
    with pytest.raises(cf.InputError, match=r"row 156 repeats .* of row 149 with other values"):
        cf.create_session(fused).run(None, feed)


def test_a_scatter_takes_any_repeats_that_nothing_reads():
    model, (feed, *_) = exported("resample/up_by_lookup/dynamo")
    coarse, fine = (name for name, rows in feed.items() if rows.dtype.kind == "i")
    feed[coarse][1] = feed[coarse][0]
    is_read = (feed[fine] // [1, 2, 2, 2] == feed[coarse][0]).all(1)
    fused, _ = fuse(model, [feed | {fine: feed[fine][~is_read]}])
    with pytest.raises(cf.InputError, match="row 1 repeats"):
        cf.create_session(fused).run(None, feed)


def test_a_convolution_after_a_subdivision_takes_padding():
    g, feats, coords = s.start(INT64)
    children = np.insert(np.argwhere(np.ones((2, 2, 2))), 0, 0, axis=1)
    fine = g.Reshape(g.Add(g.Unsqueeze(g.Mul(coords, (1, 2, 2, 2)), [1]), children), [-1, 4])
    copies = g.Reshape(g.Tile(feats, [1, 8]), [-1, 4])
    table = s.checked_table(g, fine, grid=(3, 12, 12, 12))
    model = g.model(s.one_product(g, s.masked_rows(g, copies, table)))
    fused, _ = fuse(model, [padded(DISTINCT), padded(DISTINCT, [0, -1, -1, -1])])
    assert any(a.s == b"subdivided" for node in fused.graph.node for a in node.attribute)


def pairs_model(dtype, key_dtype=INT64, size=4, period=None):
    """A convolution with a kernel and a stride of 2, by a list of pairs."""
    g, feats, coords = s.start(dtype)
    steps, shape = np.insert(np.argwhere(np.ones((2, 2, 2))), 0, 0, axis=1), (1, size, 4, 4)
    as_keys = functools.partial(np.array, dtype=key_dtype.numpy())
    reach = g.Sub(g.Unsqueeze(g.Cast(coords, to=key_dtype), [1]), as_keys(steps))
    if period:
        reach = g.Concat(
            g.Gather(reach, [0], axis=2), g.Mod(g.Gather(reach, [1, 2, 3], axis=2), period), axis=2
        )
    sites = g.Div(reach, as_keys([1, 2, 2, 2]))
    spatial = functools.partial(g.Gather, axis=2)
    is_site = g.And(
        g.Equal(g.Mul(sites, as_keys([1, 2, 2, 2])), reach), g.Less(sites, as_keys(shape))
    )
    is_site = s.every(g, spatial(g.And(is_site, g.GreaterOrEqual(sites, as_keys(0))), [1, 2, 3]))
    keys = g.ReduceSum(g.Mul(sites, as_keys(s.strides_of(shape))), [2], keepdims=0)
    pairs = g.Transpose(g.NonZero(is_site))
    distinct, _, targets = g.Unique(g.Cast(g.GatherND(keys, pairs), to=INT64), outputs=3)
    products = g.GatherND(g.Einsum(feats, g.weight(8, 4, 5), equation="ni,kio->nko"), pairs)
    zeros = g.Expand(0.0, g.Concat(g.Shape(distinct), [5], axis=0))
    return g.model(
        g.ScatterND(zeros, g.Unsqueeze(targets, [1]), products, reduction="add"), distinct
    )


def moved(feed, column, value):
    coords = feed["coords"].copy()
    coords[::5, column] = value
    return feed | {"coords": coords}


@pytest.mark.parametrize("dtype", [INT32, INT64])
def test_a_strided_convolution_takes_repeated_and_stray_voxels(dtype):
    feed = voxels(dtype=dtype.numpy())
    feeds = [moved(feed, 1, value) for value in (0, -1, -5000, 8, 70_000, dtype.min, dtype.max)]
    feeds += [moved(feed, 0, item) for item in (-1, -5000, 70_000, 2**31 - 1)]
    assert forms(fuse(pairs_model(dtype), feeds)[1]) == ["strided"]


def test_a_strided_convolution_on_a_long_grid_keeps_its_far_voxels():
    _, report = fuse(pairs_model(INT32, size=50_000), [moved(voxels(), 1, 70_000)])
    assert report.counts == {"SparseConv3D": 1}


def test_a_strided_convolution_refuses_an_item_whose_key_overflows():
    model = pairs_model(INT32, key_dtype=INT32)
    fused, report = fuse(model, [moved(voxels(), 0, 2**23)])
    assert forms(report) == ["strided"]
    with pytest.raises(cf.InputError, match=f"row 0 of coords has batch item {2**26}"):
        cf.create_session(fused).run(None, moved(voxels(), 0, 2**26))
    assert_same_outputs(model, fused, [moved(moved(voxels(), 0, 2**26), 2, -9)])


def test_a_strided_convolution_whose_grid_comes_round_again_keeps_its_pairs():
    _, report = fuse(pairs_model(INT64, period=2**20), [moved(DISTINCT, 1, 2**20 + 1)])
    assert forms(report) == ["pairs"]
    assert "far outside the grid may reach a site" in reasons(report)
