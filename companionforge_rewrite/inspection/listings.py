"""Our ops and rules as plain data, for the command line and the reference pages alike."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from companionforge_rewrite import registry
from companionforge_rewrite.engine.rule import Stage, StagedRule
from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.inspection.summary import SCHEMA_VERSION
from companionforge_rewrite.packs import Rules, choose, matching
from companionforge_rewrite.runtime import BACKENDS
from companionforge_rewrite.terminal import columns


@dataclass(frozen=True)
class OperandEntry:
    name: str
    dtypes: tuple[str, ...]
    axes: tuple[str, ...]
    doc: str


@dataclass(frozen=True)
class AttributeEntry:
    """`default` is written out, as JSON has no infinity."""

    name: str
    type: str
    required: bool
    default: str | None
    choices: tuple[str, ...]
    doc: str


@dataclass(frozen=True)
class FormEntry:
    name: str
    doc: str
    backends: tuple[str, ...]
    inputs: tuple[OperandEntry, ...]
    outputs: tuple[OperandEntry, ...]
    attributes: tuple[AttributeEntry, ...]


@dataclass(frozen=True)
class OpEntry:
    """`dtypes` are those of the first input, and `backends` run at least one form."""

    name: str
    domain: str
    since_version: int
    doc: str
    dtypes: tuple[str, ...]
    backends: tuple[str, ...]
    forms: tuple[FormEntry, ...]


@dataclass(frozen=True)
class RuleEntry:
    """A plain onnxscript rule has no `stage`, and runs before the others."""

    name: str
    stage: str | None
    doc: str


def list_ops(*names: str) -> list[OpEntry]:
    """The `com.companionforge` ops, or those that are named."""
    known = [op.name for op in registry.OPS]
    if unknown := [name for name in names if name not in known]:
        raise ContractError(f"unknown op {unknown[0]!r}: the ops are {', '.join(known)}")
    entries = []
    for op in (op for op in registry.OPS if op.name in (names or known)):
        forms = tuple(_form(op, form) for form in op.forms)
        backends = tuple(dict.fromkeys(name for form in forms for name in form.backends))
        dtypes = forms[0].inputs[0].dtypes
        entries.append(
            OpEntry(op.name, op.domain, op.since_version, op.doc, dtypes, backends, forms)
        )
    return entries


def _form(op: registry.Op, form: registry.Form) -> FormEntry:
    from companionforge_rewrite.kernels.forms import KERNELS  # optimising needs no kernels

    return FormEntry(
        form.name,
        form.doc,
        BACKENDS if (op.name, form.name) in KERNELS else (),  # a kernel serves every back end
        tuple(map(_operand, form.inputs)),
        tuple(map(_operand, form.outputs)),
        tuple(map(_attribute, form.attributes)),
    )


def _operand(operand: registry.Operand) -> OperandEntry:
    dtypes = tuple(dtype.name.lower() for dtype in operand.dtypes)
    return OperandEntry(operand.name, dtypes, operand.axes, operand.doc)


def _attribute(attribute: registry.Attribute) -> AttributeEntry:
    return AttributeEntry(
        attribute.name,
        attribute.type.name.lower(),
        attribute.required,
        None if attribute.default is None else str(attribute.default),
        attribute.choices,
        attribute.doc,
    )


def dtypes_of(operand: OperandEntry) -> str:
    """T stands for the dtype of the features."""
    is_features = operand.dtypes == tuple(dtype.name.lower() for dtype in registry.FLOATS)
    return "T" if is_features else " or ".join(operand.dtypes)


def list_rules(rules: Rules | None = None, globs: Sequence[str] = ()) -> list[RuleEntry]:
    """Rules, by default the built-in ones, in the order in which they are tried."""
    every = choose(rules)
    wanted = matching(every, globs) if globs else set(every)
    entries = [
        RuleEntry(rule.name or "", rule.stage.value, rule.doc.partition("\n")[0])
        if isinstance(rule, StagedRule)
        else RuleEntry(rule.name or "", None, "")
        for rule in every
        if rule in wanted
    ]
    order = [None, *(stage.value for stage in Stage)]
    return sorted(entries, key=lambda entry: order.index(entry.stage))


def to_json(kind: str, entries: Sequence[OpEntry | RuleEntry]) -> str:
    content = {"version": SCHEMA_VERSION, kind: [dataclasses.asdict(each) for each in entries]}
    return json.dumps(content, indent=2)


def rule_lines(rules: Sequence[RuleEntry]) -> list[str]:
    return columns(((rule.stage or "plain", rule.name, rule.doc) for rule in rules), indent="")


def op_lines(ops: Sequence[OpEntry], *, full: bool) -> Iterator[str]:
    """A line for each form, and with `full` one for each of its operands and attributes too."""
    for op in ops:
        yield from [""] * (op is not ops[0])
        yield f"{op.domain}::{op.name}, since version {op.since_version}"
        yield f"  dtypes: {', '.join(op.dtypes)}"
        yield f"  back ends: {', '.join(op.backends) or 'none'}"
        if not full:
            yield from columns((form.name, _signature(form)) for form in op.forms)
            continue
        yield f"  {op.doc}"
        for form in op.forms:
            yield from ("", f"  {form.name}: {form.doc}")
            yield from columns(_rows(form), indent="    ")


def _signature(form: FormEntry) -> str:
    sides = (", ".join(operand.name for operand in side) for side in (form.inputs, form.outputs))
    return " -> ".join(sides)


def _rows(form: FormEntry) -> Iterator[tuple[str, ...]]:
    for role, operands in (("input", form.inputs), ("output", form.outputs)):
        for each in operands:
            yield role, each.name, dtypes_of(each), f"[{', '.join(each.axes)}]", each.doc
    for attribute in form.attributes:
        default = "required" if attribute.required else attribute.default or ""
        yield "attribute", attribute.name, attribute.type, default, attribute.doc
