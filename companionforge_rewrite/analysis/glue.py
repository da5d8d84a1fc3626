"""Turning formulas back into nodes: the glue between the user's values and a fused op."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import onnx_ir as ir
from onnxscript.rewriter._basics import MatchFailureError

from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.algebra import (
    as_given,
    broadcast,
    extents,
    flatten,
    maximum,
    minimum,
    remainder,
    variable,
)
from companionforge_rewrite.analysis.builder import Builder
from companionforge_rewrite.analysis.evaluate import as_int64, can_evaluate, evaluate, static_shape
from companionforge_rewrite.analysis.facts import Facts
from companionforge_rewrite.analysis.logic import (
    at_least_zero,
    is_condition,
    is_zero,
    select,
    within,
)
from companionforge_rewrite.analysis.slicing import runs_of, take
from companionforge_rewrite.analysis.terms import Expr, Index
from companionforge_rewrite.limits import MAX_GROWTH

BOOL, INT64 = ir.DataType.BOOL, ir.DataType.INT64


class Glue(Builder):
    """Builds the tensors that formulas describe. Sizes are read off `near` where they can be."""

    def __init__(self, facts: Facts, *near: ir.Value) -> None:
        super().__init__(facts)
        self._near = list(near)
        self._grids: dict[t.Table, ir.Value] = {}
        self._built: dict[tuple[Expr, Index, ir.DataType], ir.Value] = {}

    def tensor(self, expr: Expr, axes: Sequence[Expr], dtype: ir.DataType) -> ir.Value:
        """The tensor of `expr` over some variables, where a 0 stands for an axis of length 1."""
        axes = tuple(axes)
        if not t.variables(expr) <= set(axes):
            raise MatchFailureError("an operand varies along more axes than the fused op allows")
        if 0 in extents(axes):
            raise MatchFailureError("an operand has no elements")
        self._near += [load.value for load in t.find(t.Load, expr) if load.reads_data]
        if can_evaluate(expr) and static_shape(axes) is not None:
            value = self._evaluated(expr, axes, dtype)
        else:
            value = self._build(expr, axes, dtype)
            if {axis for axis in axes if isinstance(axis, t.Var)} - t.variables(expr):
                value = self.node("Expand", value, self.vector(extents(axes)))
        if value.graph is None and self.shape(value) != extents(axes) and value not in self._near:
            return self.adopt(value, extents(axes))  # inference lost track of how a size came about
        self.facts.publish(value)
        return value

    def like(self, value: ir.Value, expr: Expr, axes: Sequence[Expr]) -> ir.Value:
        """`tensor`, in the dtype of `value`."""
        assert value.dtype is not None
        return self.tensor(expr, axes, value.dtype)

    def stack(self, exprs: Sequence[Expr], axes: Sequence[Expr], dtype: ir.DataType) -> ir.Value:
        """Formulas side by side along a new last axis."""
        column = variable("column", len(exprs))
        if (merged := _merged(exprs, column)) is not None:
            return self.tensor(merged, (*axes, column), dtype)
        return self.concat([self.tensor(expr, (*axes, 0), dtype) for expr in exprs], len(axes))

    def vector(self, items: Sequence[Expr]) -> ir.Value:
        if not all(isinstance(item, int) for item in items):
            return self.stack(items, (), INT64)
        return self.integers([as_int64(item) for item in items if isinstance(item, int)])

    def _evaluated(self, expr: Expr, axes: Index, dtype: ir.DataType) -> ir.Value:
        sources = {load.value.const_value for load in t.find(t.Load, expr)}
        stored = sum(tensor.size for tensor in sources if tensor is not None)
        shape = static_shape(axes)
        assert shape is not None
        if (size := math.prod(shape)) > stored + MAX_GROWTH:
            raise MatchFailureError(
                f"an operand would be a new constant of {size:,} elements, "
                f"past the limit of {MAX_GROWTH:,}"
            )
        if shape and size and dtype.is_floating_point():
            return self.weight_by_rows(functools.partial(evaluate, expr, axes), dtype, shape)
        return self.lazy_constant(lambda: evaluate(expr, axes), dtype, shape)

    def _build(self, expr: Expr, axes: Index, dtype: ir.DataType) -> ir.Value:
        """As `tensor`, but with length 1 along the axes that `expr` does not depend on."""
        key = (expr, axes, dtype)
        if key not in self._built:
            used = tuple(axis if axis in t.variables(expr) else 0 for axis in axes)
            if can_evaluate(expr):
                self._built[key] = self._evaluated(expr, used, dtype)
            else:
                self._built[key] = self.cast(self._nodes_for(expr, axes, dtype), dtype)
        return self._built[key]

    def _nodes_for(self, expr: Expr, axes: Index, dtype: ir.DataType) -> ir.Value:
        def of(part: Expr, dtype: ir.DataType = INT64) -> ir.Value:
            return self._build(part, axes, dtype)

        def fold(op_type: str, parts: Sequence[ir.Value]) -> ir.Value:
            return functools.reduce(functools.partial(self.node, op_type), parts)

        def times(factors: t.Monomial, count: int) -> ir.Value:
            coefficient = [] if count == 1 and factors else [of(as_int64(count))]
            return fold("Mul", [*map(of, factors), *coefficient])

        match expr:
            case t.Load():
                return self._read(expr, axes)
            case t.Size() | t.Broadcast():
                return self.reshape(self._size(expr), [1] * len(axes))
            case t.Var(_, extent):
                count = self.node("Range", *(self._build(e, (), INT64) for e in (0, extent, 1)))
                return self.reshape(count, [extent if axis == expr else 1 for axis in axes])
            case t.Poly(summands):
                return fold("Add", [times(factors, count) for factors, count in summands])
            case t.Accumulated(operand, narrow, items):
                used = tuple(axis if axis in t.variables(*items) else 0 for axis in axes)
                op_type = "ReduceSum" if operand == t.total(items) else "ReduceProd"
                return self.reduce(op_type, self.stack(items, used, narrow), len(axes))
            case t.Wrap(operand, narrow):
                return self.cast(of(operand), narrow)
            case t.Position(operand, size):
                return of(select(at_least_zero(operand), operand, operand + size))
            case t.Maximum(first, second) if t.fits(first, second):
                return self.node("Max", of(first), of(second))
            case t.Remainder(dividend, divisor) if t.fits(dividend):
                return self.node("Mod", of(dividend), of(_positive(divisor)))
            case t.Quotient(dividend, divisor) if t.fits(dividend, dividend - divisor):
                multiple = dividend - t.Remainder(dividend, divisor)
                return self.node("Div", of(multiple), of(_positive(divisor)))
            case t.Quotient(dividend, divisor) if t.fits(dividend) or t.fits(-dividend):
                # Div truncates, which rounds a negative quotient up.
                sign, beyond = (1, "Less") if t.fits(dividend) else (-1, "Greater")
                top, bottom = of(sign * dividend), of(sign * _positive(divisor))
                rough = self.node("Div", top, bottom)
                is_high = self.node(beyond, top, self.node("Mul", rough, bottom))
                return self.node("Sub", rough, self.cast(is_high, INT64))
            case t.Select(condition, then, otherwise):
                arms = INT64 if dtype == BOOL else dtype
                return self.node("Where", of(condition, BOOL), of(then, arms), of(otherwise, arms))
            case t.Not(operand):
                return self.node("Not", of(operand, BOOL))
            case t.All(conditions):
                return fold("And", [of(condition, BOOL) for condition in conditions])
            case t.AtLeastZero(operand) | t.IsZero(operand) if t.fits(*(sides := _sides(operand))):
                test = "Equal" if isinstance(expr, t.IsZero) else "GreaterOrEqual"
                return self.node(test, *map(of, sides))
            case t.Sum(over, t.Apply("Mul", real, (first, second))):
                return self._read(self._product(over, first, second, axes, real), axes)
            case t.Found(table, query) if table.grid is not None:
                return of(at_least_zero(self._looked_up(table, query)), BOOL)
            case t.Row(table, query) if table.grid is not None:
                return of(self._looked_up(table, query))
            case t.Apply("Cast", target, (operand,)):
                return self.cast(of(operand, natural_dtype(operand)), target)
            case t.Apply(op, result, operands):
                return self.node(op, *(of(operand, result) for operand in operands))
        raise MatchFailureError("the graph has these indices only implicitly, not as a tensor")

    def _product(
        self, over: t.Var, first: Expr, second: Expr, axes: Index, dtype: ir.DataType
    ) -> t.Load:
        """A sum of products, as an element of a MatMul."""
        rows = tuple(axis for axis in axes if axis in t.variables(first))
        columns = tuple(axis for axis in axes if axis in t.variables(second))
        if set(rows) & set(columns):
            raise MatchFailureError("a batched product would have to be moved")
        height, width = (t.product(extents(group)) for group in (rows, columns))
        left = self.reshape(self.tensor(first, (*rows, over), dtype), (height, over.extent))
        right = self.reshape(self.tensor(second, (over, *columns), dtype), (over.extent, width))
        index = tuple(flatten(group, extents(group)) for group in (rows, columns))
        return t.Load(self.node("MatMul", left, right), index)

    def _looked_up(self, table: t.Table, query: Index) -> t.Load:
        """The row of a key or -1, from a grid of rows. A key outside the grid finds any row."""
        grid, row = tuple(map(self.facts.sizes.resolve, table.grid or ())), table.row
        if table not in self._grids:
            empty = self.node("Expand", self.integers([-1]), self.vector([t.product(grid)]))
            keys, rows = (self.tensor(e, (row,), INT64) for e in (flatten(table.keys, grid), row))
            self._grids[table] = self.node("ScatterElements", empty, keys, rows)
        digits = (as_given(digit, size) for digit, size in zip(query, grid, strict=True))
        place = flatten(
            [remainder(digit, size) for digit, size in zip(digits, grid, strict=True)], grid
        )
        return t.Load(self._grids[table], (place,))

    def _read(self, element: t.Load, axes: Index) -> ir.Value:
        value, index = self.facts.current(element.value), element.index
        if value.const_value is not None:
            # A copy, as it may be one of another subgraph, or of none.
            value = self.lazy_constant(
                value.const_value.numpy, value.const_value.dtype, self.shape(value)
            )
        shape = self.shape(value)
        index = tuple(map(self._inside, index, shape))
        if (runs := runs_of(index, shape)) is not None:
            return take(self, value, runs, axes)
        for number, digit in enumerate(index):
            # Whole slices along one axis, as for rows in another order.
            others = (*index[:number], *index[number + 1 :])
            if len(own := t.variables(digit)) == 1 and own.isdisjoint(t.variables(*others)):
                whole = variable("source", shape[number])
                runs = runs_of((*index[:number], whole, *index[number + 1 :]), shape)
                if runs is not None:
                    source = take(self, value, runs, tuple(whole if a in own else a for a in axes))
                    rows = digit.operand if isinstance(digit, t.Position) else digit
                    picks = self.tensor(rows, tuple(own), INT64)
                    return self.node("Gather", source, picks, axis=axes.index(next(iter(own))))
        places = self._build(flatten(index, shape), axes, INT64)
        return self.node("Gather", self.reshape(value, [t.product(shape)]), places)

    def _inside(self, digit: Expr, size: Expr) -> Expr:
        """A formula may read past an end where a condition discards the result. Nodes may not."""
        if t.reads_data(digit) or within(self.facts.sizes.resolve(digit), size):
            return digit
        return maximum(minimum(digit, size - 1), 0) if t.variables(digit) else digit

    def _size(self, size: t.Size | t.Broadcast) -> ir.Value:
        owner = next((value for value in self._near if size in self.shape(value)), None)
        if owner is None and isinstance(size, t.Broadcast):
            first, rest = size.sizes[0], broadcast(size.sizes[1:])
            return self._build(select(is_zero(first - 1), rest, first), (), INT64)
        if owner is None and (length := self.facts.sizes.computed_from.get(size)) is not None:
            is_clamped = length in self.facts.sizes.clamped
            return self._build(maximum(length, 0) if is_clamped else length, (), INT64)
        owner = owner or self.facts.owner(size)
        if owner is None:
            raise MatchFailureError("no tensor has an axis of a size that the layer needs")
        axis = self.integers([self.shape(owner).index(size)])
        return self.node("Gather", self.node("Shape", self.facts.current(owner)), axis)


def natural_dtype(expr: Expr) -> ir.DataType:
    """The dtype in which the graph already holds `expr`, or else one that can."""
    match expr:
        case t.Load(value) if value.dtype is not None:
            return value.dtype
        case t.Wrap(_, dtype) | t.Apply(_, dtype):
            return dtype
    return BOOL if is_condition(expr) else INT64


def index_dtype(*exprs: Expr) -> ir.DataType:
    """int32 if that saves a Cast, else int64."""
    narrow = all(natural_dtype(expr) == ir.DataType.INT32 for expr in exprs)
    return ir.DataType.INT32 if narrow else INT64


def _positive(divisor: Expr) -> Expr:
    """The length of an empty axis divides nothing, but onnxruntime refuses it all the same."""
    return maximum(divisor, 1)


def _sides(difference: Expr) -> tuple[Expr, Expr]:
    """`left - right`, split so that neither side is likely to overflow."""
    parts = dict(t.monomials(difference))
    constant = parts.pop((), 0)
    left = t.polynomial({monomial: count for monomial, count in parts.items() if count > 0})
    right = left + constant - difference
    return (left, right - constant) if t.reads_data(left) else (left + constant, right)


def _merged(exprs: Sequence[Expr], column: Expr) -> Expr | None:
    """One formula for all the columns, if they are evenly spaced elements of one tensor."""
    loads = [expr for expr in exprs if isinstance(expr, t.Load)]
    if len(loads) < max(len(exprs), 2) or any(load.value is not loads[0].value for load in loads):
        return None
    first = loads[0].index
    steps = [b - a for a, b in zip(first, loads[1].index, strict=True)]

    def at(number: Expr) -> Index:
        return tuple(digit + step * number for digit, step in zip(first, steps, strict=True))

    is_even = all(load.index == at(number) for number, load in enumerate(loads))
    return t.Load(loads[0].value, at(column)) if is_even and not t.variables(*steps) else None
