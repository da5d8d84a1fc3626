"""An original and its fused model, and how their insides correspond.

Fusing keeps the name of each value that it keeps or replaces. Such a value is a *twin*. The glue
round a fused node, and whatever one fused node hands to another, may have none.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Container, Iterator
from typing import Any, Generic, NamedTuple

import onnx_ir as ir

from companionforge_rewrite import registry
from companionforge_rewrite.comparison import Comparison, compare, tolerance_for
from companionforge_rewrite.errors import ModelError
from companionforge_rewrite.runtime import BACKENDS, BackendName
from companionforge_rewrite.verification.models import (
    AnyRunner,
    Model,
    StrPath,
    fused_within,
    names,
)
from companionforge_rewrite.verification.runners import ChildProcess
from companionforge_rewrite.verification.worker import Arrays


class Layer(NamedTuple):
    """A fused node with its glue, which ends at the twins `results`."""

    node: ir.Node
    results: list[str]


class Pair(Generic[AnyRunner]):
    def __init__(
        self, original: Model[ChildProcess], fused: Model[AnyRunner], tolerance: float | None
    ) -> None:
        self.original, self.fused, self._tolerance = original, fused, tolerance
        in_original = set(original.varying)
        self.twins = [name for name in fused.varying if name in in_original]
        values = (value for node in fused.fused_nodes for value in (*node.inputs, *node.outputs))
        # A fused model earns no wider tolerance by being narrower than its original.
        dtypes = {value.dtype for value in values if value} & original.dtypes()
        self._dtypes = [dtype.numpy() for dtype in dtypes if dtype]

    def of(self, original: Model[ChildProcess], fused: Model[AnyRunner]) -> Pair[AnyRunner]:
        """Two edited models, held to the same tolerance."""
        other = Pair(original, fused, self._tolerance)
        other._dtypes = self._dtypes
        return other

    def optimised(self) -> Pair[AnyRunner]:
        """As onnxruntime runs them by default."""
        other = copy.copy(self)
        other.original = self.original.using(self.original.backend, as_written=False)
        other.fused = self.fused.using(self.fused.backend, as_written=False)
        return other

    def without_twins(self) -> Pair[AnyRunner]:
        """For models whose inner names are alike only by chance."""
        other = copy.copy(self)
        other.twins = [name for name in self.twins if name in self.fused.outputs]
        return other

    def compare(self, actual: Arrays, expected: Arrays) -> list[Comparison]:
        """Each value that both have. Where a sequence lacks an item, its length differs."""
        comparisons = []
        for name, array in expected.items():
            if name in actual:
                usual = tolerance_for([array.dtype, *self._dtypes])
                tolerance = usual if self._tolerance is None else self._tolerance
                comparisons.append(compare(name, actual[name], array, tolerance))
        return comparisons

    def differences(self, actual: Arrays, expected: Arrays) -> dict[str, str]:
        return {c.name: c.difference for c in self.compare(actual, expected) if c.difference}

    def layers(self, known: Container[str]) -> list[Layer]:
        """In the order of the graph. A twin belongs to the last fused node between it and `known`.

        A node whose results all go to later fused nodes is thus a part of their layers.
        """
        results: dict[ir.Node, list[str]] = {node: [] for node in self.fused.graph}
        for name in self.twins:
            nodes = self.fused.region([name], known).nodes
            is_known = name in known or f"{name}[length]" in known
            if is_known and (owners := [node for node in nodes if fused_within(node)]):
                results[owners[-1]].append(name)
        return [Layer(node, found) for node, found in results.items() if found]


@contextlib.contextmanager
def opened(
    original: StrPath,
    fused: StrPath,
    runner: AnyRunner,
    backend: BackendName,
    tolerance: float | None = None,
) -> Iterator[Pair[AnyRunner]]:
    """The original runs on one thread, as its ScatterND races on more."""
    if backend not in BACKENDS:
        raise ValueError(f"backend takes one of {', '.join(BACKENDS)}, not {backend!r}")
    with contextlib.closing(ChildProcess()) as child, contextlib.closing(runner):
        reference, candidate = Model(original, child, None, 1), Model(fused, runner, backend)
        # First as fusing did, so that the values that come out of functions get the same names.
        reference.inline(reference.ir.functions.keys() - candidate.ir.functions.keys())
        holders = reference.functions_with_fused_nodes() | candidate.functions_with_fused_nodes()
        for model in (reference, candidate):
            model.inline(holders)
        _check(reference, candidate)
        if reference.fused_nodes:  # it was fused further
            reference = reference.using("cpu")
        yield Pair(reference, candidate, tolerance)


def _check(original: Model[Any], fused: Model[Any]) -> None:
    if original.fused_nodes and not fused.fused_nodes:
        raise ModelError(
            f"only {original.path} has {registry.DOMAIN} nodes: give the unfused model first"
        )
    for kind in ("inputs", "outputs"):
        before, after = (names(getattr(model.graph, kind)) for model in (original, fused))
        if before != after:
            raise ModelError(
                f"{original.path} has the {kind} {before}, but {fused.path} has {after}"
            )
