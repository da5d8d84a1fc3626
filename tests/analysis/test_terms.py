"""Simplification never changes a value, and bounds never lie."""

import operator

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from companionforge_rewrite.analysis import algebra, logic
from companionforge_rewrite.analysis.evaluate import evaluate
from companionforge_rewrite.analysis.terms import Size, Var, bounds
from companionforge_rewrite.analysis.transform import assume, substitute

X, Y = Var("x", 25), Var("y", 6)
GRIDS = np.indices((25, 6))

# Each operation on terms, beside the same on arrays.
BINARY = [
    (operator.add, np.add),
    (operator.sub, np.subtract),
    (algebra.multiply, np.multiply),
    (algebra.maximum, np.maximum),
    (algebra.minimum, np.minimum),
    (lambda a, b: logic.at_least_zero(a - b), lambda a, b: (a >= b) * 1),
    (lambda a, b: logic.is_zero(a - b), lambda a, b: (a == b) * 1),
    (
        lambda a, b: logic.select(logic.at_least_zero(a), b, -1),
        lambda a, b: np.where(a >= 0, b, -1),
    ),
    (
        lambda a, b: algebra.wrap(a * 9 + b, ir.DataType.INT8),
        lambda a, b: (a * 9 + b + 128) % 256 - 128,
    ),
]
BY_NUMBER = [
    (operator.mul, np.multiply),
    (algebra.quotient, operator.floordiv),
    (algebra.remainder, np.mod),
]


def combine(operation, first, second):
    return operation[0](first[0], second[0]), operation[1](first[1], second[1])


def numbers(choices):
    return choices.map(lambda n: (n, np.full((25, 6), n)))


EXPRESSIONS = st.recursive(
    st.sampled_from([(X, GRIDS[0]), (Y, GRIDS[1])]) | numbers(st.integers(-7, 7)),
    lambda inner: (
        st.builds(combine, st.sampled_from(BINARY), inner, inner)
        | st.builds(
            combine, st.sampled_from(BY_NUMBER), inner, numbers(st.sampled_from([2, 3, 6, 12]))
        )
    ),
    max_leaves=8,
)
seeded = settings(max_examples=400, derandomize=True, deadline=None)


@seeded
@given(EXPRESSIONS)
def test_a_term_has_the_value_and_bounds_of_its_formula(pair):
    term, wanted = pair
    np.testing.assert_array_equal(evaluate(term, (X, Y)), wanted)
    assert bounds(term)[0] <= wanted.min() <= wanted.max() <= bounds(term)[1]
    assert substitute(term, {X: 17, Y: 4}) == wanted[17, 4]


@seeded
@given(EXPRESSIONS, EXPRESSIONS)
def test_an_assumption_changes_nothing_where_it_holds(pair, premise):
    simplified = assume([logic.at_least_zero(premise[0])], pair[0])
    holds = premise[1] >= 0
    np.testing.assert_array_equal(evaluate(simplified, (X, Y))[holds], pair[1][holds])


def test_digits_of_a_run_time_shape_come_apart_and_together():
    rows = Size("rows")
    index, shape = (Y, Var("row", rows), X), (6, rows, 25)
    assert algebra.unflatten(algebra.flatten(index, shape), shape) == index
    flat = Var("flat", rows * 150)
    assert algebra.flatten(algebra.unflatten(flat, (rows, 6, 25)), (rows, 6, 25)) == flat


@pytest.mark.parametrize(("step", "provable"), [(0, True), (1, False), (-1, False)])
def test_only_a_row_in_range_is_proven_so(step, provable):
    rows = Size("rows")
    assert logic.within(Var("row", rows) + step, rows) == provable
    assert not logic.within(Var("row", rows), Size("other"))


@pytest.mark.parametrize(("extent", "exact"), [(2**20, True), (2**25, False)])
def test_a_float_division_is_exact_only_on_small_integers(extent, exact):
    x, real = Var("x", extent), ir.DataType.FLOAT
    ratio = algebra.apply("Div", real, (algebra.apply("Cast", real, (x,)), 3.0))
    floor = algebra.apply("Cast", ir.DataType.INT64, (algebra.apply("Floor", real, (ratio,)),))
    assert (floor == algebra.quotient(x, 3)) == exact
