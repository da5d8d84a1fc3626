import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

import companionforge_rewrite as cf
from companionforge_rewrite import assertions
from companionforge_rewrite.errors import InputError

# TopK fails by itself on fewer than three rows.
TEXT = """
<ir_version: 10, opset_import: ["": 18]>
g (float[n, m] x) => (float[3, m] top, int64 rows) {
    three = Constant<value_ints=[3]>()
    top, order = TopK<axis=0>(x, three)
    zero = Constant<value_int=0>()
    two = Constant<value_int=2>()
    nine = Constant<value_int=9>()
    shape = Shape(x)
    rows = Gather(shape, zero)
    many = Greater(rows, two)
    few = Less(rows, nine)
}
"""


@pytest.fixture
def model():
    model = ir.from_onnx_text(TEXT)
    values = ir.convenience.create_value_mapping(model.graph)
    conditions = {"x's rows > 2 (a.py:3)": values["many"], "rows < 9": values["few"]}
    assertions.require(model.graph, conditions)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    return model


@pytest.mark.parametrize("columns", [0, 2])
def test_outputs_keep_their_names_and_values(model, columns):
    x = np.arange(5 * columns, dtype="f").reshape(5, columns)
    top, rows = cf.create_session(model).run(["top", "rows"], {"x": x})
    np.testing.assert_array_equal(top, x[:1:-1], strict=True)
    np.testing.assert_array_equal(rows, np.array(5), strict=True)


@pytest.mark.parametrize(("rows", "message"), [(2, r"x's rows > 2 \(a.py:3\)"), (9, "rows < 9")])
def test_a_check_fails_before_the_nodes_that_it_guards(model, rows, message):
    feed = {"x": np.ones((rows, 2), "f")}
    with pytest.raises(InputError, match=f"^the model requires that {message}$"):
        cf.create_session(model).run(None, feed)
    with pytest.raises(Exception, match=message):
        ort.InferenceSession(ir.to_proto(model).SerializeToString()).run(None, feed)
