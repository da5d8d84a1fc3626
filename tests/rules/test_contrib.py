import numpy as np
import onnx_ir as ir
import pytest
from building import FLOAT, Graph, run_original

from companionforge_rewrite.analysis.terms import term_scope
from companionforge_rewrite.engine.stages import run_stages
from companionforge_rewrite.engine.working_copy import WorkingCopy
from companionforge_rules.canonicalise import contrib

SQUARE, STACK = (3, 3), (3, 3, 3, 3)


@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes"),
    [
        ("FusedGemm", [SQUARE, SQUARE, (3,)], {"activation": "Relu", "transB": 1}),
        ("FusedGemm", [SQUARE] * 2, {"activation": "LeakyRelu", "activation_alpha": 0.3}),
        ("FusedMatMul", [SQUARE] * 2, {"alpha": 0.25, "transA": 1}),
        ("FusedMatMul", [STACK] * 2, {"transBatchA": 1, "transB": 1}),
        ("FusedMatMul", [STACK] * 2, {"transBatchA": 1, "transA": 1, "transBatchB": 1}),
        ("QuickGelu", [SQUARE], {}),
        ("QuickGelu", [SQUARE], {"alpha": 1.0}),
        ("Gelu", [SQUARE], {}),
        ("BiasGelu", [SQUARE, (3,)], {}),
    ],
)
def test_the_standard_spelling_gives_onnxruntimes_numbers(op_type, shapes, attributes):
    g, random = Graph(), np.random.default_rng(0)
    g.graph.opset_imports["com.microsoft"] = 1
    feed = {f"x{n}": random.normal(size=shape).astype("f") for n, shape in enumerate(shapes)}
    inputs = [g.input(name, FLOAT, x.shape) for name, x in feed.items()]
    model = g.model(getattr(g, op_type)(*inputs, domain="com.microsoft", **attributes))
    with term_scope():
        copy = WorkingCopy(ir.from_proto(model))
        run_stages(copy, contrib.RULES, lambda *_: None)
    assert not any(node.domain for node in copy.model.graph)
    results = (run_original(each, feed)[0] for each in (ir.to_proto(copy.model), model))
    np.testing.assert_allclose(*results, atol=1e-5)
