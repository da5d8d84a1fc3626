"""Algebra on fused ops. The reference is the same model before it."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from building import FLOAT, INT32, INT64, Graph, exported, fuse, op_types, voxels

import companionforge_rewrite as cf
from companionforge_rewrite import ops

FEED = voxels(count=60, grid=(2, 4, 4, 4))
GRID = {"lower": [0] * 4, "upper": [2, 16, 16, 16]}


class Fused(Graph):
    """Starts from `x` and `coords`."""

    def __init__(self, dtype=FLOAT, opset=21):
        super().__init__(opset)
        self.graph.opset_imports[cf.helpers.DOMAIN] = 1
        self.x, self.coords = (
            self.input("feats", dtype, ["n", 4]),
            self.input("coords", INT32, ["n", 4]),
        )
        self._dtype = dtype.numpy()

    def floats(self, *shape):
        return self.constant(self._random.uniform(0.2, 1, shape).astype(self._dtype))

    def added(self, result):
        self.graph.extend(ops.nodes_of(result if isinstance(result, ir.Value) else result[0]))
        return result

    def conv(self, x, coords=None, kernel=3, make=ops.sparse_conv3d, **options):
        weight = self._random.normal(0, 0.2, (4, kernel, kernel, kernel, 4)).astype(self._dtype)
        coords = coords or self.coords
        return self.added(make(x, self.constant(weight), self.floats(4), coords=coords, **options))

    def batch_norm(self, x, **attributes):
        return self.BatchNormalization(x, *(self.floats(4) for _ in range(4)), **attributes)

    def subdivide(self, x, *keep, **options):
        return self.added(ops.sparse_subdivide(x, self.coords, *keep, **options))

    def attend(self, x, **windows):
        heads = self.Unsqueeze(x, [1])
        return self.Squeeze(self.added(ops.sparse_window_attention(*[heads] * 3, **windows)), [1])


def combine(g, *outputs, tolerance=1e-4, without_types=False, **options):
    """What each node of the combined model is."""
    model = g.model(*outputs)
    if without_types:
        del model.graph.value_info[:]
    after = onnx.ModelProto.FromString(model.SerializeToString())
    report = cf.optimize(after, **options)
    onnx.checker.check_model(after)
    assert (after.graph.input, after.graph.output) == (model.graph.input, model.graph.output)
    assert report.changed == (after != model)
    sessions = cf.create_session(after), cf.create_session(model)
    for rows in (60, 1, 0):
        feed = {v.name: FEED[v.name][:rows].astype(v.dtype.numpy()) for v in (g.x, g.coords)}
        for actual, wanted in zip(*(session.run(None, feed) for session in sessions), strict=True):
            np.testing.assert_allclose(actual, wanted, tolerance, tolerance, strict=True)
    assert not cf.optimize(after, **options).changed
    nodes = (node for node in ir.from_proto(after).graph if node.op_type != "Constant")
    return " ".join(node.attributes.get_string("form") or node.op_type for node in nodes)


@pytest.mark.parametrize(
    "tail",
    [
        lambda g, y: g.Relu(g.batch_norm(y, epsilon=0.1)),
        lambda g, y: g.Add(g.Mul(g.Div(g.Sub(y, g.floats(4)), g.Sqrt(g.floats(1, 4))), 2.0), 1.0),
        lambda g, y: g.Sub(g.floats(4), g.Identity(g.Mul(g.floats(4), y))),
        lambda g, y: g.Relu(g.Add(g.x, g.batch_norm(y))),
        lambda g, y: g.Add(g.LeakyRelu(y, alpha=0.2), g.x),
        lambda g, y: g.LeakyRelu(g.Reshape(y, [-1, 4])),
        lambda g, y: g.Mul(g.Sigmoid(y), y),
        lambda g, y: g.Sigmoid(y),
    ],
)
def test_what_follows_a_convolution_goes_into_it(tail):
    g = Fused()
    assert combine(g, tail(g, g.conv(g.x))) == "coordinate"


@pytest.mark.parametrize(
    ("tail", "left"),
    [
        (lambda g, y: [g.Relu(y), y], "Relu"),
        (lambda g, y: [g.Relu(y), g.Neg(y)], "Relu Neg"),
        (lambda g, y: [g.batch_norm(g.Relu(y))], "BatchNormalization"),
        (lambda g, y: [g.Mul(g.Add(y, g.x), 2.0)], "Mul"),
        (lambda g, y: [g.Relu(g.Add(g.Relu(y), g.x))], "Relu"),
        (lambda g, y: [g.Sigmoid(g.Relu(y))], "Sigmoid"),
        (lambda g, y: [g.Add(y, y)], "Add"),
        (lambda g, y: [g.Mul(y, g.Sigmoid(g.x))], "Sigmoid Mul"),
        (lambda g, y: [g.Div(g.floats(4), y)], "Div"),
        (lambda g, y: [g.Div(y, 0.0)], "Div"),
        (lambda g, y: [g.Mul(y, g.floats(1, 1, 4))], "Mul"),
        (lambda g, y: [g.Add(y, g.ReduceSum(g.x, [1]))], "ReduceSum Add"),
        (lambda g, y: [g.Add(y, g.ReduceSum(g.x, [0]))], "ReduceSum Add"),
        (lambda g, y: [g.Relu(g.Cast(y, to=ir.DataType.FLOAT16))], "Cast Relu"),
    ],
)
def test_what_cannot_go_into_it_stays(tail, left):
    g = Fused()
    assert combine(g, *tail(g, g.conv(g.x)), tolerance=1e-3) == f"coordinate {left}"


def test_a_scale_that_can_be_fed_stays():
    g = Fused()
    g.graph.inputs.append(scale := g.floats(4))
    scale.dtype, scale.shape = FLOAT, ir.Shape([4])
    assert combine(g, g.Mul(g.conv(g.x), scale)) == "coordinate Mul"


@pytest.mark.parametrize(("scale", "left"), [(3, ""), (1e-4, " Mul")])
def test_float16_weights_stay_in_range(scale, left):
    g = Fused(ir.DataType.FLOAT16)
    assert combine(g, g.Mul(g.conv(g.x), np.float16(scale)), tolerance=1e-2) == f"coordinate{left}"


def test_a_strided_convolution_keeps_its_sites_and_its_name():
    g = Fused()
    y, sites = g.conv(g.x, make=ops.strided_conv3d, stride=[2] * 3, out_shape=[2] * 3, name="down")
    coords = g.Cast(sites, to=INT32)
    result = g.conv(g.Relu(g.batch_norm(y)), coords)
    assert combine(g, result, coords) == "strided Cast coordinate"
    report = cf.optimize(model := g.model())
    assert [combination.node for combination in report.combined] == ["down", "down"]
    assert "down" in [node.name for node in model.graph.node]
    assert "Combined\n  1 x combine.affine.batchnormalization" in str(report)


def test_work_stays_out_of_a_branch():
    g, then, otherwise = Fused(), Graph(), Graph()
    y = g.conv(g.x)
    branches = {
        "then_branch": then.returning(then.Relu(y)),
        "else_branch": otherwise.returning(otherwise.Neg(g.x)),
    }
    assert (
        combine(g, g.If(g.Greater(g.rows(g.x), 1), **branches))
        == "coordinate Shape Gather Greater If"
    )


def test_convolutions_on_the_same_voxels_share_a_table():
    g = Fused()
    y = g.x
    for options in ({}, {"dilation": [2] * 3}, {"kernel": 5}, GRID, {}, {"kernel": 5}, {}):
        y = g.conv(y, g.Identity(g.coords), **options)
    moved = g.conv(y, g.Mul(g.coords, np.int32(2)))
    kinds = [kind for kind in combine(g, moved).split() if kind.islower()]
    assert kinds == ["coordinate"] * 4 + ["indexed"] * 3 + ["coordinate"]


def test_attention_layers_share_each_shifts_windows():
    g = Fused()
    y = g.x
    for shift, scale in itertools.product([0, 1], [1, 2]):
        y = g.attend(y, coords=g.coords, window=[2] * 3, shift=[shift] * 3, scale=scale)
    assert [kind for kind in combine(g, y).split() if kind.islower()] == [
        "coordinate",
        "indexed",
    ] * 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"factor": [1, 2, 3]},
        {"children": np.argwhere(np.ones((2, 2, 2)))[:, ::-1].ravel().tolist()},
    ],
)
def test_convolutions_after_a_subdivision_use_the_parents(options):
    g = Fused()
    copies, coords = g.subdivide(g.x, **options)
    coords = g.Cast(coords, to=INT32)
    y = g.conv(g.Tanh(g.conv(copies, coords, **GRID)), coords, **GRID)
    skip = g.MatMul(copies, g.floats(4, 4))
    assert combine(g, g.Add(y, skip)) == "MatMul coordinate Cast subdivided Tanh subdivided"


def test_copies_that_nothing_reads_are_not_made():
    g = Fused()
    assert combine(g, g.conv(*g.subdivide(g.x))) == "Slice coordinate subdivided"


@pytest.mark.parametrize("kind", ["some children", "masked", "moved", "other batch column"])
def test_other_voxels_are_searched_themselves(kind):
    g = Fused()
    if kind == "masked":
        copies, coords = g.subdivide(g.x, g.Mod(g.coords, np.int32(2)), factor=[1, 2, 2])
    else:
        copies, coords = g.subdivide(
            g.x, children=[0, 0, 0, 1, 0, 1] * (kind == "some children") or None
        )
    coords = g.Add(coords, 1) if kind == "moved" else coords
    y = g.conv(copies, coords, batch_column=int(kind == "other batch column"))
    assert combine(g, y).split()[-1] == "coordinate"


def test_a_pointwise_convolution_moves_before_a_subdivision():
    g = Fused()
    y = g.conv(*g.subdivide(g.x), kernel=1, **GRID)
    assert combine(g, y) == "coordinate coordinate"
    cf.optimize(model := g.model())
    assert op_types(model) == ["SparseConv3D", "SparseSubdivide"]


COPIERS = {
    "coordinate": lambda g: g.subdivide(g.x)[0],
    "masked": lambda g: g.subdivide(g.x, g.coords, factor=[1, 2, 2])[0],
    "indexed": lambda g: g.added(
        ops.sparse_upsample(g.x, parents=g.Mul(g.ReduceSum(g.coords, [1], keepdims=0), np.int32(0)))
    ),
}


@pytest.mark.parametrize("copier", COPIERS)
def test_work_on_each_row_moves_before_the_copies(copier):
    g = Fused()
    y = g.Gemm(COPIERS[copier](g), g.floats(6, 4), g.floats(6), transB=1)
    y = g.LayerNormalization(g.Mul(y, g.Sigmoid(y)), g.floats(6))
    assert combine(g, g.Sub(y, g.ReduceMean(y, [-1]))).split()[-1] == copier


@pytest.mark.parametrize(
    "tail",
    [
        lambda g, y: [g.Sub(y, g.ReduceSum(y, [0]))],
        lambda g, y: [g.MatMul(g.Transpose(y), y)],
        lambda g, y: [g.Gemm(y, y, transA=1)],
        lambda g, y: [g.Relu(y), y],
        lambda g, y: [g.Cast(y, to=INT64)],
        lambda g, y: [g.Mul(y, g.Cast(g.rows(y), to=FLOAT))],
    ],
)
def test_other_work_stays_after_them(tail):
    g = Fused()
    assert combine(g, *tail(g, g.subdivide(g.x)[0])).split()[0] == "coordinate"


@pytest.mark.parametrize(("orphans", "first"), [("zero", "coordinate"), ("last", "Sigmoid")])
def test_an_orphans_zeros_are_no_copy(orphans, first):
    g = Fused()
    y = g.added(ops.sparse_upsample(g.x, coords=g.coords, fine_coords=g.coords, orphans=orphans))
    assert combine(g, g.Sigmoid(y)).split()[0] == first


def test_each_rule_can_be_skipped():
    g = Fused()
    y = g.conv(g.Relu(g.batch_norm(g.conv(g.x))))
    assert combine(g, y, skip=["combine.activation.*"]) == "coordinate Relu indexed"
    assert combine(g, skip=["share.neighbours"]) == "coordinate coordinate"
    assert (
        combine(g, skip=["combine.*", "share.*"]) == "coordinate BatchNormalization Relu coordinate"
    )


def test_a_real_export():
    _, report = fuse(*exported("models/trellis2_pruning_decoder/slim"))
    assert {"combine.per_row.mul"} <= {combination.rule for combination in report.combined}


def test_coords_that_are_only_measured_come_from_the_moved_node():
    g = Fused()
    copies, coords = g.subdivide(g.x)
    shape = g.Shape(g.Neg(coords))
    assert combine(g, shape, g.Relu(copies)) == "Relu coordinate Neg Shape"


@pytest.mark.parametrize(
    "tail",
    [
        lambda g, y, coords, bias: g.Add(y, bias),
        lambda g, y, coords, bias: g.added(
            ops.sparse_conv3d(y, np.ones((4, 1, 1, 1, 4), np.float32), bias, coords=coords, **GRID)
        ),
    ],
)
def test_work_that_needs_the_childrens_coords_stays_after_them(tail):
    g = Fused()
    copies, coords = g.subdivide(g.x)
    bias = g.Expand(g.floats(1), g.Shape(coords, start=1))
    assert "Shape Expand" in combine(g, tail(g, copies, coords, bias))


def test_a_moved_convolution_takes_no_table_from_one_that_it_feeds():
    g = Fused()
    copies, coords = g.subdivide(g.x)
    back = g.added(ops.sparse_upsample(g.x, coords=g.coords, fine_coords=coords))
    total = g.Mul(g.x, g.ReduceMean(back, [0]))
    total.dtype = FLOAT
    later = g.conv(total, kernel=1, lower=[0] * 4, upper=[2, 8, 8, 8])
    kinds = combine(g, later, g.conv(copies, coords, kernel=1, **GRID)).split()
    assert (kinds[0], kinds[-1]) == ("coordinate", "indexed")


def test_branches_that_nothing_needs_are_left_alone():
    def branching(x, then):
        first, second = Fused(), Fused()
        first.coords = g.coords
        first.graph.inputs.clear()
        second.graph.inputs.clear()
        branches = first.returning(then(first, x)), second.returning(second.Neg(x))
        return g.If(np.True_, then_branch=branches[0], else_branch=branches[1])

    g = Fused()
    branching(branching(g.x, lambda g, x: g.Relu(g.conv(x))), lambda g, x: g.Abs(x))
    assert combine(g, g.Neg(g.x)) == "If If Neg"


def strided_then_submanifold(g, x):
    y, sites = g.conv(x, make=ops.strided_conv3d, stride=[2] * 3, out_shape=[2] * 3)
    return g.conv(g.Relu(y), sites)


@pytest.mark.parametrize(
    ("tail", "left"),
    [
        (lambda g, x: g.Add(g.conv(x), g.ReduceSum(x, [0])), "coordinate ReduceSum Add"),
        (lambda g, x: g.Relu(g.Sub(g.conv(x), g.floats(4))), "coordinate"),
        (strided_then_submanifold, "strided coordinate"),
    ],
)
def test_layers_after_an_op_of_unknown_type(tail, left):
    g = Fused()
    g.graph.opset_imports["com.microsoft"] = 1
    result = tail(g, g.Gelu(g.x, domain="com.microsoft"))
    result.dtype, result.shape = FLOAT, ir.Shape([None, 4])
    assert combine(g, result, without_types=True) == f"Gelu {left}"
