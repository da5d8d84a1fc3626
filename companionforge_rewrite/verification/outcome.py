"""What a verification found."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from companionforge_rewrite.comparison import Comparison
from companionforge_rewrite.report import SCHEMA_VERSION
from companionforge_rewrite.terminal import columns, counted, listed, printable

_MAX_LISTED = 5


@dataclass(frozen=True)
class Crossing:
    """Floats that agree within rounding, and yet part at a `threshold` or in a `division`."""

    kind: str
    node: str
    values: tuple[str, ...]
    detail: str

    def __str__(self) -> str:
        values = " and ".join(self.values)
        if self.kind == "division":
            return (
                f"a divisor near zero magnifies rounding in {values} at {self.node}: {self.detail}"
            )
        detail = f": {self.detail}" * bool(self.detail)
        return f"rounding takes {values} across a threshold at {self.node}{detail}"


@dataclass(frozen=True)
class Trial:
    """One set of inputs.

    After a crossing, `outputs` go on from the original's floats, and `changed` has the outputs that
    differ when the fused model runs by itself. `changed_by_optimiser` has those that differ only
    where onnxruntime rewrites the graphs.
    """

    label: str
    inputs: dict[str, tuple[int, ...]]
    outputs: tuple[Comparison, ...]
    crossings: tuple[Crossing, ...] = ()
    changed: tuple[Comparison, ...] = ()
    changed_by_optimiser: tuple[Comparison, ...] = ()

    @property
    def differing(self) -> tuple[Comparison, ...]:
        return tuple(output for output in self.outputs if output.difference)

    def lines(self) -> Iterator[str]:
        yield shapes_line(self.label, self.inputs)
        yield from (f"  {crossing}" for crossing in self.crossings)
        yield from (f"  so {_change(output)}" for output in self.changed)
        if self.changed:
            yield "  going on from the original's floats:"
        yield from columns(
            [(c.name, f"{c.dtype}{list(c.shape)}", _verdict(c)) for c in self.outputs]
        )


def shapes_line(label: str, inputs: Mapping[str, Sequence[int]]) -> str:
    return f"{label}: " + ", ".join(f"{name} {list(shape)}" for name, shape in inputs.items())


def _change(output: Comparison) -> str:
    gap = output.absolute_error
    return f"{output.difference}, by up to {gap:.3g}" if gap else str(output.difference)


def _verdict(output: Comparison) -> str:
    if output.difference:
        error = f" (error {output.error:.1e}, limit {output.tolerance:g})" if output.error else ""
        return f"DIFFERS{error}: {output.difference}"
    if not output.compared:
        return "nothing to compare"
    if output.error is None:
        return "equal"
    absolute = f"absolute {output.absolute_error:.1e}"
    return f"error {output.error:.1e} (limit {output.tolerance:g}), {absolute}"


@dataclass(frozen=True)
class Failure:
    """`layer` names the first fused node that diverges on the original's own inputs to it."""

    reason: str
    layer: str | None = None
    saved: str | None = None  # the folder that has the failing input


@dataclass(frozen=True)
class Verification:
    """True if it passed."""

    backend: str
    trials: tuple[Trial, ...]
    failure: Failure | None = None
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return self.failure is None

    def __bool__(self) -> bool:
        return self.passed

    @property
    def crossings(self) -> tuple[Crossing, ...]:
        return tuple(crossing for trial in self.trials for crossing in trial.crossings)

    @property
    def changed(self) -> tuple[Comparison, ...]:
        """The outputs that differ, though only by crossings."""
        return tuple(output for trial in self.trials for output in trial.changed)

    @property
    def same_outputs(self) -> bool:
        return self.passed and not self.changed

    @property
    def summary(self) -> str:
        if self.failure:
            return self.failure.reason
        sets = counted(len(self.trials), "input set")
        errors = [c.error for trial in self.trials for c in trial.outputs if c.error is not None]
        scope = f"on {sets} with the {self.backend} back end"
        if errors:
            scope += f", largest error {max(errors):.1e}"
        parts = [f"same outputs {scope}"]
        if self.changed:
            kinds = " and a ".join(sorted({crossing.kind for crossing in self.crossings}))
            changes = listed([*map(_change, self.changed)], _MAX_LISTED)
            parts = [
                f"rounding at a {kinds} changed outputs: {changes}",
                f"all else agrees {scope}",
            ]
        if optimised := [output for trial in self.trials for output in trial.changed_by_optimiser]:
            parts.append(
                "that is as the graphs are written: with onnxruntime's optimiser on, "
                + _change(max(optimised, key=lambda output: output.error or math.inf))
            )
        return "; ".join([*parts, *self.notes])

    def to_json(self) -> str:
        verdict = {"passed": self.passed, "same_outputs": self.same_outputs}
        content = {"version": SCHEMA_VERSION, **verdict, "summary": self.summary}
        return json.dumps(content | dataclasses.asdict(self), indent=2) + "\n"

    def __str__(self) -> str:
        lines = [line for trial in self.trials for line in trial.lines()]
        lines.append(f"{'Verified' if self.passed else 'FAILED'}: {self.summary}")
        if self.failure and self.failure.saved:
            lines.append(f"The failing input is in {self.failure.saved}")
        return "\n".join(map(printable, lines))
