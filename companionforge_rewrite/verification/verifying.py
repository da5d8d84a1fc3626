"""`verify`: evidence that a fusion kept the numbers."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from companionforge_rewrite.engine.stages import Progress
from companionforge_rewrite.errors import InputError, ModelError, RunError
from companionforge_rewrite.runtime import BackendName
from companionforge_rewrite.verification import (
    evidence,
    feeds,
    locating,
    pairs,
    thresholds,
    vectors,
)
from companionforge_rewrite.verification.feeds import Case, Inputs
from companionforge_rewrite.verification.locating import Culprit
from companionforge_rewrite.verification.making import Maker
from companionforge_rewrite.verification.models import StrPath
from companionforge_rewrite.verification.outcome import Trial, Verification
from companionforge_rewrite.verification.pairs import Pair
from companionforge_rewrite.verification.runners import ThisProcess


def verify(
    original: StrPath,
    fused: StrPath,
    inputs: Inputs | None = None,
    *,
    backend: BackendName = "cpu",
    tolerance: float | None = None,
    strict: bool = False,
    seed: int = 0,
    voxels: int | None = None,
    save_vectors: StrPath | None = None,
    save_failure: StrPath | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Run both models on the same inputs, and compare their outputs. The result is true if equal.

    `inputs` are .npz files, ONNX test-data folders or dicts of arrays. With none, sets of up to
    `voxels` rows are made up from `seed`. With `strict`, outputs that differ only because rounding
    crossed a threshold fail too. A failing input is saved in a new folder, inside `save_failure`
    or else the system's temporary folder. Where nothing can be compared, this raises InputError.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"the tolerance must be a number from 0 up, not {tolerance}")
    if save_vectors is not None:
        vectors.check_folder(Path(save_vectors))
    progress = progress or (lambda *_: None)
    trials: list[Trial] = []
    with pairs.opened(original, fused, ThisProcess(), backend, tolerance) as pair:
        if inputs is None:
            maker = Maker(pair, seed, voxels, progress)
            cases, spares = maker.cases(), maker.spares()
        else:
            cases, spares = feeds.read(inputs, pair.original.graph), iter(())
        for case in evidence.until_all_compared(pair, cases, spares, trials):
            progress("verify", len(trials), len(cases))
            trial, culprit = _try(pair, case, strict)
            trials.append(trial)
            if culprit:
                parent = None if save_failure is None else Path(save_failure)
                failure = locating.record(pair, case.feed, culprit, parent)
                return Verification(backend, tuple(trials), failure)
        notes = evidence.check_outputs(pair, trials, is_made_up=inputs is None)
        notes += evidence.check_branches(pair.fused, cases)
        if pair.original.fused_nodes:
            notes.append("the original has fused nodes too, which ran on the cpu back end")
        if save_vectors is not None:
            notes += vectors.save_nodes(pair.fused, cases, Path(save_vectors))
    return Verification(backend, tuple(trials), None, tuple(notes))


def _try(pair: Pair[Any], case: Case, strict: bool) -> tuple[Trial, Culprit | None]:
    label, feed, shapes = case.label, case.feed, case.shapes
    try:
        expected = pair.original.run(feed)
    except RunError as error:
        raise InputError(f"the original cannot run on {label}: {error}") from None
    try:
        outputs = pair.compare(pair.fused.run(feed), expected)
    except RunError as error:
        symptom = f"the fused model fails: {error}"
        return Trial(label, shapes, ()), locating.locate(pair, feed, symptom)
    if not (differences := [output.difference for output in outputs if output.difference]):
        return Trial(label, shapes, tuple(outputs)), None
    try:
        explained = thresholds.explain(pair, feed)
        # Rounding is an excuse only for layers that are right.
        if explained and locating.diverging_layer(pair, locating.original_values(pair, feed)):
            explained = None
    except (RunError, ModelError):
        explained = None
    if explained is None:
        return Trial(label, shapes, tuple(outputs)), locating.locate(pair, feed, differences[0])
    but_for_crossings, crossings = explained
    if strict:
        culprit = Culprit(f"no layer is at fault, but {crossings[0]}")
        return Trial(label, shapes, tuple(outputs), tuple(crossings)), culprit
    return Trial(label, shapes, tuple(but_for_crossings), tuple(crossings)), None
