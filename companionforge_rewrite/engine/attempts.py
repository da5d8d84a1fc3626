"""Fusing with as little trust in a model's declared shapes as its layers allow.

The first attempt believes everything, and if that fuses more, also that some axes with different
names are as long. It stands if the fused model fails wherever a belief does, as it mostly will:
kernels check that features and coords are equally many. Otherwise attempts with less trust follow,
and the first that fuses as much is taken. What is still believed then becomes an assertion.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

import onnx_ir as ir

from companionforge_rewrite.analysis.terms import term_scope
from companionforge_rewrite.engine.checks import Belief, add_checks
from companionforge_rewrite.engine.rule import StagedRule
from companionforge_rewrite.engine.splice import Spliced, splice
from companionforge_rewrite.engine.stages import Progress, Refusal, run_stages
from companionforge_rewrite.engine.trust import EVERYTHING, NOTHING, Tie, Trust, without_rows
from companionforge_rewrite.engine.working_copy import WorkingCopy
from companionforge_rewrite.graphs import ancestors, parts, reads
from companionforge_rewrite.registry import DOMAIN
from companionforge_rewrite.report import Layer, Miss


def fuse(
    model: ir.Model, rules: Sequence[StagedRule], progress: Progress, *, lazy: bool
) -> tuple[list[Layer], list[Miss]]:
    first = _Attempt(model, rules, EVERYTHING, progress)
    if first.presumed:
        bolder = _Attempt(model, rules, replace(EVERYTHING, ties=first.presumed), lambda *_: None)
        first = max(first, bolder, key=lambda attempt: attempt.merit)
    chosen = first
    if first.unchecked or first.beliefs:
        attempts = []
        for trust in first.lesser_trusts():
            attempt = _Attempt(model, rules, trust, lambda *_: None)
            attempts += [attempt] if attempt.is_checkable else []
            if attempt.is_checkable and attempt.merit >= first.merit:
                break
        chosen = max(attempts, key=lambda attempt: attempt.merit)
    return chosen.carry_out(lazy=lazy)


class _Attempt:
    """A run of the stages, and what it would make of the model, which is not changed yet."""

    def __init__(
        self, model: ir.Model, rules: Sequence[StagedRule], trust: Trust, progress: Progress
    ) -> None:
        self._model, self._ties = model, trust.ties
        self.unchecked: list[Tie] = []
        self.beliefs: list[Belief] = []
        self.merit, self.is_checkable = (0, 0), True
        with term_scope():
            self._copy = WorkingCopy(model, trust)
            self._outcome = run_stages(self._copy, rules, progress)
            self.presumed = self._copy.inputs.presumed()
            if self._outcome.fusions:
                self._foresee()

    def _foresee(self) -> None:
        """Splice into a clone, and find out what that checks by itself."""
        trial = self._model.clone()
        twin = dict(zip(parts(self._model.graph), parts(trial.graph), strict=True))
        spliced = splice(trial, self._copy.onto(twin), self._outcome.wanted, lazy=True)
        layers, made = self._layers(spliced), set(spliced.copies.values())
        self.merit = len(layers), -sum(len(layer.notes) for layer in layers)
        self.beliefs = self._copy.beliefs()
        remaining = set(parts(trial.graph)) if self.beliefs else set()
        self.is_checkable = all(
            twin[value] in remaining for belief in self.beliefs for value in belief.values
        )
        inputs = self._copy.inputs
        self.unchecked, required = _enforce(trial, made, inputs.relied_on())
        self._required = tuple(filter(inputs.holds, required))

    def lesser_trusts(self) -> Iterator[Trust]:
        """From the least. They keep the ties that this attempt's fused nodes require anyway."""
        doubted = {belief.value for belief in self.beliefs}
        behind = ancestors(list(self._copy.replaced), lambda _: True)
        useful = doubted.intersection(value for node in behind for value in reads(node))
        carried = (v for graph in self._model.graph.subgraphs() for v in graph.inputs)
        proven = {value: value.shape for value in carried if value not in doubted}
        yield Trust(ties=self._required, shapes=proven)
        if useful:
            layouts = {value: without_rows(value.shape) for value in useful}
            yield Trust(ties=self._required, shapes=proven | layouts)
        declared = {value: value.shape for value in useful}
        yield Trust(names=True, ties=self._ties, shapes=proven | declared)
        yield NOTHING

    def carry_out(self, *, lazy: bool) -> tuple[list[Layer], list[Miss]]:
        layers = self._layers(splice(self._model, self._copy, self._outcome.wanted, lazy=lazy))
        add_checks(self._model, self.unchecked, self.beliefs)
        # Each node of a layer's tail may have been refused for the same cause.
        misses = {
            (refusal.culprit, refusal.reason): Miss.of(refusal.rule, anchor, refusal.reason)
            for refusal in self._outcome.refusals
            if (anchor := self._copy.anchor[refusal.node]).graph is not None
        }
        return layers, list(misses.values())[::-1]

    def _layers(self, spliced: Spliced) -> list[Layer]:
        by_node: dict[ir.Node, list[Refusal]] = {}
        for refusal in self._outcome.refusals:
            by_node.setdefault(refusal.node, []).append(refusal)
        layers = []
        for fusion in self._outcome.fusions:
            if nodes := [spliced.copies[node] for node in fusion.nodes if node in spliced.copies]:
                absorbed = [old for node in nodes for old in spliced.absorbed.get(node, ())]
                refusals = by_node.get(fusion.root, ())
                notes = [f"{r.rule}: {r.reason.splitlines()[0]}" for r in refusals]
                anchor = self._copy.anchor[fusion.root]
                layers.append(Layer.of(fusion.rule, nodes, anchor, absorbed, notes))
        return layers


def _enforce(model: ir.Model, made: Set[ir.Node], ties: list[Tie]) -> tuple[list[Tie], list[Tie]]:
    """The `ties` without which new nodes may run, and all that some node of the model requires."""
    if not ties:
        return [], []
    with term_scope():
        copy = WorkingCopy(model, keep_measured=True)
        for node in copy.learn():
            if node.domain == DOMAIN and all(map(copy.inputs.holds, ties)):
                break
        required = {g: copy.inputs.ties(pairs) for g, pairs in copy.facts.sizes.required.items()}
        changed = {node.graph for node, source in copy.anchor.items() if source in made}

        def is_checked(tie: Tie) -> bool:
            in_each = ({tie, tie[::-1]}.intersection(required.get(g, ())) for g in changed)
            return copy.inputs.holds(tie) or all(in_each)

        unchecked = [tie for tie in ties if not is_checked(tie)]
        return unchecked, [tie for group in required.values() for tie in group]
