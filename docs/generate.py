"""Write ops.md from the op registry and rules.md from the built-in rules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from companionforge_rewrite import Stage, list_ops, list_rules, registry
from companionforge_rewrite.inspection.listings import AttributeEntry, OperandEntry, dtypes_of

NOTICE = "<!-- Written by docs/generate.py. Edit the source, not this page. -->"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def operand_row(operand: OperandEntry) -> list[str]:
    return [f"`{operand.name}`", dtypes_of(operand), f"`[{', '.join(operand.axes)}]`", operand.doc]


def attribute_row(attribute: AttributeEntry) -> list[str]:
    default = "" if attribute.default is None else f"`{attribute.default}`"
    return [
        f"`{attribute.name}`",
        attribute.type,
        "required" if attribute.required else default,
        attribute.doc,
    ]


def ops_page() -> Iterator[str]:
    yield "# Ops"
    yield (
        f"The domain is `{registry.DOMAIN}`, version {registry.VERSION}. Every node has the string "
        "attributes `form`, which selects one of the signatures below, and "
        + " and ".join(f'`{name}="{value}"`' for name, value in registry.PLUGIN_ATTRIBUTES.items())
        + ", by which TensorRT finds a plugin. T is float32, float16 or bfloat16, the same "
        "throughout a node, and sums are made in float32."
    )
    for op in list_ops():
        yield from (f"## {op.name}", op.doc)
        for form in op.forms:
            yield from (f'### `form="{form.name}"`', form.doc)
            yield table(["input", "dtype", "shape", ""], map(operand_row, form.inputs))
            yield table(["output", "dtype", "shape", ""], map(operand_row, form.outputs))
            if form.attributes:
                yield table(
                    ["attribute", "type", "default", ""], map(attribute_row, form.attributes)
                )


def rules_page() -> Iterator[str]:
    yield "# Built-in rules"
    yield "Within a stage, rules are tried in this order. `--only` and `--skip` take these names."
    for stage in Stage:
        names: dict[str, list[str]] = {}
        for rule in list_rules():
            if rule.stage == stage.value:
                names.setdefault(rule.doc, []).append(f"`{rule.name}`")
        yield f"## {stage.value.capitalize()}"
        yield table(["rule", ""], ([", ".join(group), doc] for doc, group in names.items()))


def pages() -> dict[Path, str]:
    blocks = {"ops.md": ops_page(), "rules.md": rules_page()}
    return {
        Path(__file__).with_name(name): "\n\n".join([NOTICE, *page]) + "\n"
        for name, page in blocks.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
