"""The decisions that Python takes in one trace."""

from __future__ import annotations

import contextlib
import enum
import functools
import linecache
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from companionforge_rewrite.errors import ExportError
from companionforge_rewrite.pytorch import callers, catching, guards
from companionforge_rewrite.pytorch.assumptions import Assumptions
from companionforge_rewrite.pytorch.readings import Calls, Readings
from companionforge_rewrite.pytorch.substitutes import PREDICATES, SUBSTITUTES, is_substitute
from companionforge_rewrite.pytorch.symbols import Expr, Symbols

MAX_DECISIONS = 256  # on one path, as a loop on a tensor's value may never end in a trace
_ONLY_RAISES = re.compile(r"\s*assert\b|.*:\s*raise\b")
_SHORT_CIRCUITS = re.compile(r"\b(and|or)\b")
_SQUEEZES = (torch.squeeze, torch.Tensor.squeeze, torch.Tensor.squeeze_)
_SIZES = (torch.Tensor.shape.__get__, torch.Tensor.size, torch.Tensor.numel, torch.numel)  # type: ignore[attr-defined]


class Need(enum.IntEnum):
    """Why a path is wanted, the most pressing first."""

    EXAMPLE = 0
    EMPTY_FRAME = 1
    NO_ROWS = 2
    OTHER = 3


@dataclass(frozen=True)
class Decision:
    """A test in the module's own code. The other fields are about its other outcome."""

    place: str
    outcome: bool
    need: Need
    raises: bool
    lengths: dict[int, int]  # to trace with, as `Symbols.lengths_for` gives them


class Decisions(TorchFunctionMode):
    """Steers a trace: first by `forced` outcomes, and then along the path of some example.

    Where none leads, it follows a run on an `empty` frame, for as long as that does.
    `conditions` has a boolean scalar for each of the decisions `taken`.
    """

    def __init__(
        self, examples: Sequence[Readings], empty: Readings | None, forced: Sequence[bool]
    ) -> None:
        super().__init__()
        self._empty, self._follows_empty = empty, empty is not None
        self._first, self._on_path, self._forced = examples[0], list(examples), forced
        self._calls, self._symbols, self._is_busy = Calls(), Symbols(), False
        self._untraced = ""
        self.taken: list[Decision] = []
        self.conditions: list[torch.Tensor] = []
        self.assumptions = Assumptions(self._symbols, self._busy, may_fix=bool(forced))

    @contextlib.contextmanager
    def steering(self, inputs: list[torch.Tensor]) -> Iterator[None]:
        self._symbols.note(None, inputs)
        answers: dict[str, Callable[..., Any]] = {
            "guard_bool": self._test,
            "guard_int": self._fix,
            "eq": functools.partial(self._compare, True),
            "ne": functools.partial(self._compare, False),
            **dict.fromkeys(("int_truediv", "float_truediv", "int_floordiv", "mod"), self._divide),
        }
        with contextlib.ExitStack() as stack:
            for method, answer in answers.items():
                stack.enter_context(guards.answering(method, answer))
            with guards.watching(self._note_guard), self:
                yield
        if self._untraced:
            raise ExportError(
                f"the call at {self._untraced} fails only in a trace, and the module catches that: "
                "the file would always take the handler's path"
            )
        self.assumptions.require_guards(self._on_path)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._is_busy:
            return func(*args, **kwargs or {})
        call = self._calls.next(func)
        if self._symbols.zeros:
            args, kwargs = pytree.tree_map(self._without_rows, (args, kwargs))
        if func is torch._assert_async:
            self.assumptions.require_assertion(*args)
            return None
        if func in _SQUEEZES and args:
            args = self._to_squeeze(*args, **kwargs or {}), *args[1:]
        if catching.may_be_caught():
            self._raise_on_no_rows(func, args, kwargs or {})
        if func is torch.Tensor.__index__ and (number := self._index(call, *args)) is not None:
            return number
        predicate = PREDICATES.get(func)
        operand: Any = predicate(*args, **kwargs or {}) if predicate else args[0] if args else None
        func = SUBSTITUTES.get(func, func)
        try:
            result = operand.item() if predicate else func(*args, **kwargs or {})
        except Exception as error:
            if any(call in run.numbers for run in self._on_path) and catching.may_be_caught():
                self._untraced = f"{callers.place(callers.caller())} ({type(error).__name__})"
            raise
        with self._busy():
            self._symbols.note(call, result, operand)
        if func in _SIZES:
            self.assumptions.note_sizes(result)
        self.assumptions.require_guards(self._on_path)
        if predicate and isinstance(result, torch.SymBool):
            return self._decide(result.node.expr, callers.caller())
        return result

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        """Our own calls are not the module's."""
        was_busy, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = was_busy

    def _without_rows(self, x: Any) -> Any:
        """Put in the sizes that are known to be zero, so that work on no rows folds away."""
        if isinstance(x, torch.SymInt):
            value = x.node.expr.xreplace(self._symbols.zeros)
            return int(value) if value.is_Integer else x
        if not isinstance(x, torch.Tensor) or all(type(size) is int for size in x.shape):
            return x
        shape = [self._without_rows(size) for size in x.shape]
        is_empty = any(type(size) is int and size == 0 for size in shape)
        return torch.zeros(shape, dtype=x.dtype, device=x.device) if is_empty else x

    def _raise_on_no_rows(self, func: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if callers.is_library(frame := callers.caller()):
            return
        if error := catching.error_on_no_rows(func, args, kwargs):
            sizes = [size for size in args[0].shape if isinstance(size, torch.SymInt)]
            if all(self._decide(sympy.Eq(size.node.expr, 0), frame) for size in sizes):
                raise error

    def _index(self, call: Hashable, scalar: torch.Tensor) -> int | None:
        number = scalar.item()
        with self._busy():
            self._symbols.note(call, number, scalar)
        is_open = isinstance(number, torch.SymInt)
        return self._fix(callers.caller(), number.node) if is_open else None  # type: ignore[union-attr]

    def _divide(self, frame: FrameType, _: SymNode, divisor: SymNode) -> None:
        is_tried = not callers.is_library(frame) and catching.may_be_caught()
        if is_tried and self._decide(sympy.Eq(divisor.expr, 0), frame):
            raise ZeroDivisionError("division by zero")

    def _compare(self, is_eq: bool, frame: FrameType, x: SymNode, other: SymNode) -> SymNode | None:
        """`x != x` finds NaN, and sympy would answer it by itself."""
        if callers.is_library(frame) or not x.is_float() or x.expr != other.expr:
            return None
        return x.wrap_bool(self._decide((x.expr > 0) | (x.expr < 1), frame) == is_eq)

    def _fix(self, frame: FrameType, node: SymNode) -> int | None:
        """Python needs a number, as for `range`. It is an example's, 1, or that on no rows."""
        symbols, number = self._symbols, node.expr
        if callers.is_library(frame) or not symbols.can_compute(number):
            return None
        if (known := symbols.only_value(number)) is not None or symbols.is_count(number):
            return known
        if self._on_path:
            values = [symbols.value_on(number, run) for run in self._on_path]
            values += [1, symbols.on_no_rows(number)]
        else:
            values = [symbols.value_on(number, self._first) if node.hint is None else node.hint]
        tests = {int(value): sympy.Eq(number, int(value)) for value in values if value is not None}
        possible = [value for value, test in tests.items() if symbols.known(test) is not False]
        taken = (n for n in possible if self._decide(tests[n], frame, must=n == possible[-1]))
        return next(taken, None)

    def _test(self, frame: FrameType, node: SymNode) -> bool | None:
        test, frame = node.expr, callers.caller() if is_substitute(frame) else frame
        if not callers.is_library(frame):
            return self._decide(test, frame)
        if (general := guards.general_outcome(node)) is not None:
            return general
        if (known := self._symbols.known(test)) is not None:
            return known
        if self._is_busy or node.hint is not None or not self._symbols.can_compute(test):
            return None
        outcome = self._outcome(test)
        self._note_guard(_holding(test, outcome))
        return outcome

    def _outcome(self, test: Expr) -> bool:
        return self._symbols.outcome_on(test, self._on_path[0] if self._on_path else self._first)

    def _decide(self, test: Expr, frame: FrameType, *, must: bool = False) -> bool:
        """A test that `must` hold has no other path."""
        symbols, place, number = self._symbols, callers.place(frame), len(self.taken)
        if (known := symbols.known(test)) is not None:
            return known
        if not symbols.can_compute(test):
            raise ExportError(f"the test at {place} is on a number that a file cannot compute")
        if number == MAX_DECISIONS:
            raise ExportError(f"the test at {place} follows {number} others on sizes or values")
        on_empty = symbols.outcome_on(test, self._empty) if self._empty else None
        if number < len(self._forced):
            outcome = self._forced[number]
        elif self._follows_empty and not self._on_path:
            outcome = must or bool(on_empty)
        else:
            outcome = must or self._outcome(test)
        staying = [run for run in self._on_path if symbols.outcome_on(test, run) == outcome]
        other, need = _holding(test, not outcome), Need.OTHER
        if len(staying) < len(self._on_path):
            need = Need.EXAMPLE
        elif self._follows_empty and on_empty != outcome:
            need = Need.EMPTY_FRAME
        elif on_empty == (not symbols.outcome_on(test, self._first)) or symbols.empties(other):
            need = Need.NO_ROWS
        raises = must or _only_raises(frame)
        self.taken.append(Decision(place, outcome, need, raises, symbols.lengths_for(other)))
        with self._busy():
            self.conditions.append(symbols.as_tensor(test))
        self._on_path, self._follows_empty = staying, self._follows_empty and on_empty == outcome
        symbols.assume(test, outcome)
        return outcome

    def _note_guard(self, test: Expr, *_: bool) -> None:
        if not self._is_busy:
            self.assumptions.note_guard(test)

    def _to_squeeze(self, x: torch.Tensor, dim: Any = None, *others: int) -> torch.Tensor:
        """The rank of the result depends on whether an axis has length 1, as in `x[:1]`."""
        axes = range(x.ndim) if dim is None else pytree.tree_leaves((dim, others))
        for axis in axes if x.ndim else ():
            size, frame = x.shape[axis], callers.caller()
            if not isinstance(size, torch.SymInt) or not self._symbols.can_compute(size.node.expr):
                continue
            is_one = sympy.Eq(size.node.expr, 1)
            if self._outcome(is_one) and self._decide(is_one, frame):
                x = x.select(axis, 0).unsqueeze(axis)
            else:
                requirement = f"squeeze at {callers.place(frame)} keeps the rows' axis"
                self.assumptions.require_sizes(sympy.Not(is_one), requirement)
        return x


def _holding(test: Expr, outcome: bool) -> Expr:
    return test if outcome else sympy.Not(test)


def _only_raises(frame: FrameType) -> bool:
    """Whether a line just validates. This only saves tracing up to the error."""
    lines = linecache.getlines(frame.f_code.co_filename)[frame.f_lineno - 1 :][:2]
    raises = _ONLY_RAISES.match("".join(lines)) and not _SHORT_CIRCUITS.search(lines[0])
    return bool(raises) and not catching.may_be_caught()
