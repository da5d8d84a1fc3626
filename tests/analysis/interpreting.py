"""Working out what the analysis says of a graph on one feed, a term and an element at a time."""

import contextlib
import math

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import accumulated
from companionforge_rewrite.analysis.operators.inferred import standalone
from companionforge_rewrite.analysis.transform import substitute

ON_FLOATS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Floor": np.floor,
    "Abs": np.abs,
    "Log": np.log,
    "Max": lambda *operands: np.max(operands),
    "Min": lambda *operands: np.min(operands),
}
REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


class OpaqueError(Exception):
    """The formula says nothing of these operands."""


def assert_close(found, wanted):
    if wanted.dtype.kind in "biu":
        assert np.asarray(found, object).tolist() == wanted.tolist()
    else:
        slack = 2e-2 if wanted.itemsize < 4 else 1e-5
        found = np.asarray(found, float).astype(wanted.dtype).astype(float)
        scale = abs(wanted[np.isfinite(wanted)]).max(initial=1)  # large terms may cancel
        np.testing.assert_allclose(found, wanted.astype(float), slack, slack * float(scale))


class Interpreter:
    """`arrays` has the contents of the model's own values, by an authority."""

    def __init__(self, facts, arrays):
        self.facts, self.arrays = facts, dict(arrays)
        self.sizes = {}

    def check(self, value, original=None):
        """Compare all that is known of a value with its contents, and those with the original's."""
        wanted = self.array(value)
        if original is not None:
            assert (wanted.shape, wanted.dtype) == (original.shape, original.dtype)
            assert_close(wanted, original)
        assert value.dtype is None or value.dtype.numpy() == wanted.dtype
        if (axes := self.facts.axes(value)) is None:
            return
        self.bind(value)
        if (constant := self.facts.constant(value)) is not None:
            assert (constant.shape, constant.dtype) == (wanted.shape, wanted.dtype)
            assert_close(constant, wanted)
        if not wanted.size:
            return
        element = t.Load(value, axes)
        if wanted.dtype.kind in "iu":
            assert element.low <= wanted.min().item() <= wanted.max().item() <= element.high
            assert element.limit() is None or wanted.max() < self.of(element.limit(), {})
        if (formula := self.facts.definition(element)) is not None:
            for each in (formula, self.facts.trace(formula)):
                with contextlib.suppress(OpaqueError):
                    assert_close(self.tensor(each, axes, wanted.shape), wanted)
        if (scatter := self.facts.scattered(element)) and scatter.reduction != "none":
            assert_close(self.scattered(scatter, axes, wanted), wanted)

    def bind(self, value):
        """A size that is new takes the length that it has here. Any other must have it."""
        shape = self.facts.shape(value)
        for size, length in zip(shape, self.array(value).shape, strict=True):
            if isinstance(size, t.Size) and size not in self.facts.sizes.computed_from:
                self.sizes.setdefault(size, length)
        for size, length in zip(shape, self.array(value).shape, strict=True):
            for count in t.find(t.Size, size):  # of whole rows that a mask keeps
                if count in self.facts.sizes.kept_of and count not in self.sizes:
                    self.sizes[count] = length // max(self.of(substitute(size, {count: 1}), {}), 1)
        assert tuple(self.of(size, {}) for size in shape) == self.array(value).shape

    def array(self, value):
        if value not in self.arrays and value.const_value is not None:
            return value.const_value.numpy()
        if value not in self.arrays:  # a rule has made it
            node = value.producer()
            if node.domain:
                self.arrays[value] = np.floor_divide(*map(self.array, node.inputs))
            else:
                self.arrays.update(zip(node.outputs, self.run(node), strict=True))
        return np.asarray(self.arrays[value])

    def run(self, node):
        feed = {f"in{slot}": self.array(v) for slot, v in enumerate(node.inputs) if v}
        return ReferenceEvaluator(standalone(node), opsets=self.facts.opsets).run(None, feed)

    def tensor(self, formula, axes, shape):
        places = (dict(zip(axes, place, strict=True)) for place in np.ndindex(shape))
        return np.array([self.of(formula, at) for at in places], object).reshape(shape)

    def scattered(self, scatter, axes, like):
        result = self.tensor(scatter.base, axes, like.shape).astype(like.dtype)
        for place in np.ndindex(like.shape):
            rows = range(self.of(scatter.row.extent, {})) if scatter.row else [0]
            for row in rows:
                at = dict(zip((*axes, scatter.row), (*place, row), strict=True))
                if self.of(scatter.hit, at):
                    update = like.dtype.type(self.of(scatter.update, at))
                    result[place] = REDUCTIONS[scatter.reduction](result[place], update)
        return result

    def size(self, size):
        if size in self.facts.sizes.computed_from:
            return max(self.of(self.facts.sizes.computed_from[size], {}), 0)
        if size not in self.sizes:
            self.bind(self.facts.owner(size))
        return self.sizes[size]

    def kept(self, selection):
        places = range(self.of(selection.place.extent, {}))
        return [place for place in places if self.of(selection.keep, {selection.place: place})]

    def rows_with(self, table, query, at):
        wanted = [self.of(digit, at) for digit in query]
        rows = range(self.of(table.row.extent, at))
        return [r for r in rows if [self.of(k, {table.row: r}) for k in table.keys] == wanted]

    def may_hold(self, conditions, at):
        for condition in conditions:
            with contextlib.suppress(IndexError):
                if not self.of(condition, at):
                    return False
        return True

    def of(self, term, at):
        def of(part):
            return self.of(part, at)

        match term:
            case int() | float():
                return term
            case t.Var():
                return at[term]
            case t.Size():
                return self.size(term)
            case t.Broadcast(sizes):
                return np.broadcast_shapes(*map(of, sizes))[0]
            case t.Load(value, index):
                array, index = self.array(value), tuple(map(of, index))
                if min(index, default=0) < 0:
                    raise IndexError(index)
                return int(array[index]) if array.dtype.kind in "biu" else float(array[index])
            case t.Poly(summands):
                return sum(count * math.prod(map(of, factors)) for factors, count in summands)
            case t.Quotient(dividend, divisor):
                return of(dividend) // of(divisor)
            case t.Remainder(dividend, divisor) | t.Position(dividend, divisor):
                return of(dividend) % of(divisor)
            case t.Maximum(first, second):
                return max(of(first), of(second))
            case t.Accumulated(operand, dtype, items):
                found = accumulated(of(operand), dtype, tuple(map(of, items)))
                if isinstance(found, t.Term):
                    raise OpaqueError
                return found
            case t.Wrap(operand, dtype):
                return (of(operand) - dtype.min) % 2**dtype.bitwidth + dtype.min
            case t.Select(condition, then, otherwise):
                return of(then if of(condition) else otherwise)
            case t.AtLeastZero(operand):
                return int(of(operand) >= 0)
            case t.IsZero(operand) | t.Not(operand):
                return int(of(operand) == 0)
            case t.All(conditions):
                # One may read past an end, if another is false there.
                return int(all(map(of, conditions))) if self.may_hold(conditions, at) else 0
            case t.Apply("Cast", dtype, (operand,)):
                number = of(operand)
                return int(number) if dtype.is_integer() else float(dtype.numpy().type(number))
            case t.Apply(op, dtype, operands):
                assert dtype != ir.DataType.BOOL
                return float(ON_FLOATS[op](*(np.float64(of(x)) for x in operands)))
            case t.Sum(over, body):
                return sum(self.of(body, at | {over: i}) for i in range(of(over.extent)))
            case t.Found(table, query):
                return int(bool(self.rows_with(table, query, at)))
            case t.Row(table, query):
                return self.rows_with(table, query, at)[-1]
            case t.Kept(selection, rank):
                return self.kept(selection)[of(rank)]
            case t.Rank(selection, place):
                return self.kept(selection).index(of(place))
            case t.Unsorted(order, row):
                return self.array(order).tolist().index(of(row))
        raise NotImplementedError(term)
