"""Models of one reducing ScatterND, and what numpy makes of the same operands."""

import numpy as np
import onnx
import onnx_ir as ir
from building import BOOL, FLOAT, INT64, Graph

UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def operands(grid=(7,), lead=(60,), row=(4,), dtype=np.float32, seed=0):
    """Indices of both signs, which leave the last cell of the first axis empty."""
    random = np.random.default_rng(seed)
    places = random.integers(0, [max(grid[0] - 1, 1), *grid[1:]], (*lead, len(grid)))
    return {
        "data": (random.normal(size=(*grid, *row)) * 4).astype(dtype),
        "indices": places - np.array(grid) * random.integers(0, 2, places.shape),
        "updates": np.asarray(random.normal(size=(*lead, *row)) * 4, dtype),
    }


def scattered(feed, reduction):
    result = feed["data"].copy()
    UFUNCS[reduction].at(result, tuple(np.moveaxis(feed["indices"], -1, 0)), feed["updates"])
    return result


def declare(g, feed, sizes="open"):
    """Inputs like those of `feed`, whose sizes are all fixed, open, or not even of known rank."""
    values = []
    for name, array in feed.items():
        shape = {"fixed": array.shape, "open": [None] * array.ndim, "unranked": None}[sizes]
        if (name, sizes) == ("indices", "open"):
            shape[-1] = array.shape[-1]
        values.append(g.input(name, ir.DataType.from_numpy(array.dtype), shape))
    return values


def _body(*inputs):
    g = Graph()
    g.graph.opset_imports.clear()
    return g, [g.input(*each) for each in inputs]


def _in_graph(g, values, reduction):
    return g.model(g.ScatterND(*values, reduction=reduction))


def _in_branch(g, values, reduction):
    (then, _), (otherwise, _) = _body(), _body()
    then.returning(then.ScatterND(*values, reduction=reduction))
    otherwise.returning(otherwise.Identity(values[0]))
    taken = g.GreaterOrEqual(g.Size(values[1]), 0)
    return g.model(g.If(taken, then_branch=then.graph, else_branch=otherwise.graph))


def _in_loop(g, values, reduction):
    data, *others = values
    body, (_, go, state) = _body(("turn", INT64, []), ("go", BOOL, []), ("state", data.dtype, None))
    body.returning(body.Identity(go), body.ScatterND(state, *others, reduction=reduction))
    result = g.Loop(1, None, data, body=body.graph)
    result.shape = data.shape
    return g.model(result)


def _in_function(g, values, reduction):
    """The caller gives the reduction."""
    g.graph.opset_imports["local"] = 1
    function = onnx.parser.parse_function(
        '<domain: "local", opset_import: ["": 21]> Pool <how> (a, b, c) => (d) '
        "{ d = ScatterND <reduction: string = @how> (a, b, c) }"
    )
    result = g.Pool(*values, domain="local", how=reduction)
    return g.model(result, functions=[ir.serde.deserialize_function(function)])


PLACES = {"graph": _in_graph, "branch": _in_branch, "loop": _in_loop, "function": _in_function}


def model_of(feed, reduction="add", place="graph", sizes="open"):
    g = Graph()
    return PLACES[place](g, declare(g, feed, sizes), reduction)


def with_indices(make):
    """A sum of float rows by the indices `make(g, x)`, where `x` is [n, 4] floats."""
    g = Graph()
    indices = make(g, g.input("x", FLOAT, ["n", 4]))
    data, updates = g.input("data", FLOAT, [50, 50]), g.input("updates", FLOAT, None)
    return g.model(g.ScatterND(data, indices, updates, reduction="add"))
