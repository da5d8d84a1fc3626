"""Each operator's formula, turned back into nodes, agrees with onnxruntime's operator."""

import numpy as np
import pytest
from building import INT64, Graph, fuse, op_types

from companionforge_rewrite import Stage, any_node, rule
from companionforge_rewrite.analysis import Facts, Glue
from companionforge_rewrite.analysis.terms import Load

END = 2**63 - 1

CASES = {
    "reshape": lambda g, x: g.Reshape(g.Transpose(x, perm=[1, 0, 2]), [2, -1, 3]),
    "reshape with zero": lambda g, x: g.Reshape(x, [0, 6, -1]),
    "flatten": lambda g, x: g.Flatten(g.Transpose(x), axis=-1),
    "squeeze": lambda g, x: g.Squeeze(g.Unsqueeze(x, [-1, 1]), [-1]),
    "slice": lambda g, x: g.Slice(x, [1, -5], [END, -1], [0, -1], [1, 2]),
    "reverse": lambda g, x: g.Slice(x, [-1], [-END], [1], [-1]),
    "split": lambda g, x: g.Split(x, axis=1, num_outputs=2, outputs=2)[1],
    "concat": lambda g, x: g.Slice(g.Concat(x, g.Neg(x), axis=1), [5], [8], [1]),
    "pad": lambda g, x: g.Gather(g.Pad(x, [1, 2], 7, [2]), [1, 6], axis=2),
    "tile": lambda g, x: g.Tile(x, [2, 1, 3]),
    "expand": lambda g, x: g.Expand(g.Unsqueeze(x, [1]), [3, 1, 1]),
    "range": lambda g, x: g.Range(2, g.Add(g.rows(x), 9), 3),
    "gather": lambda g, x: g.Gather(x, [[0, -1], [2, 2]], axis=1),
    "gather by data": lambda g, x: g.Gather([5, 9, 2], g.Mod(x, 3)),
    "gather nd": lambda g, x: g.GatherND(x, [[1, 2], [0, -1]]),
    "gather elements": lambda g, x: g.GatherElements(x, g.Mod(x, 6), axis=2),
    "slice update": lambda g, x: g.Gather(g.ScatterND(x, [[2], [0]], g.Gather(x, [1, 3])), 2),
    "reduce": lambda g, x: g.Add(g.ReduceSum(x, [1]), g.ReduceMin(x, [-1, 1])),
    "matmul": lambda g, x: g.MatMul(x, np.arange(6) - 2),
    "einsum": lambda g, x: g.Einsum(x, np.arange(8).reshape(4, 2), equation="...ij,ik"),
    "divide": lambda g, x: g.Add(g.Div(x, 4), g.Add(g.Mod(x, 5), g.Mod(x, 3, fmod=1))),
    "logic": lambda g, x: g.Where(g.Xor(g.Less(x, 3), g.Or(g.Equal(x, 7), g.Greater(x, 20))), x, 0),
    "clamp": lambda g, x: g.Mul(g.Sign(x), g.Min(g.Abs(x), 9)),
    "overflow": lambda g, x: g.Cast(g.Cast(g.Mul(x, 50), to=3), to=INT64),
}


@rule("test.rebuild", Stage.FUSE, any_node("Identity"))
def rebuild(op, out):
    facts = Facts.of(out)
    formula = facts.trace(Load(out, facts.axes(out)))
    return Glue(facts).like(out, formula, facts.axes(out))


@pytest.mark.parametrize("rows", [5, "n"])
@pytest.mark.parametrize("case", CASES)
def test_formula(case, rows):
    g = Graph()
    x = g.Cast(g.input("x", 6, [rows, 4, 6]), to=INT64)
    model = g.model(g.Identity(CASES[case](g, x)))
    feed = {"x": np.random.default_rng(0).integers(-30, 30, (5, 4, 6), np.int32)}
    fused, report = fuse(model, [feed], rules=rebuild)
    assert report.layers
    assert "Identity" not in op_types(fused)
