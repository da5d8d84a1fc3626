"""The decisions that Python takes in one trace, and what else that trace assumes."""

from __future__ import annotations

import contextlib
import linecache
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from companionforge_rewrite.analysis.terms import MAX_SIZE
from companionforge_rewrite.errors import ExportError
from companionforge_rewrite.pytorch import callers
from companionforge_rewrite.pytorch.readings import Calls, Readings
from companionforge_rewrite.pytorch.symbols import Expr, Symbols, outcome_within

MAX_DECISIONS = 256  # on one path, as a loop on a tensor's value may never end in a trace
_ONLY_RAISES = re.compile(r"\s*assert\b|.*:\s*raise\b")
_SHORT_CIRCUITS = re.compile(r"\b(and|or)\b")
_TRUTH = (torch.Tensor.__bool__, torch.Tensor.is_nonzero, torch.is_nonzero)
_SQUEEZES = (torch.squeeze, torch.Tensor.squeeze, torch.Tensor.squeeze_)


@dataclass(frozen=True)
class Decision:
    """A test in the module's own code. The other fields are about its other outcome."""

    place: str
    outcome: bool
    is_in_example: bool
    is_for_no_rows: bool
    raises: bool
    lengths: dict[int, int]  # to trace with, as `Symbols.lengths_for` gives them


class Decisions(TorchFunctionMode):
    """Steers a trace: first by `forced` outcomes, and then along the path of some example.

    `conditions` has a boolean scalar for each of the decisions `taken`, and `assumed` one for each
    assumption, under words that complete "requires that".
    """

    def __init__(self, examples: Sequence[Readings], forced: Sequence[bool]) -> None:
        super().__init__()
        self._first, self._on_path, self._forced = examples[0], list(examples), forced
        self._calls, self._symbols, self._is_busy = Calls(), Symbols(), False
        self._guards: list[tuple[Expr, str]] = []
        self.taken: list[Decision] = []
        self.conditions: list[torch.Tensor] = []
        self.assumed: dict[str, torch.Tensor] = {}

    @contextlib.contextmanager
    def steering(self, inputs: list[torch.Tensor]) -> Iterator[None]:
        self._symbols.note(None, inputs)
        log = ShapeEnv._log_guard

        def log_guard(env: ShapeEnv, kind: str, test: Expr, **kwargs: Any) -> None:
            log(env, kind, test, **kwargs)
            is_general = _general_outcome(test, env) or _is_inequality(test)
            if not (is_general or self._is_busy or "suppressed" in kind):
                self._note_guard(test)

        with _answering(self._answer), mock.patch.object(ShapeEnv, "_log_guard", log_guard), self:
            yield
        self._require_guards()

    def tie(self, first: Any, second: Any, requirement: str) -> None:
        """Make two sizes one."""
        with self._busy():
            is_equal = first == second
            self._require(requirement, self._symbols.as_tensor(is_equal.node.expr))
            torch._check(is_equal)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._is_busy:
            return func(*args, **kwargs or {})
        call = self._calls.next(func)
        if self._symbols.zeros:
            args, kwargs = pytree.tree_map(self._without_rows, (args, kwargs))
        if func is torch._assert_async:
            self._note_assertion(*args)
            return None
        if func in _SQUEEZES:
            self._note_squeeze(*args, **kwargs or {})
        operand: Any = args[0].bool() if func in _TRUTH else args[0] if args else None
        result = operand.item() if func in _TRUTH else func(*args, **kwargs or {})
        with self._busy():
            self._symbols.note(call, result, operand)
        self._require_guards()
        if func in _TRUTH and isinstance(result, torch.SymBool):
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

    def _answer(self, node: SymNode, frame: FrameType) -> bool | None:
        test, env = node.expr, node.shape_env
        assert env is not None
        if not callers.is_library(frame):
            return self._decide(test, frame)
        if (general := _general_outcome(test, env)) is not None:
            return general
        if (known := self._symbols.known(test)) is not None:
            return known
        if self._is_busy or node.hint is not None or not self._symbols.can_compute(test):
            return None
        outcome = self._outcome(test)
        env.guard_or_defer_runtime_assert(_holding(test, outcome), "as in the example")
        return outcome

    def _outcome(self, test: Expr) -> bool:
        return self._symbols.outcome_on(test, self._on_path[0] if self._on_path else self._first)

    def _decide(self, test: Expr, frame: FrameType) -> bool:
        symbols, place, number = self._symbols, callers.place(frame), len(self.taken)
        if (known := symbols.known(test)) is not None:
            return known
        if not symbols.can_compute(test):
            raise ExportError(f"the test at {place} is on a number that a file cannot compute")
        if number == MAX_DECISIONS:
            raise ExportError(f"the test at {place} follows {number} others on sizes or values")
        outcome = self._forced[number] if number < len(self._forced) else self._outcome(test)
        staying = [run for run in self._on_path if symbols.outcome_on(test, run) == outcome]
        other, is_left = _holding(test, not outcome), len(staying) < len(self._on_path)
        facts = symbols.empties(other), _only_raises(frame), symbols.lengths_for(other)
        self.taken.append(Decision(place, outcome, is_left, *facts))
        with self._busy():
            self.conditions.append(symbols.as_tensor(test))
        self._on_path = staying
        symbols.assume(_holding(test, outcome))
        return outcome

    def _note_guard(self, test: Expr) -> None:
        """An operator has assumed something of its sizes, or Python has fixed one."""
        if not callers.is_sparse_layer(frame := callers.caller()):
            self._guards.append((test, callers.place(frame)))

    def _require_guards(self) -> None:
        """This adds nodes, which it cannot do while an operator is being traced."""
        for test, place in self._guards:
            # The tracer takes sizes that broadcast to be equal. If an example's are not, the check
            # of the file shows whether that matters.
            if self._symbols.can_compute(test) and all(
                self._symbols.outcome_on(test, run) for run in self._on_path
            ):
                self._require_sizes(test, f"the sizes at {place} fit as they do in the example")
        self._guards.clear()

    def _note_squeeze(self, input: torch.Tensor, dim: Any = None, *others: int) -> None:
        """The rank of the result depends on whether an axis has length 1."""
        axes = range(input.ndim) if dim is None else pytree.tree_leaves((dim, others))
        for size in (input.shape[axis] for axis in axes if input.ndim):
            if isinstance(size, torch.SymInt) and self._symbols.can_compute(size.node.expr):
                requirement = f"squeeze at {callers.place(callers.caller())} keeps the rows' axis"
                self._require_sizes(sympy.Ne(size.node.expr, 1), requirement)

    def _note_assertion(self, holds: torch.Tensor, message: str = "") -> None:
        frame = callers.caller()
        if not callers.is_sparse_layer(frame):
            message = f"the assertion at {callers.place(frame)} holds"
        self._require(message, holds.bool().reshape(()))

    def _require_sizes(self, test: Expr, requirement: str) -> None:
        if not self._symbols.known(test):
            with self._busy():
                self._require(requirement, self._symbols.as_tensor(test))
            self._symbols.assume(test)

    def _require(self, requirement: str, holds: torch.Tensor) -> None:
        with self._busy():
            earlier = self.assumed.get(requirement)
            self.assumed[requirement] = holds if earlier is None else earlier & holds


def general_paths() -> contextlib.AbstractContextManager[None]:
    """Have PyTorch's operators take the path that serves every size."""
    return _answering(lambda node, _: _general_outcome(node.expr, node.shape_env))


@contextlib.contextmanager
def _answering(answer: Callable[[SymNode, FrameType], bool | None]) -> Iterator[None]:
    """`answer` gets each test and the frame that makes it. None leaves it to PyTorch."""
    guard = SymNode.guard_bool
    asking = {f.__code__ for f in (SymNode.bool_, torch.SymBool.__bool__, torch.SymInt.__bool__)}

    def guard_bool(node: SymNode, file: str, line: int) -> bool:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code in asking:
            frame = frame.f_back
        outcome = answer(node, frame) if node.expr.free_symbols else None
        return guard(node, file, line) if outcome is None else outcome

    with mock.patch.object(SymNode, "guard_bool", guard_bool):
        yield


def _general_outcome(test: Expr, env: Any) -> bool | None:
    """How an operator's test comes out on ordinary sizes.

    Operators have short cuts for no rows, one row and sizes that happen to be equal. The path past
    those serves them too, so it needs no check.
    """
    known = {symbol: env.var_to_range.get(symbol) for symbol in test.free_symbols}
    if not all(s.is_integer and span and span.lower > -int_oo for s, span in known.items()):
        return None
    if (certain := outcome_within(test, known)) is not None:
        return certain
    return outcome_within(test, dict.fromkeys(known, ValueRanges(2, MAX_SIZE)))


def _is_inequality(test: Expr) -> bool:
    return isinstance(test, sympy.Ne) and bool((test.lhs - test.rhs).is_polynomial())


def _holding(test: Expr, outcome: bool) -> Expr:
    return test if outcome else sympy.Not(test)


def _only_raises(frame: FrameType) -> bool:
    """Whether a line just validates. This only saves tracing up to the error."""
    lines = linecache.getlines(frame.f_code.co_filename)[frame.f_lineno - 1 :][:2]
    return bool(_ONLY_RAISES.match("".join(lines)) and not _SHORT_CIRCUITS.search(lines[0]))
