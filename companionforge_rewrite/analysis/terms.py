"""Terms: formulas for one element of a tensor, in which layout has no part.

An expression is a Python number or a `Term`. Terms are interned, so equal formulas are one object
and `==` is cheap. Integer terms stand for mathematical integers; overflow is spelled `Wrap`.
Conditions are integers that are 0 or 1. Build terms with `+`, `-`, `*` and the functions in
`algebra`, which simplify; the classes are for matching.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import onnx_ir as ir

Expr: TypeAlias = "int | float | Term"
Index: TypeAlias = "tuple[Expr, ...]"
Monomial: TypeAlias = "tuple[Term, ...]"
Bounds: TypeAlias = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)
MAX_SIZE = 2**30
MAX_EXACT = 2**53  # of the integers that a double holds
_NONE: frozenset[Any] = frozenset()

T = TypeVar("T", bound="Term")

_interned: ContextVar[dict[tuple[Any, ...], Term]] = ContextVar("terms", default={})  # noqa: B039


@contextmanager
def term_scope() -> Iterator[None]:
    """Intern terms apart from all others, so that they are freed with the graph they describe."""
    token = _interned.set({})
    try:
        yield
    finally:
        _interned.reset(token)


@dataclass_transform(eq_default=False)
class _Interned(type):
    def __call__(cls, *args: Any) -> Any:
        table, key = _interned.get(), (cls, args)
        term = table.get(key)
        if term is None:
            term = table[key] = super().__call__(args, len(table))
        return term


class Term(metaclass=_Interned):
    """The base of all terms. Subclasses list their fields as annotations."""

    def __init_subclass__(cls) -> None:
        cls.__match_args__ = tuple(cls.__annotations__)  # type: ignore[assignment,misc]

    def __init__(self, args: tuple[Any, ...], serial: int) -> None:
        self.__dict__.update(zip(self.__match_args__, args, strict=True))
        self.args, self.serial = args, serial
        self.children: tuple[Term, ...] = tuple(_terms_in(args, []))
        self.variables: frozenset[Var] = self.free_variables()
        self.reads_data: bool = self.is_data() or any(c.reads_data for c in self.children)
        self.low, self.high = self.bounds()

    def free_variables(self) -> frozenset[Var]:
        return _NONE.union(*[child.variables for child in self.children])

    def is_data(self) -> bool:
        return bool(self.args) and isinstance(self.args[0], (Table, Selection))

    def bounds(self) -> Bounds:
        return UNBOUNDED

    def limit(self) -> Expr | None:
        """A size that this non-negative term is below, where a number cannot say it."""
        return None

    def __add__(self, other: Expr) -> Expr:
        if other == 0:
            return self
        return total((self, other))

    __radd__ = __add__

    def __mul__(self, other: Expr) -> Expr:
        if type(other) is int:
            if other in (0, 1):
                return self if other else 0
            scaled = tuple([(monomial, count * other) for monomial, count in monomials(self)])
            return Poly(scaled) if len(scaled) > 1 else polynomial(dict(scaled))
        products: dict[Monomial, int] = {}
        for left, a in monomials(self):
            for right, b in monomials(other):
                key = tuple(sorted(left + right, key=_serial)) if right else left
                products[key] = products.get(key, 0) + a * b
        return polynomial(products)

    __rmul__ = __mul__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Expr) -> Expr:
        return self + -other

    def __rsub__(self, other: Expr) -> Expr:
        return -self + other

    def __repr__(self) -> str:
        fields = (a.name if isinstance(a, ir.Value) else repr(a) for a in self.args)
        return f"{type(self).__name__}({', '.join(map(str, fields))})"


def _terms_in(args: tuple[Any, ...], found: list[Term]) -> list[Term]:
    for arg in args:
        if type(arg) is tuple:
            _terms_in(arg, found)
        elif isinstance(arg, Term):
            found.append(arg)
    return found


def _serial(term: Term) -> int:
    return term.serial


class Var(Term):
    """A position along an axis."""

    name: str
    extent: Expr

    def free_variables(self) -> frozenset[Var]:
        return frozenset((self,))

    def bounds(self) -> Bounds:
        return 0, bounds(self.extent)[1] - 1

    def limit(self) -> Expr:
        return self.extent

    def __repr__(self) -> str:
        return self.name


class Size(Term):
    """The length of an axis, known only at run time."""

    name: str

    def bounds(self) -> Bounds:
        return 0, MAX_SIZE

    def __repr__(self) -> str:
        return self.name


class Broadcast(Term):
    """The length that axes broadcast to: that of any which is not 1."""

    sizes: tuple[Term, ...]

    def bounds(self) -> Bounds:
        return min(size.low for size in self.sizes), max(size.high for size in self.sizes)


class Load(Term):
    """One element of a value of the graph."""

    value: ir.Value
    index: Index

    def is_data(self) -> bool:
        return self.value.const_value is None

    def bounds(self) -> Bounds:
        return self.value.meta.get("bounds") or dtype_bounds(self.value.dtype)

    def limit(self) -> Expr | None:
        return self.value.meta.get("limit")


class Poly(Term):
    """A sum of integer multiples of products of other terms."""

    summands: tuple[tuple[Monomial, int], ...]

    def bounds(self) -> Bounds:
        low: float = 0
        high: float = 0
        for monomial, coefficient in self.summands:
            least, most = (coefficient,) * 2
            for factor in monomial:
                ends = [a * b if a and b else 0 for a in (least, most) for b in bounds(factor)]
                least, most = min(ends), max(ends)  # type: ignore[assignment]
            low, high = low + least, high + most
        return low, high

    def __repr__(self) -> str:
        return " + ".join(
            "*".join(map(repr, monomial if count == 1 and monomial else (count, *monomial)))
            for monomial, count in self.summands
        )


class Quotient(Term):
    """Floor division by something positive."""

    dividend: Expr
    divisor: Expr

    def bounds(self) -> Bounds:
        ends = [
            a // b if math.isfinite(a + b) else a if math.isinf(a) else -(a < 0)
            for a in bounds(self.dividend)
            for b in (max(end, 1) for end in bounds(self.divisor))
        ]
        return min(ends), max(ends)

    def limit(self) -> Expr | None:
        outer = self.dividend.limit() if isinstance(self.dividend, Term) else None
        if outer is None or not isinstance(self.divisor, int):
            return None
        # Rounding each coefficient up is safe, as sizes are not negative.
        return polynomial({m: -(-count // self.divisor) for m, count in monomials(outer)})


class Remainder(Term):
    """What floor division leaves."""

    dividend: Expr
    divisor: Expr

    def bounds(self) -> Bounds:
        return 0, bounds(self.divisor)[1] - 1

    def limit(self) -> Expr:
        return self.divisor


class Maximum(Term):
    """The greater of two integers. The lesser is `-Maximum(-a, -b)`."""

    first: Expr
    second: Expr

    def bounds(self) -> Bounds:
        first, second = bounds(self.first), bounds(self.second)
        return max(first[0], second[0]), max(first[1], second[1])


class Wrap(Term):
    """An integer as `dtype` holds it, after any overflow."""

    operand: Expr
    dtype: ir.DataType

    def bounds(self) -> Bounds:
        return dtype_bounds(self.dtype)


class Accumulated(Wrap):
    """A sum or a product of `items` that may be too large for runtimes to agree on.

    onnxruntime reduces integers as doubles, and saturates. So this is `operand` only while small.
    """

    operand: Expr
    dtype: ir.DataType
    items: Index


class Position(Term):
    """An index as Gather takes it: a negative one counts from the end, a bad one raises."""

    operand: Expr
    size: Expr

    def bounds(self) -> Bounds:
        return 0, bounds(self.size)[1] - 1

    def limit(self) -> Expr:
        return self.size


class Select(Term):
    condition: Expr
    then: Expr
    otherwise: Expr

    def bounds(self) -> Bounds:
        then, otherwise = bounds(self.then), bounds(self.otherwise)
        return min(then[0], otherwise[0]), max(then[1], otherwise[1])


class Condition(Term):
    def bounds(self) -> Bounds:
        return 0, 1


class AtLeastZero(Condition):
    operand: Expr


class IsZero(Condition):
    operand: Expr


class Not(Condition):
    operand: Expr


class All(Condition):
    conditions: tuple[Term, ...]


class Apply(Term):
    """An operation on or from floats, named as in ONNX, whose result has `dtype`."""

    op: str
    dtype: ir.DataType
    operands: tuple[Expr, ...]

    def bounds(self) -> Bounds:
        return dtype_bounds(self.dtype)


class Sum(Term):
    """A sum of floats over all values of a variable."""

    over: Var
    body: Expr

    def free_variables(self) -> frozenset[Var]:
        return variables(self.body) - {self.over}


@dataclass(frozen=True)
class Table:
    """Rows that can be found by key. If a tensor holds them, `grid` is its shape."""

    row: Var
    keys: Index
    grid: Index | None
    reach: int | None = None  # the most rows that an unrolled search covers
    allows_repeats: bool = False  # whether the result is defined when rows share a key


class Found(Condition):
    """Whether some row of a table has this key."""

    table: Table
    query: Index


class Row(Term):
    """The row that was `Found`. Which one is undefined if its key is repeated."""

    table: Table
    query: Index

    def bounds(self) -> Bounds:
        return self.table.row.bounds()

    def limit(self) -> Expr:
        return self.table.row.extent


@dataclass(frozen=True)
class Selection:
    """The places along a flattened axis at which `keep` holds, as NonZero lists them."""

    place: Var
    keep: Expr
    graph: ir.Graph | None
    mask: Expr = field(compare=False)  # `keep`, before it was traced back to its sources
    count: Expr = field(compare=False)


class Kept(Term):
    """The place of a selection's entry number `rank`."""

    selection: Selection
    rank: Expr

    def bounds(self) -> Bounds:
        return self.selection.place.bounds()

    def limit(self) -> Expr:
        return self.selection.place.extent


class Rank(Term):
    """The entry number of a place that was kept."""

    selection: Selection
    place: Expr

    def bounds(self) -> Bounds:
        return 0, MAX_SIZE - 1

    def limit(self) -> Expr:
        return self.selection.count


class Unsorted(Term):
    """The place at which a permutation, such as an argsort, lists `row`."""

    order: ir.Value
    row: Expr

    def is_data(self) -> bool:
        return True

    def bounds(self) -> Bounds:
        return 0, MAX_SIZE - 1

    def limit(self) -> Expr | None:
        return self.order.meta.get("limit")


@functools.cache
def dtype_bounds(dtype: ir.DataType | None) -> Bounds:
    if dtype == ir.DataType.BOOL:
        return 0, 1
    if dtype is None or not dtype.is_integer():
        return UNBOUNDED
    low = -(2 ** (dtype.bitwidth - 1)) if dtype.is_signed() else 0
    return low, low + 2**dtype.bitwidth - 1


def bounds(expr: Expr) -> Bounds:
    return (expr.low, expr.high) if isinstance(expr, Term) else (expr, expr)


def fits(*exprs: Expr) -> bool:
    """Whether int64 holds each."""
    least, most = dtype_bounds(ir.DataType.INT64)
    return all(least <= low and high <= most for low, high in map(bounds, exprs))


def variables(*exprs: Expr) -> frozenset[Var]:
    return frozenset().union(*(expr.variables for expr in exprs if isinstance(expr, Term)))


def reads_data(*exprs: Expr) -> bool:
    """Whether anything but constants, sizes and variables goes in."""
    return any(isinstance(expr, Term) and expr.reads_data for expr in exprs)


def find(kind: type[T], *exprs: Expr) -> list[T]:
    """The distinct subterms of one kind, oldest first."""
    seen = {expr for expr in exprs if isinstance(expr, Term)}
    stack = list(seen)
    while stack:
        fresh = [child for child in stack.pop().children if child not in seen]
        seen.update(fresh)
        stack += fresh
    return sorted((term for term in seen if isinstance(term, kind)), key=_serial)


def monomials(expr: Expr) -> tuple[tuple[Monomial, int], ...]:
    """An integer expression as products and their coefficients. The constant's product is `()`."""
    if type(expr) is Poly:
        return expr.summands
    if type(expr) is int or not isinstance(expr, Term):
        return (((), int(expr)),) if expr else ()
    return (((expr,), 1),)


def polynomial(coefficients: dict[Monomial, int]) -> Expr:
    summands = [item for item in coefficients.items() if item[1]]
    if len(summands) > 1:
        summands.sort(key=lambda item: [factor.serial for factor in item[0]])
    elif not summands:
        return 0
    elif not summands[0][0]:
        return summands[0][1]
    elif len(summands[0][0]) == 1 == summands[0][1]:
        return summands[0][0][0]
    return Poly(tuple(summands))


def total(exprs: Iterable[Expr]) -> Expr:
    coefficients: dict[Monomial, int] = {}
    for expr in exprs:
        for monomial, coefficient in monomials(expr):
            coefficients[monomial] = coefficients.get(monomial, 0) + coefficient
    return polynomial(coefficients)


def product(exprs: Iterable[Expr]) -> Expr:
    result: Expr = 1
    for expr in exprs:
        result = result * expr
    return result
