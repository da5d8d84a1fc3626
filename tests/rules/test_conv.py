import numpy as np
import pytest
import spellings as s
from building import FLOAT, INT32, INT64, Graph, exported, forms, fuse, op_types, reasons, voxels
from hypothesis import given, settings
from hypothesis import strategies as st

import companionforge_rewrite as cf

FEEDS = [voxels(0), voxels(1, count=400), voxels(2, count=1)]


def zero_row_last(g, feats, table):
    return g.Gather(g.Pad(feats, [0, 0, 1, 0]), table)


def zero_row_first(g, feats, table):
    return g.Gather(g.Concat([[0.0] * 4], feats, axis=0), g.Add(table, 1))


def where_not_missing(g, feats, table):
    return g.Where(g.Unsqueeze(g.Equal(table, -1), [2]), 0.0, g.Gather(feats, table))


def unrolled(g, rows):
    return g.Sum(*(g.MatMul(g.Gather(rows, tap, axis=1), g.weight(4, 5)) for tap in range(27)))


def concatenated(g, rows):
    columns = g.Concat(*(g.Gather(rows, tap, axis=1) for tap in range(27)), axis=1)
    return g.MatMul(columns, g.weight(108, 5))


def channels_first(g, rows):
    return s.one_product(g, g.Transpose(rows, perm=[0, 2, 1]))


def batched_then_summed(g, rows):
    products = g.MatMul(g.Transpose(rows, perm=[1, 0, 2]), g.weight(27, 4, 5))
    return g.ReduceSum(products, [0], keepdims=0)


def broadcast_then_summed(g, rows):
    return g.ReduceSum(g.Mul(g.Unsqueeze(rows, [3]), g.weight(27, 4, 5)), [1, 2], keepdims=0)


def weight_on_the_left(g, rows):
    return g.MatMul(g.weight(5, 108), g.Transpose(g.Flatten(rows)))


def einsum(g, rows):
    return g.Einsum(g.weight(5, 4, 27), rows, equation="oik,nki->no")


GATHERS = [s.masked_rows, zero_row_last, zero_row_first, where_not_missing]
PRODUCTS = [
    s.one_product,
    unrolled,
    concatenated,
    channels_first,
    batched_then_summed,
    broadcast_then_summed,
    weight_on_the_left,
    einsum,
]


@pytest.mark.parametrize("gather", GATHERS)
@pytest.mark.parametrize("product", PRODUCTS)
def test_every_gather_composes_with_every_product(gather, product):
    g, feats, coords = s.start()
    fused, report = fuse(g.model(product(g, gather(g, feats, s.checked_table(g, coords)))), FEEDS)
    assert forms(report) == ["coordinate"]
    assert set(op_types(fused)) <= {"SparseConv3D", "Transpose"}


@pytest.mark.parametrize("gather", GATHERS)
def test_a_table_input_keeps_the_meaning_of_every_entry(gather):
    g = Graph()
    feats, table = g.input("feats", FLOAT, ["n", 4]), g.input("table", INT64, ["m", 27])
    entries = np.random.default_rng(0).integers(-5, 150, (40, 27))
    model = g.model(s.one_product(g, gather(g, feats, table)))
    assert forms(fuse(model, [FEEDS[0] | {"table": entries}])[1]) == ["indexed"]


@pytest.mark.parametrize(
    ("kernel", "dilation", "batch_column"),
    [((3, 1, 3), 1, 0), ((2, 2, 2), 1, 3), ((1, 1, 5), 1, 1), ((3, 3, 3), 2, None)],
)
def test_geometry_and_tap_order_are_read_from_the_offsets(kernel, dilation, batch_column):
    steps = np.random.default_rng(0).permutation(s.offsets(kernel, dilation, batch_column))
    grid = (7, 5, 6) if batch_column is None else (4, 7, 5, 6)
    g, feats, coords = s.start(INT64, columns=len(grid))
    rows = s.masked_rows(g, feats, s.checked_table(g, coords, steps, grid=grid))
    feed = voxels(grid=grid, dtype=np.int64)
    fused, report = fuse(g.model(s.one_product(g, rows, len(steps))), [feed])
    assert forms(report) == ["coordinate"]
    assert sorted(fused.graph.initializer[0].dims[1:4]) == sorted(kernel)


@pytest.mark.parametrize("dtype", [INT32, INT64])
def test_a_padded_grid_keeps_its_keys_and_so_their_collisions(dtype):
    g, feats, coords = s.start()
    model = g.model(
        s.one_product(g, s.masked_rows(g, feats, s.padded_table(g, coords, dtype=dtype)))
    )
    in_the_margin = voxels(grid=(2, 6, 8, 8), count=500)
    in_the_margin["coords"] -= np.array([0, 0, 1, 1], np.int32)
    in_the_margin["coords"][:, 0] = 0
    _, first = np.unique(in_the_margin["coords"], axis=0, return_index=True)
    _, report = fuse(model, [*FEEDS, {name: rows[first] for name, rows in in_the_margin.items()}])
    assert forms(report) == ["keyed"]
    assert "land on another voxel's key" in reasons(report)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"upper": (2, 6, 5, 6)}, "may miss a voxel that is in the grid"),
        ({"upper": (2, 6, 7, 6), "grid": (3, 6, 6, 6)}, "may miss a voxel|land on another"),
        ({"lower": (0, 0, 0, -1)}, "land on another voxel's key"),
        ({"steps": s.offsets()[1:]}, "do not fill an evenly spaced box"),
    ],
)
def test_a_lookup_that_is_not_the_standard_one_stays_in_the_graph(options, reason):
    g, feats, coords = s.start()
    rows = s.masked_rows(g, feats, s.checked_table(g, coords, **options))
    _, report = fuse(g.model(s.one_product(g, rows, len(options.get("steps", range(27))))), FEEDS)
    assert forms(report) == ["indexed"]
    assert any(part in reasons(report) for part in reason.split("|"))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    lower=st.tuples(*[st.sampled_from([0, 0, 0, -1, 1])] * 2),
    upper=st.tuples(*[st.sampled_from([6, 6, 6, 5, 7])] * 2),
    moved=st.tuples(st.integers(0, 26), st.integers(1, 3), st.sampled_from([0, 0, 1, -2])),
)
def test_any_bounds_and_offsets_keep_the_numbers(lower, upper, moved):
    steps = s.offsets()
    steps[moved[:2]] += moved[2]
    g, feats, coords = s.start()
    bounds = {"lower": (0, 0, *lower), "upper": (3, 6, *upper), "grid": (3, 6, 6, 6)}
    rows = s.masked_rows(g, feats, s.checked_table(g, coords, steps, **bounds))
    assert fuse(g.model(s.one_product(g, rows)), FEEDS[:2])[1].layers


def test_a_voxel_outside_the_grid_is_an_error_not_a_wrong_number():
    fused, _ = fuse(s.conv_model(), [])
    feed = voxels()
    feed["coords"][7, 3] = 6
    with pytest.raises(cf.InputError, match="7"):
        cf.create_session(fused).run(None, feed)


@pytest.mark.parametrize("rows", [(150, 150), ("n", "m"), (None, None)])
def test_fixed_and_unrelated_row_counts(rows):
    g, feats, coords = s.start(rows=rows)
    model = g.model(s.one_product(g, s.masked_rows(g, feats, s.checked_table(g, coords))))
    longer = FEEDS[0] | {"feats": FEEDS[1]["feats"]}
    assert forms(fuse(model, FEEDS[:1] + [longer] * (rows[0] != 150))[1]) == ["coordinate"]


def test_weights_that_a_caller_can_override_stay_inputs():
    g, feats, coords = s.start()
    weight = g.weight(108, 5)
    g.graph.inputs.append(weight)
    rows = s.masked_rows(g, feats, s.checked_table(g, coords, s.offsets()[::-1].copy()))
    override = FEEDS[0] | {weight.name: np.random.default_rng(1).random((108, 5), np.float32)}
    assert fuse(g.model(g.MatMul(g.Flatten(rows), weight)), [FEEDS[0], override])[1].layers


def test_offsets_that_a_caller_can_override_are_not_taken_as_constant():
    g, feats, coords = s.start()
    steps = g.constant(s.offsets())
    g.graph.inputs.append(steps)
    model = g.model(s.one_product(g, s.masked_rows(g, feats, s.checked_table(g, coords, steps))))
    assert forms(fuse(model, [FEEDS[0] | {steps.name: 2 * s.offsets()}])[1]) == ["indexed"]


def test_layers_that_share_a_table_all_fuse_around_a_residual():
    g, feats, coords = s.start()
    table = s.checked_table(g, coords)
    first = s.one_product(g, s.masked_rows(g, feats, table), out=4)
    second = s.one_product(g, s.masked_rows(g, g.Relu(first), table), out=4)
    fused, _ = fuse(g.model(g.Add(second, first)), FEEDS)
    assert op_types(fused) == ["SparseConv3D", "Relu", "SparseConv3D"]


def test_taps_that_accumulate_onto_a_residual():
    g, feats, coords = s.start()
    rows, out = s.masked_rows(g, feats, s.checked_table(g, coords)), g.Tanh(feats)
    for tap in range(27):
        out = g.Add(out, g.MatMul(g.Gather(rows, tap, axis=1), g.weight(4, 4)))
    assert op_types(fuse(g.model(out), FEEDS)[0]) == ["Tanh", "SparseConv3D"]


def test_products_that_are_gathered_after_multiplying():
    g, feats, coords = s.start()
    table = s.checked_table(g, coords)
    taps = (g.Gather(table, tap, axis=1) for tap in range(27))
    out = g.Sum(*(s.masked_rows(g, g.MatMul(feats, g.weight(4, 5)), tap) for tap in taps))
    assert op_types(fuse(g.model(out), FEEDS)[0]) == ["SparseConv3D"]


def test_a_shape_read_off_the_gathered_rows_does_not_keep_them():
    g, feats, coords = s.start()
    rows = s.masked_rows(g, feats, s.checked_table(g, coords))
    fused, _ = fuse(g.model(s.one_product(g, rows), g.Shape(g.Neg(rows))), FEEDS)
    assert "ScatterElements" not in op_types(fused)


def test_float64_is_refused():
    g = Graph()
    feats, table = g.input("feats", 11, ["n", 4]), g.input("table", INT64, ["n", 27])
    model = g.model(g.MatMul(g.Flatten(zero_row_last(g, feats, table)), np.ones((108, 5))))
    assert "no fused op takes" in reasons(cf.optimize(model))


def test_a_table_per_channel_is_refused():
    g = Graph()
    feats, table = g.input("feats", FLOAT, ["n", 4]), g.input("table", INT64, ["n", 27, 4])
    rows = g.GatherElements(g.Pad(feats, [0, 0, 1, 0]), g.Reshape(table, [-1, 4]))
    report = cf.optimize(g.model(s.one_product(g, g.Reshape(rows, [-1, 27, 4]))))
    assert "differs between channels" in reasons(report)


def test_a_search_records_how_many_rows_it_covers():
    model, _ = exported("conv/sorted_bisect_bmm/dynamo")
    cf.optimize(model)
    with pytest.raises(cf.InputError, match="max_rows=4096"):
        cf.create_session(model).run(None, voxels(count=4097, grid=(2, 16, 16, 16), channels=8))


def test_pair_lists_that_are_inputs_add_repeated_pairs():
    g = Graph()
    feats, random = g.input("feats", FLOAT, ["n", 4]), np.random.default_rng(0)
    out, feed = g.Expand(0.0, [60, 5]), dict(FEEDS[0])
    for tap in range(3):
        pairs = g.input(f"pairs{tap}", INT64, [2, f"count{tap}"])
        feed[pairs.name] = random.integers(-60, 60, (2, 90 * tap))
        product = g.MatMul(g.Gather(feats, g.Gather(pairs, 0)), g.weight(4, 5))
        out = g.ScatterND(out, g.Unsqueeze(g.Gather(pairs, 1), [1]), product, reduction="add")
    assert forms(fuse(g.model(out), [feed])[1]) == ["pairs"]


def test_a_match_of_all_pairs_that_sums_shared_keys_is_left():
    g, feats, coords = s.start(INT64)
    slab = g.Gather(coords, 1, axis=1)
    wanted = g.Unsqueeze(g.Add(g.Unsqueeze(slab, [1]), [-1, 0, 1]), [2])
    rows = g.MatMul(g.Cast(g.Equal(wanted, slab), to=FLOAT), feats)
    _, report = fuse(g.model(s.one_product(g, rows, taps=3)), [voxels(dtype=np.int64)])
    assert "lets rows share a key" in reasons(report)


def test_a_batch_of_one_that_is_broadcast_is_not_taken_for_the_rows():
    g = Graph()
    origin = g.input("origin", INT32, ["batch", 4])
    feats, coords = g.input("feats", FLOAT, ["n", 4]), g.input("coords", INT32, ["n", 4])
    rows = s.masked_rows(g, feats, s.checked_table(g, g.Sub(coords, origin)))
    feed = FEEDS[0] | {"origin": np.zeros((1, 4), np.int32)}
    assert fuse(g.model(s.one_product(g, rows), g.Shape(rows)), [feed])[1].layers


def test_weights_stored_in_half_precision_are_folded_in_single():
    g, feats, coords = s.start()
    halves = [g.Cast(np.full((108, 5), 300, np.float16), to=FLOAT) for _ in range(2)]
    rows = s.masked_rows(g, feats, s.checked_table(g, coords))
    out = g.MatMul(g.Flatten(rows), g.Div(g.Mul(*halves), 9e4))
    assert fuse(g.model(out), FEEDS)[1].layers


@pytest.mark.parametrize("step", ["narrow", "tile"])
def test_a_step_between_the_product_and_the_bias_stays_there(step):
    g, feats, coords = s.start()
    out = g.MatMul(g.Flatten(s.masked_rows(g, feats, s.checked_table(g, coords))), g.weight(108, 5))
    out = g.Cast(out, to=10) if step == "narrow" else g.Tile(out, [2, 1])
    bias = np.ones(5, np.float16 if step == "narrow" else np.float32)
    fused, _ = fuse(g.model(g.Add(out, bias)), FEEDS, tolerance=1e-2)
    assert op_types(fused) == ["SparseConv3D", "Cast" if step == "narrow" else "Tile", "Add"]


def test_two_kernels_on_the_same_features_stay_two_layers():
    g, feats, coords = s.start()
    tables = (s.checked_table(g, coords, s.offsets(kernel)) for kernel in ((1, 3, 3), (3, 1, 3)))
    out = g.Add(*(s.one_product(g, s.masked_rows(g, feats, table), 9) for table in tables))
    assert forms(fuse(g.model(out), FEEDS)[1]) == ["coordinate"] * 2


def test_a_channel_of_a_layer_is_no_second_layer():
    g, feats, coords = s.start()
    out = g.MatMul(g.Flatten(s.masked_rows(g, feats, s.checked_table(g, coords))), g.weight(108, 5))
    fused, _ = fuse(g.model(out, g.Gather(out, 0, axis=1)), FEEDS)
    assert op_types(fused) == ["SparseConv3D", "Gather"]


def test_rows_that_must_be_gathered_anyway_are_multiplied_as_they_were():
    g, feats, coords = s.start()
    rows = s.masked_rows(g, feats, s.checked_table(g, coords))
    _, report = fuse(g.model(g.MatMul(g.Flatten(rows), g.weight(108, 5)), rows), FEEDS)
    assert not report.layers
    assert "the gathered rows are an output too" in reasons(report)
