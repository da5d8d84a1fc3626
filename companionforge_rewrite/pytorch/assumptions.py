"""What one trace takes for granted, and so what a file must check on that path."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from companionforge_rewrite.errors import ExportError
from companionforge_rewrite.pytorch import callers
from companionforge_rewrite.pytorch.readings import Readings
from companionforge_rewrite.pytorch.symbols import Expr, Symbols


class Assumptions:
    """`required` has a boolean scalar for each, under words that complete "requires that".

    Calls under `busy` are not taken for the module's. Only a side path, such as that for no rows,
    `may_fix` the length of an input.
    """

    def __init__(
        self, symbols: Symbols, busy: Callable[[], AbstractContextManager[None]], *, may_fix: bool
    ) -> None:
        self._symbols, self._busy, self._may_fix = symbols, busy, may_fix
        self._guards: list[tuple[Expr, str]] = []  # with their places
        self.required: dict[str, torch.Tensor] = {}

    def tie(self, first: Any, second: Any, requirement: str) -> None:
        """Make two sizes one."""
        with self._busy():
            is_equal = first == second
            self._require(requirement, self._symbols.as_tensor(is_equal.node.expr))
            torch._check(is_equal)

    def note_guard(self, test: Expr) -> None:
        """An operator has assumed something of its sizes, or Python has fixed one."""
        if not callers.is_sparse_layer(frame := callers.caller()):
            self._guards.append((test, callers.place(frame)))

    def note_sizes(self, read: Any) -> None:
        """Past a short cut for no rows, the tracer's formula may be -1 where the size is 0."""
        for size in read if isinstance(read, tuple) else [read]:
            if isinstance(size, torch.SymInt) and self._symbols.may_be_negative(size.node.expr):
                self.note_guard(size.node.expr >= 0)

    def require_guards(self, examples: Sequence[Readings]) -> None:
        """This adds nodes, which it cannot do while an operator is being traced."""
        for test, place in self._guards:
            if not self._may_fix and self._symbols.fixes_an_input(test):
                raise ExportError(
                    f"the code at {place} fixes the voxel count: keep sizes out of Python's loops "
                    "and NumPy"
                )
            # The tracer takes sizes that broadcast to be equal. If an example's are not, the check
            # of the file shows whether that matters.
            outcomes = (self._symbols.outcome_on(test, run) for run in examples)
            if self._symbols.can_compute(test) and all(outcomes):
                self.require_sizes(test, f"the sizes at {place} fit as they do in the example")
        self._guards.clear()

    def require_assertion(self, holds: torch.Tensor, message: str = "") -> None:
        frame = callers.caller()
        if not callers.is_sparse_layer(frame):
            message = f"the assertion at {callers.place(frame)} holds"
        self._require(message, holds.bool().reshape(()))

    def require_sizes(self, test: Expr, requirement: str) -> None:
        if not self._symbols.known(test):
            with self._busy():
                self._require(requirement, self._symbols.as_tensor(test))
            self._symbols.assume(test)

    def _require(self, requirement: str, holds: torch.Tensor) -> None:
        with self._busy():
            earlier = self.required.get(requirement)
            self.required[requirement] = holds if earlier is None else earlier & holds
