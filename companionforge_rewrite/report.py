"""What a run fused, and why not the rest."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from companionforge_rewrite.registry import DOMAIN

SCHEMA_VERSION = 1
MAX_LISTED_MISSES = 10


@dataclass(frozen=True)
class Layer:
    """One fusion. `notes` say why rules for a more specific form did not apply."""

    rule: str
    op: str
    form: str | None
    node: str
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, rule: str, nodes: Sequence[ir.Node], notes: Iterable[str] = ()) -> Layer:
        """Describe a rewrite by its fused node, or else by its last."""
        node = next((node for node in nodes if node.domain == DOMAIN), nodes[-1])
        form = node.attributes.get_string("form") if node.domain == DOMAIN else None
        return cls(rule, node.op_type, form, node.name or "", tuple(notes))


@dataclass(frozen=True)
class Miss:
    """Something that resembles a sparse layer and was left as it was."""

    rule: str
    node: str
    op: str
    reason: str

    def __str__(self) -> str:
        place = f"{self.op} {self.node!r} ({self.rule}): " if self.op else ""
        return printable(place + self.reason)


@dataclass(frozen=True)
class Report:
    layers: tuple[Layer, ...]
    misses: tuple[Miss, ...]
    nodes_before: int
    nodes_after: int

    @property
    def counts(self) -> dict[str, int]:
        """The number of layers fused into each op."""
        return dict(Counter(layer.op for layer in self.layers))

    def to_json(self) -> str:
        content = {"version": SCHEMA_VERSION, "counts": self.counts, **dataclasses.asdict(self)}
        return json.dumps(content, indent=2) + "\n"

    def __str__(self) -> str:
        kinds = Counter((layer.op, layer.form, layer.rule) for layer in self.layers)
        lines = [f"Fused {len(self.layers)} layer{'s' * (len(self.layers) != 1)}"]
        for (op, form, rule), count in kinds.items():
            lines.append(printable(f"  {count} x {op}{f', {form} form' if form else ''} ({rule})"))
        if self.misses:
            lines += ["Not fused", *(f"  {miss}" for miss in self.misses[:MAX_LISTED_MISSES])]
        if (more := len(self.misses) - MAX_LISTED_MISSES) > 0:
            lines.append(f"  and {more} more, in the JSON report")
        return "\n".join([*lines, f"Nodes: {self.nodes_before} -> {self.nodes_after}"])


def printable(text: str) -> str:
    """Escape what a terminal would act on, as names in a model are anyone's text."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
