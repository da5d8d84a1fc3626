"""The way of a model through the rules."""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir
from onnxscript.rewriter import MatchingTracer, RewriteRule

from companionforge_rewrite import files, registry
from companionforge_rewrite.analysis.builder import PREDECESSOR
from companionforge_rewrite.analysis.terms import term_scope
from companionforge_rewrite.engine.attempts import fuse
from companionforge_rewrite.engine.bare import apply_bare_rules
from companionforge_rewrite.engine.functions import inline_where_useful
from companionforge_rewrite.engine.rule import StagedRule
from companionforge_rewrite.engine.splice import splice
from companionforge_rewrite.engine.stages import (
    AFTER_FUSION,
    Progress,
    run_late_stages,
)
from companionforge_rewrite.engine.working_copy import WorkingCopy
from companionforge_rewrite.errors import OpsetWarning
from companionforge_rewrite.graphs import all_nodes, check_wiring
from companionforge_rewrite.report import Combination, Miss, Report

# The glue around fused ops takes axes as inputs, and clamps integers.
MIN_OPSET = 13


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Nearly all that a run makes lasts to its end, and scanning that would take a third longer."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def run_rules(
    model: ir.Model,
    rules: Iterable[RewriteRule],
    *,
    progress: Progress | None = None,
    lazy: bool = False,
    commute: bool = False,
    verbose: int | None = None,
    tracer: MatchingTracer | None = None,
) -> Report:
    """Run bare rules, then staged ones.

    With `lazy`, a weight in a new layout is computed from the old one only when it is saved. That
    is safe only if the save cannot overwrite the old one first.
    """
    if not isinstance(model, ir.Model):
        raise TypeError(f"expected an onnx_ir.Model, not {type(model).__name__}")
    check_wiring(model.graph)
    registry.check_model(model)
    files.drop_alias(model)
    rules = list(rules)
    staged = [rule for rule in rules if isinstance(rule, StagedRule)]
    before = _count_nodes(model)
    bare = [rule for rule in rules if not isinstance(rule, StagedRule)]
    layers = apply_bare_rules(model, bare, commute=commute, verbose=verbose, tracer=tracer)
    misses: list[Miss] = []
    combined: list[Combination] = []
    staged = staged if tracer is None else []  # a tracer asks for no change
    if staged and (opset := model.opset_imports.get("", 0)) < MIN_OPSET:
        misses.append(Miss.of_opset(opset, MIN_OPSET))
        warnings.warn(str(misses[-1]), OpsetWarning, stacklevel=4)
    elif staged:
        progress = progress or (lambda *_: None)
        inline_where_useful(model, lambda trial: fuse(trial, staged, progress, lazy=True))
        fused, misses = fuse(model, staged, progress, lazy=lazy)
        layers += fused
        combined = _combine(model, staged, progress, lazy=lazy)
    if layers and model.opset_imports.get(registry.DOMAIN) == registry.UNSTATED_VERSION:
        model.opset_imports[registry.DOMAIN] = registry.VERSION
    return Report(tuple(layers), tuple(misses), before, _count_nodes(model), tuple(combined))


def _count_nodes(model: ir.Model) -> int:
    return sum(1 for _ in all_nodes(model))


def _combine(
    model: ir.Model, rules: Sequence[StagedRule], progress: Progress, *, lazy: bool
) -> list[Combination]:
    """This takes a new working copy, so that it treats a model alike whenever that was fused."""
    has_fused_ops = any(node.domain == registry.DOMAIN for node in model.graph.all_nodes())
    if not has_fused_ops or not any(rule.stage in AFTER_FUSION for rule in rules):
        return []
    with term_scope():
        copy = WorkingCopy(model, keep_measured=True)
        outcome = run_late_stages(copy, rules, progress)
        splice(model, copy, outcome.wanted, lazy=lazy)

    def name_of(nodes: Sequence[ir.Node]) -> str:
        names = (node.meta[PREDECESSOR].name for node in nodes[::-1] if PREDECESSOR in node.meta)
        return next(names, None) or ""

    return [Combination(fusion.rule, name_of(fusion.nodes)) for fusion in outcome.fusions]
