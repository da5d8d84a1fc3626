"""Operators that work on each element alone."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import onnx_ir as ir

from companionforge_rewrite.analysis import algebra
from companionforge_rewrite.analysis.algebra import (
    FLOAT_OPS,
    apply,
    maximum,
    minimum,
    quotient,
    remainder,
    wrap,
)
from companionforge_rewrite.analysis.logic import (
    all_,
    any_,
    at_least_zero,
    choose,
    is_zero,
    never_negative,
    not_,
    select,
)
from companionforge_rewrite.analysis.operators.site import (
    INTERNAL_DOMAIN,
    Site,
    Tensor,
    UnknownError,
    describes,
)
from companionforge_rewrite.analysis.terms import Apply, Expr, Index, Select, Term

BOOL = ir.DataType.BOOL


def _truncating(divide: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
    return select(at_least_zero(a), divide(a, b), -divide(-a, b))


_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": algebra.multiply,
    "Neg": lambda a: -a,
    "Abs": lambda a: maximum(a, -a),
    "Sign": lambda a: select(at_least_zero(a - 1), 1, select(at_least_zero(a), 0, -1)),
    "Relu": lambda a: maximum(a, 0),
    "Max": lambda *operands: functools.reduce(maximum, operands),
    "Min": lambda *operands: functools.reduce(minimum, operands),
}
_DIVISIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "FloorDiv": quotient,
    "Mod": remainder,
    "Div": functools.partial(_truncating, quotient),
    "fmod": functools.partial(_truncating, remainder),
}
_TESTS: dict[str, Callable[..., Expr]] = {
    "Equal": lambda a, b: is_zero(a - b),
    "GreaterOrEqual": lambda a, b: at_least_zero(a - b),
    "Greater": lambda a, b: at_least_zero(a - b - 1),
    "LessOrEqual": lambda a, b: at_least_zero(b - a),
    "Less": lambda a, b: at_least_zero(b - a - 1),
    "And": lambda a, b: all_((a, b)),
    "Or": lambda a, b: any_((a, b)),
    "Xor": lambda a, b: not_(is_zero(a - b)),
    "Not": not_,
}


def is_exact(dtype: ir.DataType) -> bool:
    return dtype == BOOL or dtype.is_integer()


def is_divisor(expr: Expr) -> bool:
    """Whether it is positive wherever a division by it succeeds, as a number of rows is."""
    return never_negative(expr - 1) or (isinstance(expr, Term) and never_negative(expr))


def _map(site: Site, dtype: ir.DataType, formula: Callable[..., Expr | None] | None) -> Tensor:
    operands = site.operands()
    shape = site.broadcast([x.shape for x in operands])
    if formula is None:
        return Tensor(dtype, shape)
    return Tensor(
        dtype, shape, lambda index: formula(*(x.broadcast(index, shape) for x in operands))
    )


def _on_floats(site: Site) -> Tensor:
    op, dtype = site.node.op_type, site[0].dtype
    return _map(site, dtype, (lambda *args: apply(op, dtype, args)) if op in FLOAT_OPS else None)


@describes(*_ARITHMETIC, "Floor", "Log")
def _arithmetic(site: Site) -> Tensor:
    dtype = site[0].dtype
    if not dtype.is_integer():
        return _on_floats(site)
    return _map(site, dtype, lambda *args: wrap(_ARITHMETIC[site.node.op_type](*args), dtype))


@describes("Div", "Mod")
@describes("FloorDiv", domain=INTERNAL_DOMAIN)
def _division(site: Site) -> Tensor:
    if not site[0].dtype.is_integer():
        return _on_floats(site)
    divide = _DIVISIONS["fmod" if site.attribute("fmod") else site.node.op_type]

    def formula(dividend: Expr, divisor: Expr) -> Expr | None:
        divisor = site.facts.settle(divisor)
        return divide(dividend, divisor) if is_divisor(divisor) else None

    return _map(site, site[0].dtype, formula)


@describes(*_TESTS)
def _test(site: Site) -> Tensor:
    test, facts = _TESTS[site.node.op_type], site.facts
    if is_exact(site[0].dtype):
        return _map(site, BOOL, test)

    def on_floats(*operands: Expr) -> Expr | None:
        """Floats that stand for a mask, or that are integers compared with zero."""
        match [facts.floats_from_indices(operand) for operand in operands]:
            case [
                Select(condition, int() | float() as a, int() | float() as b),
                int() | float() as x,
            ] if not any(map(math.isnan, (a, b, x))):
                return choose(condition, *(test((arm > x) - (arm < x), 0) for arm in (a, b)))
            case [Apply("Cast", _, (Term() as integer,)), 0] if math.isfinite(integer.low):
                return test(integer, 0)
        return None

    return _map(site, BOOL, on_floats)


@describes("BitShift", "BitwiseAnd")
def _bits(site: Site) -> Tensor:
    dtype, direction = site[0].dtype, site.attribute("direction")

    def formula(x: Expr, amount: Expr) -> Expr | None:
        match site.facts.settle(amount), direction:
            case int(mask), None if mask > 0 and mask & (mask + 1) == 0:
                return remainder(x, mask + 1)
            case int(bits), "LEFT" | "RIGHT" if 0 <= bits < dtype.bitwidth:
                return wrap(x * 2**bits, dtype) if direction == "LEFT" else quotient(x, 2**bits)
        return None

    return _map(site, dtype, formula)


@describes("Where")
def _where(site: Site) -> Tensor:
    return _map(site, site[1].dtype, select)


@describes("Cast", "CastLike")
def _cast(site: Site) -> Tensor:
    x = site[0]
    target = site[1].dtype if site.node.op_type == "CastLike" else ir.DataType(site.attribute("to"))
    if not all(is_exact(dtype) or dtype.is_floating_point() for dtype in (x.dtype, target)):
        raise UnknownError

    def element(index: Index) -> Expr | None:
        if x.dtype == target or _widens(x.dtype, target):
            return x[index]
        if target == BOOL:
            return not_(is_zero(x[index])) if is_exact(x.dtype) else None
        if is_exact(x.dtype) and is_exact(target):
            size = site.facts.settle(x[index]) if site.facts.is_static(x.value) else 0
            is_axis = (
                target == ir.DataType.INT32 and isinstance(size, Term) and site.facts.owner(size)
            )
            return size if is_axis else wrap(x[index], target)  # no axis is too long for int32
        return apply("Cast", target, (x[index],)) if target.bitwidth >= 16 else None

    return Tensor(target, x.shape, element)


def _widens(source: ir.DataType, target: ir.DataType) -> bool:
    both_floats = source.is_floating_point() and target.is_floating_point()
    return both_floats and target.bitwidth >= 32 and target.bitwidth > source.bitwidth


@describes("Erf", "Exp", "Gelu", "LeakyRelu", "Sigmoid", "Softmax", "Sqrt", "Tanh")
def _opaque(site: Site) -> Tensor:
    """Common operators that onnx's own inference would cover too, but more slowly."""
    return Tensor(site[0].dtype, site[0].shape)
