"""Stepping in where PyTorch's tracer tests a size, or assumes something of one."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from companionforge_rewrite.pytorch.symbols import Expr, outcome_within

_ORDINARY = ValueRanges(2, 2**24 - 1)
# These only pass on their caller's test. The last is what `min` and `max` are during a trace.
_ASKING = ("bool_", "__bool__", "_tensor_min_max")


@contextlib.contextmanager
def answering(answer: Callable[[SymNode, FrameType], bool | None]) -> Iterator[None]:
    """`answer` gets each test and the frame that makes it. None leaves it to PyTorch."""
    guard = SymNode.guard_bool

    def guard_bool(node: SymNode, file: str, line: int) -> bool:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name in _ASKING and _is_torch(frame):
            frame = frame.f_back
        outcome = answer(node, frame) if node.expr.free_symbols else None
        return guard(node, file, line) if outcome is None else outcome

    with mock.patch.object(SymNode, "guard_bool", guard_bool):
        yield


def _is_torch(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == torch.__name__


@contextlib.contextmanager
def watching(note: Callable[[Expr, bool], None]) -> Iterator[None]:
    """`note` gets what PyTorch comes to assume, and whether it chose that or needs it."""
    log = ShapeEnv._log_guard

    def log_guard(env: ShapeEnv, kind: str, test: Expr, **kwargs: Any) -> None:
        log(env, kind, test, **kwargs)
        if not ("suppressed" in kind or _throughout(test, _ORDINARY) or _skips_a_short_cut(test)):
            note(test, kind == "eval")

    with mock.patch.object(ShapeEnv, "_log_guard", log_guard):
        yield


def general_paths() -> contextlib.AbstractContextManager[None]:
    """Have operators take the path that serves every size."""
    return answering(lambda node, _: general_outcome(node))


def general_outcome(node: SymNode) -> bool | None:
    """How an operator's test comes out on ordinary sizes.

    Operators have short cuts for no rows and for one. The path past those serves them too.
    """
    assert node.shape_env is not None
    test, ranges = node.expr, node.shape_env.var_to_range
    if not all(s in ranges and ranges[s].lower > -int_oo for s in test.free_symbols):
        return None  # it is no size
    certain = outcome_within(test, ranges)
    return _throughout(test, _ORDINARY) if certain is None else certain


def _throughout(test: Expr, span: Any) -> bool | None:
    if not all(symbol.is_integer for symbol in test.free_symbols):
        return None
    return outcome_within(test, dict.fromkeys(test.free_symbols, span))


def _skips_a_short_cut(test: Expr) -> bool:
    """Operators also have short cuts for sizes that happen to be equal, and a slice of one row."""
    if isinstance(test, sympy.GreaterThan):
        return isinstance(test.lhs, FloorDiv) and test.rhs == 2
    is_unequal = isinstance(test, sympy.Ne)
    return is_unequal and bool(test.rhs == 1 or (test.lhs - test.rhs).is_polynomial())
