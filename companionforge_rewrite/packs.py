"""Rule packs: finding them, and choosing among their rules."""

from __future__ import annotations

import fnmatch
import importlib.metadata
import pkgutil
import runpy
from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import RewriteRule, RewriteRuleSet

from companionforge_rewrite.engine.rule import StagedRule
from companionforge_rewrite.engine.run import run_rules
from companionforge_rewrite.errors import RuleError

ENTRY_POINTS = "companionforge_rewrite.rules"

Rules = RewriteRule | RewriteRuleSet | Iterable[RewriteRule]


def as_list(rules: Rules) -> list[RewriteRule]:
    found = list(rules) if isinstance(rules, Iterable) else [rules]
    for rule in found:
        if not isinstance(rule, RewriteRule):
            raise RuleError(f"expected onnxscript RewriteRules, not {type(rule).__name__}")
    return found


class RulePack(RewriteRuleSet):
    """A RewriteRuleSet whose rules may belong to stages."""

    def __init__(self, rules: Rules) -> None:
        super().__init__(as_list(rules))

    def __len__(self) -> int:
        return len(self.rules)

    def apply_to_model(self, model: ir.Model, **options: Any) -> int:
        return len(run_rules(model, self, **options).layers)


def builtin_rules() -> RulePack:
    """The rules that come with the toolkit."""
    return load_pack("builtin")


def load_pack(source: str) -> RulePack:
    """Load the `PACK` of `file.py` or of a module, `module:name`, or an installed pack by name."""
    try:
        if installed := importlib.metadata.entry_points(group=ENTRY_POINTS, name=source):
            found = installed[source].load()
        elif source.endswith(".py"):
            found = runpy.run_path(source).get("PACK")
        else:
            found = pkgutil.resolve_name(source if ":" in source else f"{source}:PACK")
    except (Exception, SystemExit) as error:  # a pack is the user's code, and may raise anything
        raise RuleError(
            f"cannot load rules from {source!r}: {type(error).__name__}: {error}"
        ) from error
    if found is None or not (rules := as_list(found)):
        raise RuleError(f"{source!r} defines no PACK of rules")
    return RulePack(rules)


def matching(rules: Sequence[RewriteRule], globs: Sequence[str]) -> set[RewriteRule]:
    found: set[RewriteRule] = set()
    for glob in [globs] if isinstance(globs, str) else globs:
        hits = [rule for rule in rules if fnmatch.fnmatchcase(rule.name or "", glob)]
        if not hits:
            raise RuleError(f"no rule's name matches {glob!r}")
        found.update(hits)
    return found


def choose(
    rules: Rules | None, only: Sequence[str] = (), skip: Sequence[str] = ()
) -> list[RewriteRule]:
    """Filter rules, by default the built-in ones, by globs on their names.

    `only` narrows each stage in which it matches a rule, and leaves the other stages whole, since
    a fusion needs all of them: `conv.*` keeps the canonicalising rules.
    """
    every = as_list(builtin_rules() if rules is None else rules)
    kept = matching(every, only) if only else set(every)
    if narrowed := {rule.stage for rule in kept if isinstance(rule, StagedRule)}:
        kept |= {r for r in every if isinstance(r, StagedRule) and r.stage not in narrowed}
    kept -= matching(every, skip)
    return [rule for rule in every if rule in kept]
