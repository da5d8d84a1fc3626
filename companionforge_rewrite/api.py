"""The ways to fuse a model from Python."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass
from onnxscript.rewriter import MatchingTracer, RewriteRule

from companionforge_rewrite import files
from companionforge_rewrite.engine.bare import apply_bare_rules
from companionforge_rewrite.engine.rule import StagedRule
from companionforge_rewrite.engine.run import run_rules
from companionforge_rewrite.engine.stages import Progress
from companionforge_rewrite.errors import CheckError, ModelError
from companionforge_rewrite.inspection import races
from companionforge_rewrite.packs import Rules, as_list, choose
from companionforge_rewrite.report import Report

if TYPE_CHECKING:
    from companionforge_rewrite.verification import Inputs


class Apply(Protocol):
    def __call__(
        self,
        model: ir.Model,
        debug: bool = False,
        apply_shape_inference: bool = False,
        **kwargs: Any,
    ) -> int: ...


def apply_fusion_rules(rules: Rules | None = None) -> Apply:
    """Return a function that applies `rules` to a model in place, and counts the fusions.

    The rules default to the built-in ones, for which the count is that of the layers fused. With
    `debug`, a run that fuses nothing prints the nearest matches and why they failed. Other keyword
    arguments are those of onnxscript's `apply_to_model`.
    """
    given = choose(rules)

    def apply(
        model: ir.Model, debug: bool = False, apply_shape_inference: bool = False, **kwargs: Any
    ) -> int:
        report = run_rules(model, given, **kwargs)
        if apply_shape_inference:
            ShapeInferencePass()(model)
        if debug and not report.layers:
            _print_nearest_matches(model, given, report)
        return len(report.layers)

    return apply


def _print_nearest_matches(model: ir.Model, rules: Rules, report: Report) -> None:
    bare = [rule for rule in as_list(rules) if not isinstance(rule, StagedRule)]
    if bare:
        tracer = MatchingTracer()
        apply_bare_rules(model, bare, tracer=tracer)
        tracer.report()
    if report.misses or not bare:
        print(report.explain())


def _fuse(model: ir.Model, rules: Sequence[RewriteRule], **options: Any) -> Report:
    report = run_rules(model, rules, **options)
    return dataclasses.replace(report, races=races.left_in(model))


def optimize(
    model: ir.Model | onnx.ModelProto,
    rules: Rules | None = None,
    *,
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
) -> Report:
    """Fuse a model in place. `only` and `skip` are globs on rule names."""
    chosen = choose(rules, only, skip)
    if isinstance(model, ir.Model):
        return _fuse(model, chosen)
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"optimize takes a model, not {type(model).__name__}: see optimize_file")
    converted = files.from_proto(model)
    if files.external_tensors(converted):
        raise ModelError("the model's external weights are not loaded: use optimize_file")
    report = _fuse(converted, chosen)
    if report.changed:
        model.CopyFrom(files.to_proto(converted))
    return report


def optimize_file(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str] | None,
    rules: Rules | None = None,
    *,
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
    expect: Mapping[str, int] | None = None,
    verify: bool | Inputs = False,
    tolerance: float | None = None,
    progress: Progress | None = None,
) -> Report:
    """Fuse the model at `source` and write it to `target`, which may be the same file.

    With no `target`, nothing is written. Nor is anything if fewer layers of an op fuse than
    `expect` says, or if the outputs change on the inputs in `verify`, which True makes up. Both
    raise CheckError. `tolerance` is that of `verify`. `progress(step, done, total)` is called as
    work goes on.
    """
    chosen = choose(rules, only, skip)
    if target is not None:
        files.check_target(Path(target), Path(source))
    model = files.load(Path(source))
    external = bool(files.external_tensors(model))
    report = _fuse(model, chosen, progress=progress, lazy=True)
    for op, count in (expect or {}).items():
        if (fused := report.counts.get(op, 0)) < count:
            raise CheckError(f"{report}\nExpected {count} {op}, but fused {fused}")

    def check(draft: Path) -> None:
        from companionforge_rewrite import verification  # most runs never need it

        nonlocal report
        inputs = None if isinstance(verify, bool) else verify
        result = verification.verify(source, draft, inputs, tolerance=tolerance, progress=progress)
        if not result:
            failed = dataclasses.replace(report, numerics="checked, and the outputs differ")
            raise CheckError(f"{failed}\n{result}")
        report = report.checked(result.summary)

    is_asked = verify is not False and verify is not None
    if is_asked and not report.changed:
        report = dataclasses.replace(report, numerics="not checked, as nothing was fused")
    is_checked = is_asked and report.changed
    if progress and (target is not None or is_checked):
        progress("save", 0, 1)
    if target is not None:
        files.save(model, Path(target), external=external, check=check if is_checked else None)
    elif is_checked:
        with tempfile.TemporaryDirectory() as scratch:
            files.save(model, Path(scratch, "fused.onnx"), external=external, check=check)
    return report


@dataclasses.dataclass
class FusionResult(ir.passes.PassResult):
    report: Report


class FusionPass(ir.passes.InPlacePass):
    """`optimize` as a pass. The report is on its result, and that of the last call on `report`."""

    def __init__(
        self, rules: Rules | None = None, *, only: Sequence[str] = (), skip: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self._rules = choose(rules, only, skip)
        self.report: Report | None = None

    def call(self, model: ir.Model) -> FusionResult:
        self.report = _fuse(model, self._rules)
        return FusionResult(model, self.report.changed, self.report)
