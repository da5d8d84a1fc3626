"""Running both models on one set of inputs, and judging any difference."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

from companionforge_rewrite.errors import ModelError, RunError
from companionforge_rewrite.verification import bodies, locating, thresholds
from companionforge_rewrite.verification.feeds import Case
from companionforge_rewrite.verification.locating import Culprit, Fault
from companionforge_rewrite.verification.outcome import Trial
from companionforge_rewrite.verification.pairs import Pair


class _FusedModelError(Exception):
    def __init__(self, cause: RunError) -> None:
        super().__init__(f"the fused model fails: {cause}")
        self.is_refusal = cause.is_refusal


def attempt(pair: Pair[Any], case: Case, strict: bool) -> tuple[Trial, Fault | None]:
    """Run them as a user would, and as written if that leaves a difference to explain.

    Raises RunError if the original cannot run.
    """
    symptom, is_refusal = None, False
    try:
        trial = _compared(pair, pair.optimised(), case)
        if optimised := trial.differing:
            trial = _compared(pair, pair, case)
            if trial.differing:
                symptom = trial.differing[0].difference
            else:
                trial = replace(trial, changed_by_optimiser=optimised)
    except _FusedModelError as error:
        trial, symptom, is_refusal = (
            Trial(case.label, case.shapes, ()),
            str(error),
            error.is_refusal,
        )
    if symptom:
        pair = _opened(pair, case)
        return trial, Fault(pair, case.feed, locating.locate(pair, case.feed, symptom), is_refusal)
    if strict and trial.crossings:
        culprit = Culprit(f"no layer is at fault, but {trial.crossings[0]}")
        return trial, Fault(pair, case.feed, culprit)
    return trial, None


def _compared(as_written: Pair[Any], pair: Pair[Any], case: Case) -> Trial:
    expected = pair.original.run(case.feed)
    try:
        actual = pair.fused.run(case.feed)
    except RunError as error:
        raise _FusedModelError(error) from None
    trial = Trial(case.label, case.shapes, tuple(pair.compare(actual, expected)))
    with contextlib.suppress(RunError, ModelError):
        if trial.differing and (explained := thresholds.explain(_opened(pair, case), case.feed)):
            # Rounding is an excuse only for layers that are right.
            layers = _opened(as_written, case)
            if not locating.diverging_layer(layers, locating.original_values(layers, case.feed)):
                outputs, crossings = explained
                return replace(
                    trial, outputs=(*outputs,), crossings=(*crossings,), changed=trial.differing
                )
    return trial


def _opened(pair: Pair[Any], case: Case) -> Pair[Any]:
    try:
        return bodies.along(pair, case.feed)
    except (RunError, ModelError):  # the fault lies before a condition
        return pair
