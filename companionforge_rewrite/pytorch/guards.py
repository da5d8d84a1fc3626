"""Stepping in where PyTorch's tracer tests a size, or assumes something of one."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from companionforge_rewrite.pytorch import open_sizes
from companionforge_rewrite.pytorch.symbols import Expr, outcome_within

_ORDINARY = ValueRanges(2, 2**24 - 1)
# These only pass on what their caller does with a number. The last two have the builtins.
_RELAYS = ("torch", SymNode.__module__, "torch._export.non_strict_utils", open_sizes.__name__)


def answering(method: str, answer: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Step in at a method of the tracer's numbers, such as `guard_bool`.

    `answer` gets the frame that asks, and the operands. None leaves it to PyTorch.
    """
    original = getattr(SymNode, method)

    def replacement(*args: Any) -> Any:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") in _RELAYS:
            frame = frame.f_back
        nodes = [node for node in args if isinstance(node, SymNode)]
        found = answer(frame, *nodes) if nodes[-1].expr.free_symbols else None
        return original(*args) if found is None else found

    return mock.patch.object(SymNode, method, replacement)


@contextlib.contextmanager
def watching(note: Callable[[Expr, bool], None]) -> Iterator[None]:
    """`note` gets what PyTorch comes to assume, and whether it chose that or needs it."""
    log = ShapeEnv._log_guard

    def log_guard(env: ShapeEnv, kind: str, test: Expr, **kwargs: Any) -> None:
        log(env, kind, test, **kwargs)
        if "suppressed" not in kind and not _skips_a_short_cut(test):
            note(test, kind == "eval")

    with mock.patch.object(ShapeEnv, "_log_guard", log_guard):
        yield


def general_paths() -> contextlib.AbstractContextManager[None]:
    """Have operators take the path that serves every size."""
    return answering("guard_bool", lambda _, node: general_outcome(node))


def general_outcome(node: SymNode) -> bool | None:
    """How an operator's test comes out on ordinary sizes.

    Operators have short cuts for no rows and for one. The path past those serves them too.
    """
    assert node.shape_env is not None
    test, ranges = node.expr, node.shape_env.var_to_range
    if not all(s in ranges and _is_a_size(ranges[s]) for s in test.free_symbols):
        return None
    certain = outcome_within(test, ranges)
    return _throughout(test, _ORDINARY) if certain is None else certain


def _is_a_size(span: Any) -> bool:
    """A value has no lower bound, and a boolean is 0 or 1."""
    return bool(span.lower > -int_oo and span.upper > 1)


def _throughout(test: Expr, span: Any) -> bool | None:
    if not all(symbol.is_integer for symbol in test.free_symbols):
        return None
    return outcome_within(test, dict.fromkeys(test.free_symbols, span))


def _skips_a_short_cut(test: Expr) -> bool:
    """Operators also have short cuts for sizes that happen to be equal, and a slice of one row."""
    if isinstance(test, sympy.Eq):
        return False  # it fixes a number, as `x[:2].unbind()` does
    if _throughout(test, _ORDINARY):
        return True
    if isinstance(test, sympy.GreaterThan):
        return isinstance(test.lhs, FloorDiv) and test.rhs == 2
    is_unequal = isinstance(test, sympy.Ne)
    return is_unequal and bool(test.rhs == 1 or (test.lhs - test.rhs).is_polynomial())
