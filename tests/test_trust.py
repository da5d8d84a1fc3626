"""A fused model gives the original's result, or refuses, whatever the original declares."""

import numpy as np
import onnx_ir as ir
import pytest
import spellings as s
from building import (
    BOOL,
    FLOAT,
    INDEX_OPS,
    INT32,
    INT64,
    Graph,
    assert_same_outputs,
    exported,
    forms,
    fuse,
    op_types,
    voxels,
)
from onnx_ir.passes.common import NameFixPass

import companionforge_rewrite as cf
from companionforge_rewrite import assertions
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.errors import ContractError, InputError

FEED = voxels()
NO_ROWS = voxels(count=0)


def conv(g, feats, coords, table=None):
    rows = s.masked_rows(g, feats, table or s.checked_table(g, coords))
    return s.one_product(g, rows, out=4)


def attention(g, feats, coords):
    return s.attend(g, feats, lambda scores: g.Where(s.same_window(g, coords), scores, -np.inf))


def with_other(*counts):
    return [FEED | {"other": voxels(1, count)["feats"]} for count in counts]


def checks(model):
    nodes = ir.from_proto(model).graph.all_nodes()
    return [node.name for node in nodes if "requires that" in (node.name or "")]


def asserting(g, conditions, rank):
    assertions.require(g.graph, conditions)
    g.graph.outputs[0].type, g.graph.outputs[0].shape = (
        ir.TensorType(FLOAT),
        ir.Shape([None] * rank),
    )
    return ir.to_proto(NameFixPass()(ir.Model(g.graph, ir_version=10)).model)


def test_features_and_coords_need_no_check_of_their_own():
    fused, _ = fuse(s.conv_model(), [FEED, NO_ROWS])
    assert op_types(fused) == ["SparseConv3D"]
    with pytest.raises(ContractError, match="rows"):
        cf.create_session(fused).run(None, FEED | {"coords": FEED["coords"][1:]})


@pytest.mark.parametrize("layer", [conv, attention])
@pytest.mark.parametrize("name", ["n", "batch"])
def test_a_row_of_conditioning_broadcasts(layer, name):
    g, feats, coords = s.start()
    other = g.input("other", FLOAT, [name, 4])
    fused, report = fuse(g.model(layer(g, g.Add(feats, other), coords)), with_other(1, 150))
    assert len(report.layers) == 1
    if (layer, name) != (attention, "batch"):
        assert (forms(report), checks(fused)) == (["coordinate"], [])


def test_a_row_that_broadcasts_is_no_residual():
    g, feats, coords = s.start()
    hidden = g.Add(conv(g, feats, coords), g.input("other", FLOAT, ["n", 4]))
    fused, _ = fuse(g.model(g.Add(conv(g, hidden, coords), feats)), with_other(1, 150))
    assert op_types(fused) == ["SparseConv3D", "Add", "SparseConv3D"]


def two_clouds(name):
    g, feats, coords = s.start()
    second = g.input("feats2", FLOAT, [name, 4]), g.input("coords2", INT32, [name, 4])
    table = s.checked_table(g, second[1])
    scaled = g.Div(conv(g, *second, table), g.Cast(g.rows(table), to=FLOAT))
    return g.model(g.Concat(conv(g, feats, coords), scaled, axis=0))


def test_two_clouds_may_share_a_name():
    fused, report = fuse(two_clouds("n"), [])
    assert (forms(report), checks(fused)) == (["coordinate"] * 2, [])
    feeds = [
        first | {f"{name}2": array for name, array in other.items()}
        for first, other in ((FEED, voxels(1, 40)), (NO_ROWS, FEED), (FEED, NO_ROWS))
    ]
    # onnxruntime would reuse the first cloud's buffers in the original, and fail.
    assert_same_outputs(two_clouds("m"), fused, feeds)


def test_a_table_may_have_other_rows_than_the_features():
    g, feats, _ = s.start()
    model = g.model(conv(g, feats, None, g.input("table", INT64, ["n", 27])))
    table = np.random.default_rng(0).integers(-1, 150, (7, 27))
    fused, _ = fuse(model, [FEED | {"table": table}])
    assert op_types(fused) == ["SparseConv3D"]


def test_a_key_with_no_row_of_features_is_refused():
    g, feats, coords = s.start(rows=("n", "m"))
    padded = g.Concat(feats, np.zeros((1, 4), "f"), axis=0)
    model = g.model(s.one_product(g, g.Gather(padded, s.checked_table(g, coords))))
    fused, _ = fuse(model, [FEED, FEED | {"coords": FEED["coords"][:99]}])
    with pytest.raises(ContractError, match="rows"):
        cf.create_session(fused).run(None, FEED | {"feats": FEED["feats"][:-1]})


def test_what_only_a_dropped_node_required_is_still_required():
    g, feats, coords = s.start()
    other = g.input("other", FLOAT, ["m", 4])
    keys = s.linear_key(g, g.Add(g.Cast(coords, to=INT64), [0, 1, 1, 1]), (2, 8, 8, 8))
    grid = g.ScatterElements(np.full(1024, -1), keys, g.Range(0, g.rows(other), 1))
    table = g.Gather(grid, g.Add(g.Unsqueeze(keys, [1]), s.offsets() @ s.strides_of((2, 8, 8, 8))))
    model = g.model(conv(g, feats, coords, table))
    fused, _ = fuse(model, with_other(150))
    with pytest.raises(InputError, match="'other'"):
        cf.create_session(fused).run(None, with_other(3)[0])


@pytest.mark.parametrize("opset", [13, 21])
def test_glue_reshapes_an_empty_tensor(opset):
    @cf.rule("test.reshape", cf.Stage.FUSE, cf.any_node("Identity"))
    def reshape(op, out):
        glue = Glue(Facts.of(out))
        return glue.reshape(out.producer().inputs[0].producer().inputs[0], glue.shape(out))

    g = Graph(opset)
    x = g.input("x", FLOAT, ["m", 1, "n"])
    model = g.model(g.Identity(g.Squeeze(x, [1])))
    feeds = [{"x": np.ones((m, 1, n), "f")} for m, n in np.ndindex(3, 3)]
    assert fuse(model, feeds, rules=reshape)[1].layers


@pytest.mark.parametrize("first", ["always", "if any"])
def test_runs_of_sorted_keys_are_numbered_alike_with_no_rows(first):
    g, feats, coords = s.start(INT64)
    keys = s.linear_key(g, s.floor_div(g, coords, (1, 2, 2, 2)), s.GRID)
    ordered, order = g.TopK(keys, g.Shape(keys), largest=0, outputs=2)
    changes = g.Not(g.Equal(g.Slice(ordered, [1], [2**62]), g.Slice(ordered, [0], [-1])))
    start = [0] if first == "always" else g.Mul(g.Slice(keys, [0], [1]), 0)
    runs = g.CumSum(g.Concat(start, g.Cast(changes, to=INT64), axis=0), 0)
    windows = g.ScatterElements(keys, order, g.Expand(runs, g.Shape(order)))
    out = s.attend(g, feats, lambda scores: g.Where(s.same(g, windows), scores, -np.inf))
    feeds = [voxels(count=count, dtype=np.int64) for count in (150, 1)]
    fused, report = fuse(g.model(out, g.Shape(runs)), feeds)
    assert report.layers
    _, length = cf.create_session(fused).run(None, voxels(count=0, dtype=np.int64))
    assert length == (first == "always")


def test_a_range_that_ends_before_it_starts_is_empty():
    g, feats, coords = s.start()
    table = s.checked_table(g, coords)
    picked = g.Gather(table, g.Neg(g.Range(0, g.input("count", INT64, []), 1)))
    feeds = [FEED | {"count": np.array(count)} for count in (3, -3)]
    fused, _ = fuse(g.model(conv(g, feats, coords, table), g.Shape(picked)), feeds)
    assert INDEX_OPS.isdisjoint(op_types(fused))


def test_a_check_leaves_an_output_that_is_an_input_its_name():
    model = after_an_unknown_op(["n", 4])
    model.graph.output.append(model.graph.input[1])
    assert checks(fuse(model, [FEED])[0])


def test_shapes_pass_through_functions_that_call_each_other():
    def function(name, op_type, domain):
        body = Graph()
        body.graph.opset_imports["mine"] = 1
        result = getattr(body, op_type)(body.input("x", FLOAT, None), domain=domain)
        return ir.Function("mine", name, graph=body.returning(result), attributes=[])

    g, feats, coords = s.start()
    g.graph.opset_imports["mine"] = 1
    functions = [function("Inner", "Tanh", ""), function("Outer", "Inner", "mine")]
    model = g.model(conv(g, g.Outer(feats, domain="mine"), coords), functions=functions)
    assert forms(fuse(model, [FEED])[1]) == ["coordinate"]


def test_shapes_of_tensors_that_are_gone_are_right_with_no_rows():
    g, feats, coords = s.start()
    table = s.checked_table(g, coords)
    first, rest = g.Slice(table, [0], [1]), g.Slice(table, [1], [2**62])
    stretched = g.Add(g.Gather(table, [0], axis=1), g.input("other", INT64, ["m", 1]))
    sizes = g.Concat(*map(g.Shape, (first, rest, stretched)), axis=0)
    feeds = [
        feed | {"other": np.zeros((count, 1), int)}
        for feed, count in ((FEED, 1), (NO_ROWS, 1), (voxels(0, 1), 0), (voxels(0, 1), 5))
    ]
    fused, _ = fuse(g.model(conv(g, feats, coords, table), sizes), feeds)
    assert INDEX_OPS.isdisjoint(op_types(fused))


def test_a_guard_for_no_rows_keeps_both_paths():
    g, feats, coords = s.start()
    out, then, otherwise = conv(g, feats, coords), Graph(), Graph()
    fallback = g.Concat(feats, np.ones((1, 4), "f"), axis=0)
    branches = {
        "then_branch": then.returning(then.Identity(fallback)),
        "else_branch": otherwise.returning(otherwise.Identity(out)),
    }
    fuse(g.model(g.If(g.Equal(g.rows(feats), 0), **branches)), [FEED, NO_ROWS])


def test_one_update_may_be_scattered_to_many_places():
    g, feats, _ = s.start()
    groups = g.Expand(g.input("groups", INT64, ["m", 1]), [1, 4])
    updates = g.Expand(feats, g.Shape(groups))
    total = g.ScatterElements(np.zeros((3, 4), "f"), groups, updates, reduction="add")
    feeds = [voxels(0, n) | {"groups": np.arange(9).reshape(9, 1) % 3} for n in (1, 9)]
    _, report = fuse(g.model(total, g.Shape(feats)), feeds)
    assert report.layers


def after_an_unknown_op(declared):
    g, feats, coords = s.start()
    hidden = g.CDist(feats, g.weight(4, 4), metric="sqeuclidean", domain="com.microsoft")
    hidden.type, hidden.shape = ir.TensorType(FLOAT), ir.Shape(declared)
    g.graph.opset_imports["com.microsoft"] = 1
    table = s.checked_table(g, coords)
    count = g.rows(g.Gather(hidden, g.Max(table, 0), axis=0))
    return g.model(conv(g, hidden, coords, table), count)


@pytest.mark.parametrize("rows", ["n", "stale", 150])
def test_declared_rows_of_an_unknown_op_may_be_stale(rows):
    fused, report = fuse(after_an_unknown_op([rows, 4]), [FEED, voxels(0, 20)])
    assert forms(report) == ["coordinate"]
    assert [name.split(" has ")[1] for name in sorted(checks(fused))] == [
        "rank 2, as it declares.",
        "length 4, as it declares.",
    ]


def loop(g, start, step, declared):
    body = Graph()
    _, going = body.input("turn", INT64, []), body.input("going", BOOL, [])
    result = step(body, body.input("carried", FLOAT, declared))
    return g.Loop(3, True, start, body=body.returning(body.Identity(going), result))


def test_a_loop_that_keeps_its_shapes_needs_no_check():
    g, feats, coords = s.start()
    out = loop(g, feats, lambda body, x: conv(body, x, coords), ["n", 4])
    fused, report = fuse(g.model(conv(g, out, coords)), [FEED])
    assert forms(report) == ["coordinate"] * 2
    assert not checks(fused)


def test_what_the_model_asserts_is_not_checked_again():
    g, feats, _ = s.start()
    table = g.input("table", INT64, ["n", 27])
    g.returning(g.Add(conv(g, feats, None, table), feats))
    model = asserting(g, {"each has features": g.Equal(g.rows(feats), g.rows(table))}, 2)
    fused, _ = fuse(model, [FEED | {"table": np.zeros((150, 27), int)}])
    assert len(checks(fused)) == 1
    assert op_types(fused).count("Add") == 1  # the assertion's own, as the residual has gone in


def test_a_loop_may_outgrow_the_name_that_it_declares():
    def grow(body, x):
        table = s.checked_table(body, coords)
        count = body.Cast(body.rows(body.Add(body.Neg(x), body.Gather(x, [0]))), to=FLOAT)
        return body.Concat(body.Div(conv(body, x, coords, table), count), x, axis=0)

    g, feats, coords = s.start()
    out = g.Reshape(loop(g, feats, grow, ["n", 4]), [-1, 4])
    _, report = fuse(g.model(out), [FEED])
    assert forms(report) == ["coordinate"]


def test_an_overflowing_row_times_taps_is_refused():
    g, feats, _ = s.start()
    table = g.input("table", INT32, ["m", 8])
    products = g.Reshape(g.MatMul(feats, g.weight(4, 8 * 5)), [-1, 8, 5])
    products = g.Reshape(g.Concat(products, np.zeros((1, 8, 5), "f"), axis=0), [-1, 5])
    picks = g.Add(g.Mul(table, np.int32(8)), np.arange(8, dtype=np.int32))
    model = g.model(g.ReduceSum(g.Gather(products, picks), [1], keepdims=0))
    rows = np.random.default_rng(0).integers(-1, 150, (9, 8), np.int32)
    fused, report = fuse(model, [FEED | {"table": rows}])
    assert report.layers
    for turn in (2**29, -(2**29)):
        with pytest.raises(InputError):
            cf.create_session(fused).run(None, FEED | {"table": rows + turn})


@pytest.mark.parametrize("shape", [[-1, 4], [-1]])
def test_an_assertion_survives_and_blocks_nothing(shape):
    g, feats, coords = s.start()
    table = s.checked_table(g, coords)
    out = g.Relu(g.Add(conv(g, feats, coords, table), feats))
    g.returning(g.Reshape(g.Identity(out), shape))
    batch = g.Gather(coords, 0, axis=1)
    conditions = {
        "there are many": g.Greater(g.rows(table), 9),
        "the batch is 0 or 1": g.Less(g.Cast(g.ReduceMax(batch, keepdims=0), to=INT64), 2),
        "each has features": g.Equal(g.rows(table), g.rows(feats)),
    }
    fused, report = fuse(asserting(g, conditions, len(shape)), [FEED])
    assert forms(report) == ["coordinate"]
    assert {"Relu", *INDEX_OPS}.isdisjoint(op_types(fused))
    assert len(checks(fused)) == len(conditions)
    with pytest.raises(InputError, match="there are many"):
        cf.create_session(fused).run(None, voxels(0, 5))


def numbered_by_features(g, feats, coords):
    """`grid[keys] = arange(len(feats))`, whose updates an exporter broadcasts."""
    keys = s.linear_key(g, g.Add(g.Cast(coords, to=INT64), [0, 1, 1, 1]), (2, 8, 8, 8))
    numbers = g.Expand(g.Range(0, g.rows(feats), 1), g.Shape(keys))
    grid = g.ScatterND(g.Expand(-1, [1024]), keys := g.Unsqueeze(keys, [1]), numbers)
    table = g.Gather(grid, g.Add(keys, s.offsets() @ s.strides_of((2, 8, 8, 8))))
    columns = g.Gather(g.Concat(feats, np.zeros((1, 4), np.float32), axis=0), table)
    return g.MatMul(
        g.Reshape(columns, g.Concat(g.Shape(feats, end=1), [-1], axis=0)), g.weight(108, 4)
    )


def test_a_torchscript_index_add_fuses_under_any_names():
    model, feeds = exported("conv/rulebook_index_add/script")
    del model.graph.value_info[:]
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = f"{value.name} rows"
    assert forms(fuse(model, feeds[:1])[1]) == ["coordinate"]


def attention_operator(g, feats, coords):
    return g.Attention(
        *(g.Unsqueeze(x, [0]) for x in s.heads_of(g, feats)), s.same_window(g, coords)
    )


@pytest.mark.parametrize("layer", [numbered_by_features, attention_operator])
def test_rows_that_are_meant_to_pair_up_fuse_under_any_names_and_are_checked(layer):
    g, feats, coords = s.start(rows=("n", "m"), opset=23)
    fused, report = fuse(g.model(layer(g, feats, coords)), [FEED])
    assert (len(report.layers), checks(fused)) == (1, [])
    for name in FEED:
        with pytest.raises(ContractError, match="rows"):
            cf.create_session(fused).run(None, FEED | {name: FEED[name][:1]})
