"""Whether outputs that agree show anything."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.terminal import listed
from companionforge_rewrite.verification import feeds
from companionforge_rewrite.verification.models import describe
from companionforge_rewrite.verification.outcome import Trial
from companionforge_rewrite.verification.pairs import Pair

_MAX_LISTED = 5


def lacks_outputs(pair: Pair[Any], trials: Sequence[Trial]) -> bool:
    return bool(_never_compared(pair, trials) or _only_zero(trials))


def _never_compared(pair: Pair[Any], trials: Sequence[Trial]) -> list[str]:
    outputs = [output for trial in trials for output in trial.outputs]
    settled = {output.name for output in outputs if output.compared}
    settled |= {str(v.name) for v in pair.original.graph.outputs if 0 in (v.shape or ())}
    return list(dict.fromkeys(output.name for output in outputs if output.name not in settled))


def _only_zero(trials: Sequence[Trial]) -> list[str]:
    outputs = [output for trial in trials for output in trial.outputs if output.compared]
    shown = {output.name for output in outputs if not output.all_zero}
    return list(dict.fromkeys(output.name for output in outputs if output.name not in shown))


def check_outputs(pair: Pair[Any], trials: Sequence[Trial], is_made_up: bool) -> list[str]:
    """Refuse to pass on nothing. The user's own inputs may leave out some outputs, with a note."""
    blank = ", ".join(map(repr, _never_compared(pair, trials))) or "any output"
    any_compared = any(output.compared for trial in trials for output in trial.outputs)
    zeros = ", ".join(map(repr, _only_zero(trials)))
    if zeros and all(c.all_zero for trial in trials for c in trial.outputs if c.compared):
        raise InputError(f"nothing was compared but zeros: give --inputs that reach {zeros}")
    notes = [f"only zeros were compared in {zeros}"] if zeros else []
    if any_compared and not _never_compared(pair, trials):
        return notes
    if is_made_up:
        needed = [value.name for value in feeds.required_inputs(pair.original.graph)]
        raise InputError(
            f"no made-up input gives a finite element of {blank}: give {needed} with --inputs"
        )
    if not any_compared:
        raise InputError(f"nothing was compared: these inputs give no finite element of {blank}")
    return [*notes, f"not compared, for want of a finite element: {blank}"]


def check_nodes(unseen: Sequence[ir.Node]) -> None:
    if unseen:
        nodes = listed([*map(describe, unseen)], _MAX_LISTED)
        raise InputError(
            f"nothing that was compared depends on {nodes}: give --inputs on which it has rows, "
            "and gives more than zeros"
        )
