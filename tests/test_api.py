import onnx
import onnx_ir as ir
import pytest
import spellings as s
from building import FLOAT, INT64, TESTDATA, Graph, assert_same_outputs, exported, forms, op_types
from onnxscript.rewriter import RewriteRule, RewriteRuleSet

import companionforge_rewrite as cf


def test_built_in_rules_are_rewrite_rules_with_distinct_dotted_names():
    rules = list(cf.builtin_rules())
    assert all(isinstance(rule, RewriteRule) and "." in rule.name and rule.doc for rule in rules)
    assert len({rule.name for rule in rules}) == len(rules)


@pytest.mark.parametrize("wrap", [lambda _: None, lambda r: r, lambda r: RewriteRuleSet(list(r))])
def test_apply_counts_layers(wrap):
    model = ir.from_proto(s.conv_model())
    apply = cf.apply_fusion_rules(wrap(cf.builtin_rules()))
    assert (apply(model, apply_shape_inference=True), apply(model)) == (1, 0)


def test_debug_prints_the_nearest_match(capsys):
    model = ir.from_proto(exported("traps/attention_weak_mask/dynamo")[0])
    assert cf.apply_fusion_rules()(model, debug=True) == 0
    assert "a mask of -10" in capsys.readouterr().out


def test_staged_rules_do_nothing_under_onnxscripts_own_loop():
    model = ir.from_proto(s.conv_model())
    assert RewriteRuleSet(list(cf.builtin_rules())).apply_to_model(model) == 0
    assert cf.builtin_rules().apply_to_model(model) == 1


def test_the_pass_gives_a_report():
    model, fusion = ir.from_proto(s.conv_model()), cf.FusionPass()
    assert ir.passes.Sequential(fusion)(model).modified
    assert fusion.report.counts == {"SparseConv3D": 1}
    again = fusion(model)
    assert not again.modified
    assert again.report.nodes_before == again.report.nodes_after == 1


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"only": ["conv.*"]}, ["coordinate"]),
        ({"only": ["conv.indexed"]}, ["indexed"]),
        ({"only": ["attention.*"]}, []),
        ({"skip": ["conv.coordinate"]}, ["indexed"]),
        ({"skip": ["conv.coordinate", "conv.indexed"]}, []),
    ],
)
def test_only_and_skip(options, wanted):
    assert forms(cf.optimize(s.conv_model(), **options)) == wanted


def test_a_glob_that_matches_nothing_is_an_error():
    with pytest.raises(cf.RuleError, match="cnov"):
        cf.optimize(s.conv_model(), skip=["cnov.*"])


def apply_bare(rule, build, dtype=FLOAT, **options):
    g = Graph()
    model = ir.from_proto(g.model(build(g, g.input("x", dtype, ["n", 4]))))
    count = cf.apply_fusion_rules(rule)(model, **options)
    return count, ir.to_proto(model)


def test_a_bare_rule_that_returns_an_input_renames_nothing():
    rule = RewriteRule(lambda op, x: op.Neg(op.Neg(x)), lambda op, x: x)
    count, model = apply_bare(rule, lambda g, x: g.Neg(g.Neg(x)))
    assert (count, model.graph.input[0].name, op_types(model)) == (1, "x", ["Identity"])


@pytest.mark.parametrize(
    ("factor", "is_input", "count"), [(262144, False, 1), (262142, False, 0), (262144, True, 0)]
)
def test_a_bare_rule_matches_only_exact_and_true_constants(factor, is_input, count):
    def build(g, x):
        constant = g.constant(factor)
        g.graph.inputs.extend([constant] * is_input)
        return g.Mul(x, constant)

    rule = RewriteRule(lambda op, x: op.Mul(x, 262144), lambda op, x: op.Neg(x))
    assert apply_bare(rule, build, INT64)[0] == count


def test_initializers_of_a_bare_rule_do_not_collide():
    rule = RewriteRule(
        lambda op, x: op.Neg(x),
        lambda op, x: op.Mul(x, op.initializer(ir.tensor(-1.0), name="minus")),
    )
    _, model = apply_bare(rule, lambda g, x: g.Neg(g.Neg(x)))
    assert len({tensor.name for tensor in model.graph.initializer}) == 2


def test_a_bare_rule_cannot_loop_or_make_a_cycle():
    with pytest.raises(cf.RuleError, match="keeps matching"):
        apply_bare(RewriteRule(*[lambda op, x: op.Neg(x)] * 2), lambda g, x: g.Neg(x))
    both = RewriteRule(
        lambda op, x, y: (op.Neg(x), op.Abs(y)),
        lambda op, x, y: op.Both(x, y, _domain="mine", _outputs=2),
    )
    assert apply_bare(both, lambda g, x: g.Abs(g.Relu(g.Neg(x))))[0] == 0


def test_debug_reports_a_bare_rules_failed_shape_check(capsys):
    def has_five_channels(context, x):
        cf.check_shape({}, x, ["N", 5])
        return True

    rule = RewriteRule(lambda op, x: op.Neg(x), lambda op, x: op.Abs(x), has_five_channels)
    assert apply_bare(rule, lambda g, x: g.Neg(x), debug=True)[0] == 0
    assert "dimension 1 of 'x' is 4, not 5" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (["n", 4], ["n", 4], None),
        ([9, 4], [9, 4], None),
        ([9, 4], [9, 7], "dimension 1 of 'b' is 7, not 4"),
        (["n", 4], ["m", 4], "dimension 0 of 'b' is m, not N = n"),
        ([None, 4], [None, 4], "dimension 0 of 'b' is unknown"),
        ([9, 4], [9], "'b' has rank 1"),
        ([9, 4], None, "shape of 'b' is unknown"),
    ],
)
def test_check_shape_binds_across_calls(first, second, message):
    bindings = {}
    cf.check_shape(bindings, ir.val("a", FLOAT, first), ["N", 4])
    if message is None:
        cf.check_shape(bindings, ir.val("b", FLOAT, second), ["N", 4])
        assert str(bindings["N"]) == str(first[0])
    else:
        with pytest.raises(cf.MatchFailureError, match=message):
            cf.check_shape(bindings, ir.val("b", FLOAT, second), ["N", 4])


def test_a_stored_fused_model_still_runs():
    original, feeds = exported("models/trellis2_pruning_decoder/slim")
    assert_same_outputs(original, onnx.load(TESTDATA / "stored/domain-1.onnx"), feeds)
