"""What a run fused, and why not the rest."""

from __future__ import annotations

import dataclasses
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from companionforge_rewrite.registry import DOMAIN, FLOATS, limits_of
from companionforge_rewrite.terminal import counted, listed, printable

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

    @classmethod
    def of_opset(cls, opset: int, least: int) -> Miss:
        has = f"opset {opset}" if opset else "no standard opset"
        reason = f"the model has {has}, and nothing is fused below opset {least}"
        convert = f"onnx.version_converter.convert_version(model, {least})"
        return cls("", "", "", "", reason, f"Export it with a later one, or use {convert}.")

    def __str__(self) -> str:
        if not self.op:
            return printable(f"{self.reason}. {self.advice}")
        return printable(f"{self.op} {self.node!r} ({self.rule}): {self.reason}")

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
class Race:
    """A ScatterND with a reduction whose indices may repeat."""

    node: str
    op: str
    function: str
    reason: str
    advice: str

    @classmethod
    def of(cls, name: str, function: str, node: ir.Node) -> Race:
        reduction, dtype = node.attributes.get_string("reduction"), node.outputs[0].dtype
        what = f"{reduction!r}" + (f" on {dtype.name.lower()}" if dtype else "")
        reason = (
            f"with reduction {what}, onnxruntime's threads race where an index repeats, "
            "and give wrong numbers"
        )
        cure = "Write it as ScatterElements, as PyTorch exports scatter_add and scatter_reduce"
        if dtype in FLOATS and reduction != "mul":
            cure = "Fuse it with `cf-rewrite optimize`"
        advice = f"{cure}. Or open the model with create_session, or intra_op_num_threads=1."
        return cls(name, node.op_type, function, reason, advice)


def race_lines(races: Sequence[Race], most: int | None) -> Iterator[str]:
    groups = defaultdict(list)
    for race in races:
        groups[race.op, race.reason, race.advice].append(race.node)
    yield from [f"Racing scatters: {len(races)}"] * bool(races)
    for (op, reason, advice), nodes in groups.items():
        yield from map(printable, (f"  {op}: {reason}", f"    {listed(nodes, most)}"))
        yield f"    {advice}"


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
    races: tuple[Race, ...] = ()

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
        entries += [list(race_lines(self.races, None))] * bool(self.races)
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
        lines += race_lines(self.races, MAX_LISTED_MISSES)
        lines.append(f"Nodes: {self.nodes_before} -> {self.nodes_after}")
        return "\n".join([*lines, printable(f"Numerics: {self.numerics}")])


def _module_of(node: ir.Node) -> str:
    """The PyTorch module that a node came from, as either exporter records it."""
    if scopes := re.findall(
        r"'([^']*)'", node.metadata_props.get("pkg.torch.onnx.name_scopes", "")
    ):
        return "".join(scopes[-2:-1])  # the last is the op's own name
    return ".".join((node.name or "").split("/")[1:-1])
