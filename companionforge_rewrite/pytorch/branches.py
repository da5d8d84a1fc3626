"""Refusing a trace that holds only for some voxel counts."""

from __future__ import annotations

import contextlib
import linecache
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from companionforge_rewrite.errors import ExportError

# Sizes that no tensor is likely to have by chance, as an operator may well branch on those.
_ORDINARY_COUNTS = (19, 38, 211, 1009, 10_007, 100_003, 2_000_006)
_FEW, _MANY = _ORDINARY_COUNTS[0], 2**30
_ONLY_RAISES = re.compile(r"\s*assert\b|.*:\s*raise\b")

Counts = dict[Any, int]  # by symbol


class Branches:
    """The tests of sizes that the module's own code made in a trace, and how each came out."""

    def __init__(self) -> None:
        self._taken: list[tuple[torch.SymBool, bool]] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        decide = torch.SymBool.__bool__

        def record(test: torch.SymBool) -> bool:
            outcome: bool = decide(test)  # type: ignore[no-untyped-call]
            frame = sys._getframe(1)
            if frame.f_back and frame.f_code is torch.SymInt.__bool__.__code__:
                frame = frame.f_back
            if str(frame.f_globals.get("__name__")).partition(".")[0] != "torch":
                lines = linecache.getlines(frame.f_code.co_filename)[frame.f_lineno - 1 :]
                if not _ONLY_RAISES.match("".join(lines[:2])):
                    self._taken.append((test, outcome))
            return outcome

        self._taken.clear()
        with mock.patch.object(torch.SymBool, "__bool__", record):
            yield

    def check(
        self, program: torch.export.ExportedProgram, examples: Sequence[Sequence[torch.Tensor]]
    ) -> None:
        """Raise if another count takes another path, unless one of the examples takes it."""
        names = program.graph_signature.user_inputs
        traced = [node.meta["val"] for node in program.graph.nodes if node.name in names]
        sizes = {
            (slot, axis): size.node
            for slot, tensor in enumerate(traced)
            for axis, size in enumerate(tensor.shape)
            if isinstance(size, torch.SymInt) and size.node.expr.is_symbol
        }
        given = [
            {size.expr: inputs[slot].shape[axis] for (slot, axis), size in sizes.items()}
            for inputs in examples
        ]
        for size in sizes.values():
            for assumed in _assumptions(size.expr, size.shape_env):
                _check(assumed, given, _ORDINARY_COUNTS)
        for test, outcome in self._taken:
            assumed = test.node.expr if outcome else ~test.node.expr
            if assumed.free_symbols <= given[0].keys():
                _check(assumed, given, _telling_counts(assumed))


def _assumptions(symbol: Any, known: Any) -> Iterator[Any]:
    """All that the tracer assumed of one size, for the module or for an operator."""
    bounds = known.var_to_range[symbol]
    yield from (symbol >= bounds.lower, symbol <= bounds.upper)
    for guard in (*known.guards, *known.deferred_runtime_asserts.get(None, ())):
        if guard.expr.free_symbols == {symbol}:
            yield guard.expr


def _telling_counts(test: Any) -> list[int]:
    """Counts that are likely to take each way: beside the test's numbers and their multiples."""
    numbers = [abs(int(atom)) for atom in test.atoms() if atom.is_Integer]
    near = (n * times + step for n in numbers for times in (1, _FEW) for step in (0, -1, 1))
    return [count for count in (*_ORDINARY_COUNTS, *near, _MANY) if _FEW <= count <= _MANY]


def _check(assumed: Any, given: Sequence[Counts], counts: Iterable[int]) -> None:
    if not all(assumed.subs(example) for example in given):
        return
    for count in counts:
        for own in {given[0][symbol] for symbol in assumed.free_symbols}:
            # Axes that are as long as each other stay so.
            trial = {symbol: count if n == own else n for symbol, n in given[0].items()}
            if not assumed.subs(trial):
                raise ExportError(
                    f"the module takes another path on {count} rows than on {own}, "
                    "and an export has only one. If both give the same, show it by check_args"
                )
