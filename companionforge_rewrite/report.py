"""What a run fused, and why not the rest."""

from __future__ import annotations

import dataclasses
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from companionforge_rewrite.registry import DOMAIN, limits_of
from companionforge_rewrite.terminal import counted, printable

SCHEMA_VERSION = 1
MAX_LISTED_MISSES = 10


@dataclass(frozen=True)
class Layer:
    """One fusion. `notes` say why rules for a more specific form did not apply."""

    rule: str
    op: str
    form: str | None
    node: str
    module: str
    replaced: tuple[str, ...]
    limits: tuple[str, ...]
    notes: tuple[str, ...]

    @classmethod
    def of(
        cls,
        rule: str,
        nodes: Sequence[ir.Node],
        source: ir.Node,
        replaced: Iterable[ir.Node],
        notes: Iterable[str] = (),
    ) -> Layer:
        """Describe a rewrite by its fused node, or else by its last."""
        node = next((node for node in nodes if node.domain == DOMAIN), nodes[-1])
        form = node.attributes.get_string("form") if node.domain == DOMAIN else None
        return cls(
            rule,
            node.op_type,
            form,
            node.name or "",
            _module_of(source),
            tuple(old.name or old.op_type for old in replaced),
            tuple(limits_of(node)) if form else (),
            tuple(notes),
        )

    @property
    def kind(self) -> str:
        return f"{self.op}{f', {self.form} form' if self.form else ''} ({self.rule})"

    def explain(self) -> Iterator[str]:
        yield f"{self.node or 'A layer'}: {self.kind}"
        if self.module:
            yield f"  module: {self.module}"
        if self.replaced:
            yield f"  replaces {len(self.replaced)} nodes, ending in {self.replaced[-1]}"
        yield from (f"  assumes: {limit}" for limit in self.limits)
        yield from (f"  not {note}" for note in self.notes)


@dataclass(frozen=True)
class Miss:
    """Something that resembles a sparse layer and was left as it was."""

    rule: str
    node: str
    op: str
    module: str
    reason: str
    advice: str

    @classmethod
    def of(cls, rule: str, node: ir.Node, message: str) -> Miss:
        reason, _, advice = message.partition("\n")
        return cls(rule, node.name or "", node.op_type, _module_of(node), reason, advice)

    def __str__(self) -> str:
        place = f"{self.op} {self.node!r} ({self.rule}): " if self.op else ""
        return printable(place + self.reason)

    def explain(self) -> Iterator[str]:
        yield f"{self.node or self.op or 'The model'}: not fused" + f" ({self.rule})" * bool(
            self.rule
        )
        for label, text in (
            ("module", self.module),
            ("because", self.reason),
            ("change", self.advice),
        ):
            if text:
                yield f"  {label}: {text}"


@dataclass(frozen=True)
class Combination:
    """A rewrite of a node that was already fused."""

    rule: str
    node: str


@dataclass(frozen=True)
class Report:
    layers: tuple[Layer, ...]
    misses: tuple[Miss, ...]
    nodes_before: int
    nodes_after: int
    combined: tuple[Combination, ...] = ()
    verified: bool = False
    numerics: str = "not checked"

    @property
    def changed(self) -> bool:
        return bool(self.layers or self.combined)

    @property
    def counts(self) -> dict[str, int]:
        """The number of layers fused into each op."""
        return dict(Counter(layer.op for layer in self.layers))

    def checked(self, evidence: str) -> Report:
        return dataclasses.replace(self, verified=True, numerics=f"checked, {evidence}")

    def to_json(self) -> str:
        content = {"version": SCHEMA_VERSION, "counts": self.counts, **dataclasses.asdict(self)}
        return json.dumps(content, indent=2) + "\n"

    def explain(self) -> str:
        """Every layer and near miss in full."""
        later = defaultdict(list)
        for combination in self.combined:
            later[combination.node].append(f"  then: {combination.rule}")
        entries = [[*layer.explain(), *later[layer.node]] for layer in self.layers]
        entries += [list(miss.explain()) for miss in self.misses]
        blocks = ["\n".join(map(printable, entry)) for entry in entries]
        blocks = blocks or ["Nothing in the model resembles a sparse layer."]
        return "\n\n".join([*blocks, printable(f"Numerics: {self.numerics}")])

    def __str__(self) -> str:
        kinds = Counter(layer.kind for layer in self.layers)
        lines = [f"Fused {counted(len(self.layers), 'layer')}"]
        lines += [printable(f"  {count} x {kind}") for kind, count in kinds.items()]
        if rules := Counter(combination.rule for combination in self.combined):
            lines += ["Combined", *(printable(f"  {n} x {rule}") for rule, n in rules.items())]
        if self.misses:
            lines += ["Not fused", *(f"  {miss}" for miss in self.misses[:MAX_LISTED_MISSES])]
        if (more := len(self.misses) - MAX_LISTED_MISSES) > 0:
            lines.append(f"  and {more} more: see `cf-rewrite explain`")
        lines.append(f"Nodes: {self.nodes_before} -> {self.nodes_after}")
        return "\n".join([*lines, printable(f"Numerics: {self.numerics}")])


def _module_of(node: ir.Node) -> str:
    """The PyTorch module that a node came from, as either exporter records it."""
    if scopes := re.findall(
        r"'([^']*)'", node.metadata_props.get("pkg.torch.onnx.name_scopes", "")
    ):
        return "".join(scopes[-2:-1])  # the last is the op's own name
    return ".".join((node.name or "").split("/")[1:-1])
