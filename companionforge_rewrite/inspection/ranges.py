"""How large an integer of the graph may be: interval arithmetic over formulas."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from companionforge_rewrite.analysis import Facts
from companionforge_rewrite.analysis import terms as t
from companionforge_rewrite.analysis.operators.sorts import COUNTS, unique_behind
from companionforge_rewrite.analysis.terms import Expr, Term
from companionforge_rewrite.analysis.transform import load
from companionforge_rewrite.inspection.survey import is_standard

HUGE = 2**63  # a bound past this is no bound
_ANYTHING = math.nan  # like any float, it has no range
_SUMS = ("CumSum", "ReduceSum")
_PICKS = ("Cast", "ReduceMax", "ReduceMin")  # each result is one of the elements


class Range(NamedTuple):
    """The least and the most that a number can be, and what the estimate takes it for."""

    low: float
    guess: int
    high: float

    @classmethod
    def of(cls, low: float, guess: float, high: float) -> Range:
        low = -math.inf if low <= -HUGE else min(low, HUGE)
        high = math.inf if high >= HUGE else max(high, -HUGE)
        return cls(low, int(min(max(guess, low, -HUGE), high, HUGE)), high)

    @classmethod
    def exactly(cls, number: int) -> Range:
        return cls.of(number, number, number)

    def divided(self, divisor: Range) -> Range:
        """Floor division by something positive."""
        ends = [
            a if math.isinf(a) else -(a < 0) if math.isinf(b) else a // max(b, 1)
            for a in self[::2]
            for b in divisor[::2]
        ]
        return Range.of(min(ends), self.guess // max(divisor.guess, 1), max(ends))


UNKNOWN_SIZE = Range(0, 1, math.inf)


def total(parts: Sequence[Range]) -> Range:
    return Range.of(*map(sum, zip(Range(0, 0, 0), *parts, strict=True)))


def product(parts: Iterable[Range]) -> Range:
    result = Range(1, 1, 1)
    for part in parts:
        ends = [a * b if a and b else 0 for a in result[::2] for b in part[::2]]
        result = Range.of(min(ends), result.guess * part.guess, max(ends))
    return result


def greatest(parts: Iterable[Range]) -> Range:
    return Range.of(*map(max, zip(*parts, strict=True)))


class Ranges:
    """`known` starts with the sizes, and gains each formula that is asked for."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self.known: dict[Expr, Range] = {}
        self.counts: dict[ir.Value, Range] = {}  # the size outputs of our ops

    def of(self, expr: Expr) -> Range:
        pending = [expr] if isinstance(expr, Term) else []
        while pending:
            term = pending.pop()
            if term in self.known:
                continue
            parts = self._parts(term)
            if missing := [p for p in parts if isinstance(p, Term) and p not in self.known]:
                pending += [term, *missing]
            else:
                self.known[term] = self._combine(term, [self._lookup(part) for part in parts])
        return self._lookup(expr)

    def count(self, value: ir.Value) -> Range:
        """The number of elements."""
        shape = self._facts.shape(value)
        return UNKNOWN_SIZE if shape is None else product(map(self.size, shape))

    def size(self, length: Expr) -> Range:
        return greatest((self.of(length), Range(0, 0, 0)))

    def element(self, value: ir.Value) -> Range:
        return self.of(self._any_element(value))

    def _any_element(self, value: ir.Value) -> Expr:
        axes = self._facts.axes(value)
        return _ANYTHING if axes is None else t.Load(value, axes)

    def _lookup(self, expr: Expr) -> Range:
        if isinstance(expr, Term):
            return self.known[expr]
        return Range.exactly(expr) if isinstance(expr, int) else Range(-math.inf, 0, math.inf)

    def _parts(self, term: Term) -> Sequence[Expr]:
        """The formulas from whose ranges that of a term follows."""
        resolve = self._facts.sizes.resolve
        match term:
            case t.Size() if resolve(term) is not term:
                return [resolve(term)]
            case t.Poly(summands):
                return [factor for factors, _ in summands for factor in factors]
            case t.Quotient() | t.Maximum():
                return term.args
            case t.Broadcast(sizes):
                return sizes
            case t.Wrap(operand, _) | t.Apply("Cast", _, (operand,)):
                return [operand]
            case t.Select(_, then, otherwise):
                return [then, otherwise]
            case t.Load() if term.limit() is None:
                return self._sources(term)
        limit = term.limit()
        return [] if limit is None else [resolve(limit)]

    def _sources(self, element: t.Load) -> list[Expr]:
        """One step back. All the elements at indices that vary share one range, and its cost."""
        value, node = element.value, element.value.producer()
        is_fixed = all(isinstance(digit, int) for digit in element.index)
        if value.const_value is not None:
            number = load(value, element.index)
            return [] if isinstance(number, Term) else [number]
        if node is None or value.dtype == ir.DataType.BOOL:
            return []
        if not is_fixed and (every := self._any_element(value)) is not element:
            return [every]
        if (found := self._facts.definition(element)) is not None:
            return [found]
        source = node.inputs[0] if is_standard(node, *_SUMS, *_PICKS) else None
        if source is None:
            return []
        terms = [self._summed(node, source)] if is_standard(node, *_SUMS) else []
        return [self._any_element(source), *terms]

    def _summed(self, node: ir.Node, source: ir.Value) -> Expr:
        """The most elements that go into one sum."""
        before, after = self._facts.shape(source), self._facts.shape(node.outputs[0])
        if before is None:
            return _ANYTHING
        summed = list(before)
        for size in after or () if node.op_type == "ReduceSum" else ():
            if size in summed:
                summed.remove(size)
        return t.product(summed)

    def _combine(self, term: Term, parts: list[Range]) -> Range:
        match term, parts:
            case t.Size(), _:
                return parts[0] if parts else UNKNOWN_SIZE
            case t.Poly(summands), _:
                return total(
                    [
                        product([Range.exactly(count), *map(self._lookup, factors)])
                        for factors, count in summands
                    ]
                )
            case t.Quotient(), [dividend, divisor]:
                return dividend.divided(divisor)
            case t.Maximum() | t.Broadcast(), _:
                return greatest(parts)
            case t.Select(), [then, otherwise]:
                return greatest(parts)._replace(low=min(then.low, otherwise.low))
            case t.Wrap() | t.Apply(), [operand]:
                return operand  # a size that has overflowed is of no use to the model either
            case t.Load(value, _), _ if value in self.counts:
                return self.counts[value]
            case t.Load(), [element, count]:
                return product((count._replace(low=0), element))
            case t.Load(), [part] if term.limit() is None:
                return part
            case t.Load(value, _), [limit] if unique_behind(term, COUNTS):
                mean = (limit.guess - 1) // max(self.count(value).guess, 1)
                return Range.of(1, mean, limit.high - 1)
        if parts:
            return Range.of(0, parts[0].guess - 1, max(parts[0].high - 1, 0))
        # The ends of a wide dtype say nothing of a size.
        low = term.low if term.low > -t.MAX_SIZE // 2 else -math.inf
        high = term.high if term.high < t.MAX_SIZE // 2 else math.inf
        return Range.of(low, high if high < math.inf else 0, high)
