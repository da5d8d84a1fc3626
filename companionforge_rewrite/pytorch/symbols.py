"""What one path through a module knows of the tracer's symbols, and how a file computes them."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.solve import try_solve
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from companionforge_rewrite.pytorch.readings import Readings, numbers_in

Expr = Any  # of sympy
Ranges = Mapping[Expr, Any]
SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool

_ORDINARY_COUNT = 1009  # a prime, so that no test of it comes out true by chance
_LONGEST = 2**40  # PyTorch's own bound on the rows that a mask keeps soon overflows int64


@torch.library.custom_op("companionforge::size", mutates_args=())
def size_of(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    """`tensor.shape[axis]`, which the tracer cannot replace by what it has assumed of it."""
    return torch.tensor(tensor.shape[axis])


size_of.register_fake(lambda tensor, axis: torch.empty((), dtype=torch.int64))


@contextlib.contextmanager
def sizes_from_zero() -> Iterator[None]:
    """PyTorch declares the sizes of inputs positive, so sympy would answer `n == 0` by itself."""
    make: Any = symbolic_shapes.make_symbol  # type: ignore[attr-defined]

    def make_symbol(*args: Any, positive: bool | None = None, **kwargs: Any) -> Expr:
        return make(*args, **kwargs, **({"nonnegative": True} if positive else {}))

    with mock.patch.object(symbolic_shapes, "make_symbol", make_symbol):
        yield


def outcome_within(test: Expr, ranges: Ranges) -> bool | None:
    """How a test comes out, if that is the same throughout `ranges`."""
    try:
        found = bound_sympy(test, {s: ranges[s] for s in test.free_symbols if s in ranges})
    except (AssertionError, KeyError, NotImplementedError, TypeError):  # PyTorch cannot bound it
        return None
    return bool(found.lower) if found.is_singleton() else None


class _Python(PythonReferenceAnalysis):
    """Works a formula out on numbers, or on traced ones. PyTorch's leaves these steps to sympy."""

    int_truediv = staticmethod(operator.truediv)
    trunc_to_int = staticmethod(lambda x, dtype: math.trunc(x))


@dataclass(frozen=True)
class _Source:
    """A scalar that holds a symbol's value, and where an eager run's `Readings` have it."""

    scalar: torch.Tensor
    call: Hashable
    slot: int
    is_size: bool


class Symbols:
    """The tracer is never told which way a test went: it would rewrite what came before, too."""

    def __init__(self) -> None:
        self._sources: dict[Expr, _Source] = {}
        self._ranges: dict[Expr, Any] = {}
        self._outcomes: dict[Expr, bool] = {}
        self._traced: dict[Expr, int] = {}  # the lengths of the inputs in this trace
        self.zeros: dict[Expr, Expr] = {}  # the sizes that are zero on this path

    def note(self, call: Hashable, result: Any, operand: Any = None) -> None:
        """Learn of the new symbols in the result of a call, whose first argument is `operand`."""
        for slot, (number, tensor, place) in enumerate(numbers_in(result)):
            found = number.node.expr.free_symbols if isinstance(number, SYMBOLIC) else set()
            if len(found) != 1 or found <= self._sources.keys():
                continue
            (symbol,) = found
            if number.node.expr not in (symbol, sympy.Eq(symbol, 1)):  # a boolean is the latter
                continue
            if tensor is not None:
                self._sources[symbol] = _Source(size_of(tensor, place), call, slot, True)
                self._ranges[symbol] = ValueRanges(0, int_oo)
                if symbolic_shapes.free_unbacked_symbols(number):
                    number.node.shape_env.constrain_symbol_range(symbol, 0, _LONGEST)
                else:
                    self._traced[symbol] = number.node.hint
            elif isinstance(operand, torch.Tensor) and _is_element(result, operand):
                wide = torch.int64 if symbol.is_integer else torch.float64
                scalar = operand.reshape(-1)[place].to(wide, copy=True)
                self._sources[symbol] = _Source(scalar, call, slot, False)

    def can_compute(self, test: Expr) -> bool:
        return bool(test.free_symbols <= self._sources.keys())

    def as_tensor(self, test: Expr) -> torch.Tensor:
        values = {s: self._sources[s].scalar.clone().item() for s in _in_order(test)}
        return torch.full((), sympy_interp(_Python, values, test), dtype=torch.bool)

    def outcome_on(self, test: Expr, readings: Readings | None) -> bool:
        with contextlib.suppress(ZeroDivisionError):  # that run never came here
            return bool(self.value_on(test, readings))
        return False

    def value_on(self, number: Expr, readings: Readings | None) -> Any:
        """What it was in an eager run. Where that has no reading, take a usual value."""
        values = {}
        for symbol in number.free_symbols:
            source = self._sources[symbol]
            read = readings.numbers.get(source.call, []) if readings else []
            usual = _ORDINARY_COUNT if source.is_size else 0
            value = read[source.slot] if source.slot < len(read) else usual
            values[symbol] = int(value) if symbol.is_integer else float(value)
        return sympy_interp(_Python, values, number)

    def known(self, test: Expr) -> bool | None:
        """How a test must come out, after those that this path has made."""
        return self._outcomes.get(test, outcome_within(test, self._ranges))

    def only_value(self, number: Expr) -> int | None:
        """What a number must be on this path."""
        sizes = {s: found.lower for s, found in self._ranges.items() if found.is_singleton()}
        return _integer(number, sizes)

    def may_be_negative(self, size: Expr) -> bool:
        """Whether it is below zero where the sizes that it is made of are zero."""
        return (self.on_no_rows(size) or 0) < 0

    def on_no_rows(self, number: Expr) -> int | None:
        """Its value where all sizes are zero, if that gives it one."""
        return _integer(number, dict.fromkeys(self._ranges, sympy.S.Zero))

    def is_count(self, number: Expr) -> bool:
        """Whether it changes with every row."""
        return bool(number.is_polynomial() and number.free_symbols & self._ranges.keys())

    def fixes_an_input(self, test: Expr) -> bool:
        return isinstance(test, sympy.Eq) and test.lhs in self._traced and test.rhs.is_Integer

    def empties(self, test: Expr) -> bool:
        """Whether some size is zero if `test` holds."""
        return any(found.upper == 0 for found in self._narrowed(test).values())

    def lengths_for(self, test: Expr) -> dict[int, int]:
        """Lengths of the inputs that lead here and pass `test`, by their place among all axes."""
        tests = [test, *(each for each, outcome in self._outcomes.items() if outcome)]
        tests = [each for each in tests if each.free_symbols <= self._traced.keys()]
        numbers = [*(abs(int(n)) for n in test.atoms(sympy.Integer)), *self._traced.values()]
        near = [n * times + step for times in (1, 2) for n in numbers for step in (0, 1, -1)]
        changes = ({s: n} for s in _in_order(test) if s in self._traced for n in near if n > 1)
        for lengths in (self._traced | change for change in changes):
            if all(sympy_interp(_Python, lengths, each) for each in tests):
                break
        else:
            lengths = self._traced
        return {self._sources[symbol].slot: length for symbol, length in lengths.items()}

    def assume(self, test: Expr, outcome: bool = True) -> None:
        self._outcomes[test] = outcome
        if not all(symbol.is_integer for symbol in test.free_symbols):
            return  # NaN fails both a test and its opposite
        test = test if outcome else sympy.Not(test)
        self._outcomes |= {test: True, sympy.Not(test): False}
        self._ranges |= self._narrowed(test)
        self.zeros = {s: sympy.S.Zero for s, found in self._ranges.items() if found.upper == 0}

    def _narrowed(self, test: Expr) -> dict[Expr, Any]:
        """The range of a size, where `test` compares it with a number."""
        if len(test.free_symbols) != 1 or not test.free_symbols <= self._ranges.keys():
            return {}
        (symbol,) = test.free_symbols
        lower, upper = self._ranges[symbol].lower, self._ranges[symbol].upper
        if (solved := try_solve(test, symbol)) is None or not solved[1].is_Rational:
            return {}
        relation, number = solved[0].rel_op, solved[1]
        above, below = sympy.floor(number) + 1, sympy.ceiling(number) - 1
        least = {">": above, ">=": below + 1, "==": below + 1, "!=": lower + int(number == lower)}
        most = {"<": below, "<=": above - 1, "==": above - 1}
        lower = max(lower, least.get(relation, lower))
        upper = min(upper, most.get(relation, upper))
        return {symbol: ValueRanges(lower, upper)} if lower <= upper else {}


def _integer(number: Expr, values: Mapping[Expr, Expr]) -> int | None:
    try:
        value = number.xreplace(values)
    except ZeroDivisionError:
        return None
    return int(value) if value.is_Integer else None


def _is_element(result: Any, operand: torch.Tensor) -> bool:
    """Whether `result` is what `item` or `tolist` gives."""
    return isinstance(result, list) or (isinstance(result, SYMBOLIC) and operand.numel() == 1)


def _in_order(test: Expr) -> list[Expr]:
    return sorted(test.free_symbols, key=str)
