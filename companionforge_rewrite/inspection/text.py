"""An inspection for a terminal."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from companionforge_rewrite.engine.run import MIN_OPSET
from companionforge_rewrite.report import Miss, race_lines
from companionforge_rewrite.terminal import columns, counted, listed, printable

if TYPE_CHECKING:
    from companionforge_rewrite.inspection.findings import Finding, Support
    from companionforge_rewrite.inspection.memory import Memory
    from companionforge_rewrite.inspection.summary import Inspection, Port

MAX_LISTED = 8
WIDTH = 100


def in_units(count: int) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
    power = min(max(count.bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{count / 1024**power:.1f} {units[power]}" if power else f"{count} B"


def render(found: Inspection, full: bool) -> str:
    most = None if full else MAX_LISTED
    blocks = [_contents(found, most), _memory(found, most)]
    blocks += [race_lines(found.races, most)] if found.races else []
    blocks += [_support(found.target, most)] if found.target else []
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks)


def _shape(dims: Iterable[object] | None) -> str:
    return "" if dims is None else f"[{', '.join('?' if d is None else str(d) for d in dims)}]"


def _cut(lines: list[str], most: int | None) -> list[str]:
    more = len(lines) - len(lines[:most])
    return lines[:most] + [f"  and {more} more: see --all"] * bool(more)


def _ports(ports: Iterable[Port]) -> list[str]:
    return columns(
        (port.name, port.type or "?", _shape(port.shape), "has a default" * port.has_default)
        for port in sorted(ports, key=lambda port: port.has_default)
    )


def _contents(found: Inspection, most: int | None) -> Iterator[str]:
    opsets = ", ".join(f"{domain} {version}" for domain, version in found.opsets.items())
    yield f"IR version {found.ir_version}" + f", from {found.producer}" * bool(found.producer)
    yield f"Opsets: {opsets}"
    if (opset := found.opsets.get("ai.onnx", MIN_OPSET)) < MIN_OPSET:
        yield f"  {Miss.of_opset(opset, MIN_OPSET)}"
    required = sum(not port.has_default for port in found.inputs)
    yield from ("Inputs", *_cut(_ports(found.inputs), most and most + required))
    yield from ("Outputs", *_ports(found.outputs))
    functions = f", with those of {counted(found.functions, 'function')}" * bool(found.functions)
    yield f"Nodes: {found.nodes:,}{functions}"
    counts = ", ".join(f"{printable(op)}={count}" for op, count in found.op_counts.items())
    yield from textwrap.wrap(counts, WIDTH, initial_indent="  ", subsequent_indent="  ")
    yield f"Fused layers: {len(found.layers)}"
    kinds = Counter((layer.op, layer.form) for layer in found.layers)
    if most is None:
        yield from columns((e.node, e.op, e.form, "; ".join(e.limits)) for e in found.layers)
    else:
        yield from (f"  {count} x {op}, {form} form" for (op, form), count in kinds.items())
    weights = found.weights
    external = f", {in_units(weights.external_bytes)} external" * bool(weights.external_bytes)
    yield (
        f"Weights: {in_units(weights.bytes)}{external} "
        f"({counted(weights.elements, 'element')} in {counted(weights.tensors, 'tensor')})"
    )
    yield from columns((dtype, in_units(size)) for dtype, size in weights.bytes_by_dtype.items())


def _memory(found: Inspection, most: int | None) -> Iterator[str]:
    if (memory := found.memory) is None:
        options = " ".join(f"--dim {name}=SIZE" for name in found.unbound)
        yield f"Peak activation memory: give {options}"
        return
    yield f"Peak activation memory: {_figure(memory)}"
    yield f"Largest at the peak, in {memory.peak_node or 'the inputs'}"
    yield from columns(
        (
            each.name,
            each.op,
            each.dtype or "?",
            _shape(each.shape),
            _about(each.is_exact, each.bytes),
        )
        for each in memory.largest
    )
    if memory.sizes:
        yield "Sizes that depend on the data (set one with --dim NAME=SIZE)"
        rows = (
            (size.name, size.op, size.assumed, size.basis, _limit(size.basis, size.at_most))
            for size in sorted(memory.sizes, key=lambda size: size.basis != "unknown")
        )
        yield from _cut(columns(rows), most)
    if memory.unshaped:
        yield f"Left out, as their shapes are unknown: {listed(memory.unshaped, most)}"


def _about(is_exact: bool, size: int) -> str:
    return "about " * (not is_exact) + in_units(size)


def _limit(basis: str, at_most: int | None) -> str:
    return f"at most {at_most}" if basis == "guess" else ""


def _figure(memory: Memory) -> str:
    estimate, least = in_units(memory.estimate), in_units(memory.at_least)
    if memory.at_most is None:
        return f"about {estimate} without what is unknown (at least {least}, and no upper bound)"
    if memory.at_least == memory.at_most:
        return estimate
    if memory.estimate == memory.at_most:
        return f"at most {estimate} (at least {least})"
    return f"about {estimate} (at least {least}, at most {in_units(memory.at_most)})"


def _findings(findings: Iterable[Finding], most: int | None) -> Iterator[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for each in findings:
        groups.setdefault((each.op, each.reason), []).append(each.node)
    for (op, reason), nodes in groups.items():
        yield f"  {op}: {reason}" if op else f"  {reason}"
        if op:
            yield f"    {listed(nodes, most)}"


def _support(support: Support, most: int | None) -> Iterator[str]:
    faults = len(support.unsupported)
    yield f"{support.name} {support.version}: {faults or 'nothing'} unsupported"
    yield from _findings(support.unsupported, most)
    if support.doubts:
        yield from ("In doubt", *_findings(support.doubts, most))
    if support.plugins:
        yield "Plugins needed"
        yield from columns(
            (
                f"{plugin.namespace}::" * bool(plugin.namespace) + plugin.name,
                f"version {plugin.version}" * bool(plugin.version),
                counted(plugin.nodes, "node"),
                plugin.source,
            )
            for plugin in support.plugins
        )
