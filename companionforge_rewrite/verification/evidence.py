"""Whether outputs that agree show anything."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.verification import feeds
from companionforge_rewrite.verification.feeds import Case
from companionforge_rewrite.verification.models import Model, describe, fused_within, names
from companionforge_rewrite.verification.outcome import Trial
from companionforge_rewrite.verification.pairs import Pair


def until_all_compared(
    pair: Pair[Any], cases: list[Case], spares: Iterator[Case], trials: Sequence[Trial]
) -> Iterator[Case]:
    """Each case, and then spares for as long as `trials` leave an output without evidence."""
    yield from cases
    while (_never_compared(pair, trials) or _only_zero(trials)) and (spare := next(spares, None)):
        cases.append(spare)
        yield spare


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


def check_branches(fused: Model[Any], cases: Sequence[Case]) -> list[str]:
    """Name the fused nodes in branches of the main graph that no input takes."""
    ifs = [node for node in fused.graph if node.op_type == "If" and fused_within(node)]
    conditions = [names(node.inputs)[0] for node in ifs]
    runs = [fused.compute(list(dict.fromkeys(conditions)), case.feed) for case in cases]
    idle = [
        part
        for node, condition in zip(ifs, conditions, strict=True)
        for branch, holds in (("then_branch", True), ("else_branch", False))
        if all(run[condition].item() != holds for run in runs)
        for inner in node.attributes[branch].as_graph()
        for part in fused_within(inner)
    ]
    unreached = ", ".join(map(describe, idle))
    if idle and len(idle) == len(fused.fused_nodes):
        raise InputError(f"no fused node ran: give --inputs that take the branch of {unreached}")
    return [f"not run, as no input takes its branch: {unreached}"] if idle else []
