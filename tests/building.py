"""A short way to write graphs, and the check that fusing one keeps its numbers."""

import itertools
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

import companionforge_rewrite as cf

TESTDATA = Path(__file__).parents[1] / "testdata"
LAYERS = [
    path.relative_to(TESTDATA).with_suffix("").as_posix()
    for family in ("conv", "attention", "resample", "mesh")
    for path in sorted(TESTDATA.glob(f"{family}/*/*.onnx"))
]
FLOAT, INT32, INT64, BOOL = (ir.DataType[name] for name in ("FLOAT", "INT32", "INT64", "BOOL"))
INDEX_OPS = {
    "Attention",
    "CumSum",
    "If",
    "Loop",
    "NonZero",
    "ScatterElements",
    "ScatterND",
    "Softmax",
    "TopK",
    "Unique",
}


class Graph:
    """`g.Add(x, 1)` adds a node. Python numbers become int64 or float32 constants."""

    _numbers = itertools.count()

    def __init__(self, opset=21):
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="graph")
        self._random = np.random.default_rng(0)

    def input(self, name, dtype, shape):
        self.graph.inputs.append(ir.val(name, ir.DataType(dtype), shape))
        return self.graph.inputs[-1]

    def constant(self, data):
        array = np.asarray(data)
        if array.dtype == np.float64 and not isinstance(data, np.ndarray):
            array = array.astype(np.float32)
        value = ir.val(f"c{next(self._numbers)}", const_value=ir.tensor(array))
        self.graph.register_initializer(value)
        return value

    def weight(self, *shape):
        return self.constant(self._random.normal(0, 0.3, shape).astype(np.float32))

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, domain="", **attributes):
            values = [
                v if v is None or isinstance(v, ir.Value) else self.constant(v) for v in inputs
            ]
            results = [ir.val(f"v{next(self._numbers)}") for _ in range(outputs)]
            self.graph.append(ir.node(op_type, values, attributes, domain=domain, outputs=results))
            return results[0] if outputs == 1 else results

        return add

    def rows(self, value):
        return self.Gather(self.Shape(value), 0)

    def returning(self, *outputs):
        self.graph.outputs.extend(outputs)
        return self.graph

    def model(self, *outputs, functions=()):
        model = ir.Model(self.returning(*outputs), ir_version=10, functions=functions)
        return onnx.shape_inference.infer_shapes(ir.to_proto(model))


def voxels(seed=0, count=150, grid=(2, 6, 6, 6), channels=4, dtype=np.int32):
    """Inputs with shuffled rows, dense enough to touch every face of the grid."""
    random = np.random.default_rng(seed)
    cells = random.choice(np.prod(grid), count, replace=False)
    return {
        "feats": random.normal(size=(count, channels)).astype(np.float32),
        "coords": np.stack(np.unravel_index(cells, grid), axis=1).astype(dtype),
    }


def run_original(model, feed):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1  # its ScatterND races on more
    options.log_severity_level = 4
    session = ort.InferenceSession(model.SerializeToString(), options)
    return session.run(None, _used(model, feed))


def _used(model, feed):
    return {value.name: feed[value.name] for value in model.graph.input if value.name in feed}


def assert_same_outputs(original, fused, feeds, tolerance=1e-4):
    session = cf.create_session(fused)
    for feed in feeds:
        results = session.run(None, _used(original, feed))
        for actual, wanted in zip(results, run_original(original, feed), strict=True):
            slack = tolerance if wanted.dtype.kind == "f" else 0
            np.testing.assert_allclose(actual, wanted, rtol=slack, atol=slack, strict=True)


def fuse(model, feeds, tolerance=1e-4, **options):
    """Fuse a copy, check that it is valid with the same outputs, and return it and a report."""
    fused = onnx.ModelProto()
    fused.CopyFrom(model)
    report = cf.optimize(fused, **options)
    assert (fused.graph.input, fused.graph.output) == (model.graph.input, model.graph.output)
    onnx.checker.check_model(fused)
    assert_same_outputs(model, fused, feeds, tolerance)
    return fused, report


def forms(report):
    return [layer.form for layer in report.layers]


def reasons(report):
    """Why something was not fused, or not in a more specific form."""
    notes = [note for layer in report.layers for note in layer.notes]
    return " | ".join([*(miss.reason for miss in report.misses), *notes])


def op_types(model):
    return [node.op_type for node in model.graph.node if node.op_type != "Constant"]


def exported(name):
    """A model of testdata/, with its inputs."""
    path = TESTDATA / f"{name}.onnx"
    return onnx.load(path), [dict(np.load(feed)) for feed in sorted(path.parent.glob("feed_*.npz"))]
