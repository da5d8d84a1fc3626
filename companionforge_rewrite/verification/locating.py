"""Finding where a fused model leaves its original, and keeping the evidence."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from companionforge_rewrite.errors import ModelError, RunError
from companionforge_rewrite.verification import feeds, vectors
from companionforge_rewrite.verification.models import describe, fused_within
from companionforge_rewrite.verification.outcome import Failure
from companionforge_rewrite.verification.pairs import Layer, Pair
from companionforge_rewrite.verification.worker import Arrays


class Culprit(NamedTuple):
    reason: str
    layer: Layer | None = None
    known: Arrays | None = None  # the original's values


@dataclass
class Fault(Exception):  # noqa: N818 (a verdict, not an error)
    """A culprit, with the models and the input that show it."""

    pair: Pair[Any]
    feed: Arrays
    culprit: Culprit
    is_refusal: bool = False


def locate(pair: Pair[Any], feed: Arrays, symptom: str) -> Culprit:
    """`symptom` is what went wrong in the whole model."""
    try:
        return _search(pair, feed) or Culprit(f"{symptom}, though no part differs when run alone")
    except (RunError, ModelError) as error:
        return Culprit(f"{symptom}. Its layers cannot be run alone: {error}")


def original_values(pair: Pair[Any], feed: Arrays) -> Arrays:
    return feed | pair.original.compute(pair.twins, feed)


def diverging_layer(pair: Pair[Any], known: Arrays, with_bodies: bool = True) -> Culprit | None:
    """Run each layer on the original's values, so that none is blamed for an earlier one."""
    for layer in pair.layers(known):
        is_wanted = with_bodies or fused_within(layer.node) == [layer.node]
        if is_wanted and (fault := _fault(pair, layer.results, known)):
            reason = "is the first layer to diverge on the original's own inputs to it"
            return Culprit(f"{_title(pair, layer, known)} {reason}: {fault}", layer, known)
    return None


def _search(pair: Pair[Any], feed: Arrays) -> Culprit | None:
    known = original_values(pair, feed)
    if culprit := diverging_layer(pair, known):
        return culprit
    clear = "every fused layer agrees on the original's own inputs to it"
    try:
        differences = pair.differences(pair.fused.compute(pair.twins, feed), known)
    except RunError as error:
        return Culprit(f"{clear}, but the whole model fails: {error}")
    for item in differences:
        name = item if item in pair.fused.values else item.rpartition("[")[0]  # of a sequence
        if fault := _fault(pair, [name], known):
            node = pair.fused.values[name].producer()
            assert node is not None
            return Culprit(f"{clear}, but {describe(node)}, which is not fused, does not: {fault}")
    if not differences:
        return None
    first = next(iter(differences.values()))
    return Culprit(f"{clear}, but the model magnifies their rounding past --tolerance: {first}")


def _title(pair: Pair[Any], layer: Layer, known: Arrays) -> str:
    """An earlier fused node shares the blame if the original lacks what it hands on."""
    nodes = pair.fused.region(layer.results, known).nodes
    others = [describe(node) for node in nodes if node is not layer.node and fused_within(node)]
    return describe(layer.node) + f", fed by {' and '.join(others)}," * bool(others)


def _fault(pair: Pair[Any], results: list[str], known: Arrays) -> str | None:
    try:
        differences = pair.differences(pair.fused.compute(results, known), known)
    except RunError as error:
        return str(error)
    return next(iter(differences.values()), None)


def record(fault: Fault, parent: Path | None) -> Failure:
    """Save the input, and the faulty layer as a test, in a new folder."""
    if parent is not None:
        parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="cf-rewrite-failure-", dir=parent))
    feeds.write_npz(folder / "inputs.npz", fault.feed)
    reason, layer, known = fault.culprit
    if layer is None or known is None:
        return Failure(reason, None, str(folder))
    vectors.save_layer(fault.pair.fused, layer.results, known, folder / "layer")
    return Failure(reason, layer.node.name or layer.results[0], str(folder))
