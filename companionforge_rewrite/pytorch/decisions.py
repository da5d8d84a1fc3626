"""The decisions that Python takes in one trace, and what else that trace assumes."""

from __future__ import annotations

import contextlib
import linecache
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from companionforge_rewrite.errors import ExportError
from companionforge_rewrite.pytorch import callers, guards
from companionforge_rewrite.pytorch.readings import Calls, Readings
from companionforge_rewrite.pytorch.symbols import Expr, Symbols

MAX_DECISIONS = 256  # on one path, as a loop on a tensor's value may never end in a trace
_ONLY_RAISES = re.compile(r"\s*assert\b|.*:\s*raise\b")
_SHORT_CIRCUITS = re.compile(r"\b(and|or)\b")
_TRUTH = (torch.Tensor.__bool__, torch.Tensor.is_nonzero, torch.is_nonzero)
_SQUEEZES = (torch.squeeze, torch.Tensor.squeeze, torch.Tensor.squeeze_)
_SIZES = (torch.Tensor.shape.__get__, torch.Tensor.size, torch.Tensor.numel, torch.numel)  # type: ignore[attr-defined]

Guard = tuple[Expr, str]  # an assumption about sizes, and its place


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
        self._guards: list[Guard] = []
        self.taken: list[Decision] = []
        self.conditions: list[torch.Tensor] = []
        self.assumed: dict[str, torch.Tensor] = {}

    @contextlib.contextmanager
    def steering(self, inputs: list[torch.Tensor]) -> Iterator[None]:
        self._symbols.note(None, inputs)
        with guards.answering(self._answer), guards.watching(self._note_guard), self:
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
        if func in _SIZES:
            self._note_sizes(result)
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
        test = node.expr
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

    def _note_guard(self, test: Expr, *_: bool) -> None:
        """An operator has assumed something of its sizes, or Python has fixed one."""
        if not self._is_busy and not callers.is_sparse_layer(frame := callers.caller()):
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

    def _note_sizes(self, read: Any) -> None:
        """Past a short cut for no rows, the tracer's formula may be -1 where the size is 0."""
        for size in read if isinstance(read, tuple) else [read]:
            if isinstance(size, torch.SymInt) and self._symbols.may_be_negative(size.node.expr):
                self._note_guard(size.node.expr >= 0)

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


def _holding(test: Expr, outcome: bool) -> Expr:
    return test if outcome else sympy.Not(test)


def _only_raises(frame: FrameType) -> bool:
    """Whether a line just validates. This only saves tracing up to the error."""
    lines = linecache.getlines(frame.f_code.co_filename)[frame.f_lineno - 1 :][:2]
    return bool(_ONLY_RAISES.match("".join(lines)) and not _SHORT_CIRCUITS.search(lines[0]))
