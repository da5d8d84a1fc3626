"""Whatever the analysis says of an operator is true in onnxruntime, and by onnx's reference.

So where those two differ it must say nothing. For more seeds, in tests/:

    python -m analysis.test_descriptions 2000
"""

import contextlib
import sys

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from analysis.drawing import GENERATORS, Draw
from analysis.interpreting import Interpreter
from onnx.reference import ReferenceEvaluator

import companionforge_rewrite as cf
from companionforge_rewrite.analysis.constants import FOLDED
from companionforge_rewrite.analysis.operators.site import DESCRIPTIONS
from companionforge_rewrite.analysis.terms import term_scope
from companionforge_rewrite.engine.stages import run_stages
from companionforge_rewrite.engine.working_copy import WorkingCopy

SEEDS = 24
CANONICAL = [rule for rule in cf.builtin_rules() if rule.stage == cf.Stage.CANONICALISE]


def by_onnxruntime(proto, feed):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(proto.SerializeToString(), options).run(None, feed)


def by_reference(proto, feed):
    return ReferenceEvaluator(proto).run(None, feed)


def loads(opset):
    header = f'<ir_version: 10, opset_import: ["": {opset}]>'
    with contextlib.suppress(Exception):
        text = header + "g (float x) => (float y) {y = Neg(x)}"
        return by_onnxruntime(onnx.parser.parse_model(text), {"x": np.ones((), "f")})
    return None


OPSETS = [opset for opset in range(13, onnx.defs.onnx_opset_version() + 1) if loads(opset)]


def results(proto, feed):
    """Each authority's, unless onnxruntime has a kernel and it refuses the operands."""
    found = {}
    for authority in (by_onnxruntime, by_reference):
        try:
            found[authority.__name__] = authority(proto, feed)
        except Exception as error:
            if authority is by_onnxruntime and "NOT_IMPLEMENTED" not in str(error):
                break
    return found


@np.errstate(all="ignore")
def check(op_type, seed):
    """Returns whether the draw was valid."""
    draw = Draw(op_type, seed, OPSETS)
    GENERATORS[op_type](draw)
    graph = draw.returning(*(value for node in draw.graph for value in node.outputs))
    model = ir.Model(graph, ir_version=10)
    found = results(ir.to_proto(model), draw.feed)
    with term_scope():
        copy = WorkingCopy(model)
        run_stages(copy, CANONICAL, lambda *_: None)
        for authority, outputs in found.items():
            arrays = dict(zip(graph.outputs, outputs, strict=True))
            arrays |= {value: draw.feed[value.name] for value in graph.inputs}
            own = {v: arrays[user] for v, user in copy.user_value.items() if user in arrays}
            rewritten = {value: own.pop(value) for value in copy.replaced.values()}
            interpreter = Interpreter(copy.facts, own)
            try:
                for value in (*copy.model.graph.inputs, *copy.model.graph.outputs):
                    if value.dtype and isinstance(value.type, ir.TensorType):
                        interpreter.check(value, rewritten.get(value))
            except Exception as error:
                error.add_note(f"seed {seed}, {authority}:\n{graph}\n{draw.feed}")
                raise
    return bool(found)


def test_every_operator_that_is_read_has_a_generator():
    assert {op_type for _, op_type in DESCRIPTIONS} | FOLDED <= GENERATORS.keys()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op_type", GENERATORS)
def test_what_is_known_of_an_operator_is_true(op_type):
    assert sum(check(op_type, seed) for seed in range(SEEDS)) >= SEEDS // 4


if __name__ == "__main__":
    for name in sys.argv[2:] or GENERATORS:
        print(name, sum(check(name, seed) for seed in range(int(sys.argv[1]))), "valid draws")
