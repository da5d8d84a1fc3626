"""Imports run as the table in docs/architecture.md says."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
LIBRARY, RULES = "companionforge_rewrite", "companionforge_rules"


def layers():
    table = (ROOT / "docs/architecture.md").read_text().partition("## Layout")[2]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    return re.findall(r"`(\w+)(?:/|\.py)`", " ".join(cells))


def imports(folder, package):
    """Each import, even in a function, as the dotted parts of the importer and of what it takes."""
    for path in sorted((ROOT / folder).rglob("*.py")):
        module = (package, *path.relative_to(ROOT / folder).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((module, tuple(alias.name.split("."))) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = (*module[: -node.level], *filter(None, (node.module or "").split(".")))
                yield from ((module, (*base, alias.name)) for alias in node.names)


def test_the_table_lists_each_part_once():
    parts = {path.stem for path in (ROOT / LIBRARY).glob("[a-z]*.py")}
    parts |= {path.parent.name for path in (ROOT / LIBRARY).glob("*/__init__.py")}
    assert sorted(layers()) == sorted({"rules", *parts})


def test_the_library_imports_only_what_is_lower():
    order = ["__main__", *layers()]
    order.insert(order.index("cli") + 1, "__init__")  # commands may use the package's own names
    upward = [
        (".".join(module), ".".join(taken))
        for module, taken in imports(LIBRARY, LIBRARY)
        if taken[0] in (RULES, "rules")
        or (taken[0] == LIBRARY and (*taken, "__init__")[1] not in order[order.index(module[1]) :])
    ]
    assert upward == []


def test_the_rules_use_the_public_parts_and_form_no_cycle():
    public = {"analysis", "cube_cases", "graphs", "ops", "registry", "scatters"}
    uses = defaultdict(set)
    for module, taken in imports("rules", RULES):
        if taken[0] == LIBRARY:
            assert len(taken) == 1 or taken[1] in public or taken[1] not in layers(), module
            assert not any(part.startswith("_") for part in taken), module
        elif taken[0] == RULES and taken[1] != module[1]:
            uses[module[1]].add(taken[1])
    assert uses
    graphlib.TopologicalSorter(uses).prepare()
