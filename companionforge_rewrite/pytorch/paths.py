"""Finding the paths through a module: the example's, and the other sides of its decisions."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from companionforge_rewrite.errors import ExportError
from companionforge_rewrite.pytorch.decisions import Decision, Need

Outcomes = tuple[bool, ...]


@dataclass(frozen=True)
class Path:
    """A model that holds where `conditions` come out as `decisions` say, and `assumed` is true."""

    model: ir.Model
    outputs: list[ir.Value]
    decisions: list[Decision]
    conditions: list[ir.Value]
    assumed: dict[str, ir.Value]


class DeadEndError(ExportError):
    """A path cannot be exported. It got as far as `decisions`, and there the module may raise."""

    def __init__(self, message: str, decisions: list[Decision], is_raised: bool = False) -> None:
        super().__init__(message)
        self.decisions, self.is_raised = decisions, is_raised


# Each path is a trace, and may nest the rest of the model one If deeper.
_MOST_TRACES = {Need.EXAMPLE: 24, Need.EMPTY_FRAME: 24, Need.NO_ROWS: 24, Need.OTHER: 8}


@dataclass(frozen=True)
class _Fork:
    """The other side of the last of `decisions`."""

    decisions: Sequence[Decision]
    turns: int  # away from the example's path: one empty class is likelier than two

    @property
    def need(self) -> Need:
        return self.decisions[-1].need

    @property
    def outcomes(self) -> Outcomes:
        *before, last = (decision.outcome for decision in self.decisions)
        return *before, not last


def explore(trace: Callable[[Outcomes, Mapping[int, int]], Path]) -> list[Path]:
    """The example's path, and as many others as can be had. Warns of those that are left out."""
    paths = [trace((), {})]
    pending, traces, left_out = _forks(paths[0], 0, 1), 1, dict[str, str]()
    while pending:
        fork = min(pending, key=lambda each: (each.need, each.turns, len(each.decisions)))
        pending.remove(fork)
        place, depth = fork.decisions[-1].place, len(fork.decisions)
        if traces >= _MOST_TRACES[fork.need]:
            left_out.setdefault(place, "the module has too many paths")
            continue
        traces += 1
        try:
            path = trace(fork.outcomes, fork.decisions[-1].lengths)
            _check_outputs(path, paths[0])
        except DeadEndError as error:
            if fork.need == Need.EXAMPLE:
                raise ExportError(f"an example takes the other path at {place}: {error}") from error
            if len(error.decisions) > depth:
                pending.append(_Fork(error.decisions, fork.turns))
            if not error.is_raised:
                left_out.setdefault(place, str(error))
        else:
            paths.append(path)
            pending += _forks(path, depth, fork.turns + 1)
    for place, reason in left_out.items():
        warnings.warn(
            f"the file will refuse some input that takes the other path at {place}: {reason}",
            stacklevel=3,
        )
    return paths


def _forks(path: Path, start: int, turns: int) -> list[_Fork]:
    return [
        _Fork(path.decisions[: number + 1], turns)
        for number, decision in enumerate(path.decisions[start:], start)
        if ir.convenience.get_const_tensor(path.conditions[number]) is None
        and (decision.need == Need.EXAMPLE or not decision.raises)
    ]


def _check_outputs(path: Path, first: Path) -> None:
    found, wanted = ([str(value.dtype) for value in each.outputs] for each in (path, first))
    if found != wanted:
        raise DeadEndError(f"its results are {found}, and the example's {wanted}", [])
