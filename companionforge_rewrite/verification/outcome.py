"""What a verification found."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from companionforge_rewrite.comparison import Comparison
from companionforge_rewrite.report import SCHEMA_VERSION
from companionforge_rewrite.terminal import columns, counted, printable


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
    """One set of inputs. After a crossing, `outputs` go on from the original's floats."""

    label: str
    inputs: dict[str, tuple[int, ...]]
    outputs: tuple[Comparison, ...]
    crossings: tuple[Crossing, ...] = ()

    def lines(self) -> Iterator[str]:
        yield shapes_line(self.label, self.inputs)
        rows = [(c.name, f"{c.dtype}{list(c.shape)}", _verdict(c)) for c in self.outputs]
        yield from columns(rows)
        yield from (f"  {crossing}" for crossing in self.crossings)


def shapes_line(label: str, inputs: Mapping[str, Sequence[int]]) -> str:
    return f"{label}: " + ", ".join(f"{name} {list(shape)}" for name, shape in inputs.items())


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
    def summary(self) -> str:
        sets = counted(len(self.trials), "input set")
        errors = [c.error for trial in self.trials for c in trial.outputs if c.error is not None]
        parts = [f"same outputs on {sets} with the {self.backend} back end"]
        if errors:
            parts.append(f"largest error {max(errors):.1e}")
        if kinds := sorted({crossing.kind for crossing in self.crossings}):
            parts.append(f"apart from rounding at a {' and a '.join(kinds)}")
        return self.failure.reason if self.failure else "; ".join([", ".join(parts), *self.notes])

    def to_json(self) -> str:
        content = {"version": SCHEMA_VERSION, "passed": self.passed, **dataclasses.asdict(self)}
        return json.dumps(content, indent=2) + "\n"

    def __str__(self) -> str:
        lines = [line for trial in self.trials for line in trial.lines()]
        lines.append(f"{'Verified' if self.passed else 'FAILED'}: {self.summary}")
        if self.failure and self.failure.saved:
            lines.append(f"The failing input is in {self.failure.saved}")
        return "\n".join(map(printable, lines))
