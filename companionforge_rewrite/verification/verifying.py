"""`verify`: evidence that a fusion kept the numbers."""

from __future__ import annotations

import functools
import itertools
import math
from pathlib import Path
from typing import Any

from companionforge_rewrite.engine.stages import Progress
from companionforge_rewrite.errors import InputError, RunError
from companionforge_rewrite.graphs import needed_nodes
from companionforge_rewrite.runtime import BackendName
from companionforge_rewrite.verification import (
    evidence,
    feeds,
    locating,
    pairs,
    trials,
    vectors,
)
from companionforge_rewrite.verification.coverage import Coverage
from companionforge_rewrite.verification.feeds import Case, Inputs
from companionforge_rewrite.verification.limits import Limits
from companionforge_rewrite.verification.locating import Fault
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
    or else the system's temporary folder. Where nothing can be compared, or
    nothing that depends on some fused node, this raises InputError.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"the tolerance must be a number from 0 up, not {tolerance}")
    if save_vectors is not None:
        vectors.check_folder(Path(save_vectors))
    progress = progress or (lambda *_: None)
    done: list[Trial] = []
    make_up = functools.partial(Maker, seed=seed, voxels=voxels, progress=progress)
    coverage = Coverage(lambda part: make_up(part).cases(), strict)
    with pairs.opened(original, fused, ThisProcess(), backend, tolerance) as pair:
        narrowed, remarks, spares = None, [], iter(list[Case]())
        if inputs is None:
            limits = Limits(pair)
            maker, narrowed, remarks = make_up(limits.rightful()), limits.narrowed, limits.notes()
            cases = [*maker.cases(), *maker.odd_cases(), *limits.wrongly_refused(maker.beyond())]
            spares = maker.spares()
        else:
            cases = feeds.read(inputs, pair.original.graph)
        needed = needed_nodes(pair.fused.graph)
        unseen = [node for node in pair.fused.fused_nodes if node in needed]
        try:
            while batch := cases[len(done) :]:
                for case in batch:
                    progress("verify", len(done), len(cases))
                    _try(pair, case, strict, done)
                if narrowed:  # further out than made-up inputs go
                    return Verification(backend, tuple(done), narrowed)
                unseen = coverage.unseen(pair, unseen, batch)
                if unseen or evidence.lacks_outputs(pair, done):
                    cases += itertools.islice(spares, 1)
        except Fault as fault:
            parent = None if save_failure is None else Path(save_failure)
            return Verification(backend, tuple(done), locating.record(fault, parent))
        notes = evidence.check_outputs(pair, done, is_made_up=inputs is None) + remarks
        evidence.check_nodes(unseen)
        if pair.original.fused_nodes:
            notes.append("the original has fused nodes too, which ran on the cpu back end")
        if save_vectors is not None:
            notes += vectors.save_nodes(pair.fused, cases, Path(save_vectors))
    return Verification(backend, tuple(done), None, tuple(notes))


def _try(pair: Pair[Any], case: Case, strict: bool, done: list[Trial]) -> None:
    """Add its trial to `done`, and raise its fault if it has one."""
    try:
        trial, fault = trials.attempt(pair, case, strict)
    except RunError as error:
        raise InputError(f"the original cannot run on {case.label}: {error}") from None
    done.append(trial)
    if fault:
        raise fault
