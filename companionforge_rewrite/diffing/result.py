"""What a diff found, as text, JSON and Markdown."""

from __future__ import annotations

import enum
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from companionforge_rewrite.diffing.outline import Kind, Node, Outline
from companionforge_rewrite.terminal import counted, printable

SCHEMA_VERSION = 1
MAX_TEXT_CHANGES = 20
MAX_MARKDOWN_CHANGES = 50
MAX_DETAILS = 5
MAX_LINE = 160  # with the two above, under the 65,536 characters of a GitHub comment


class ChangeKind(enum.StrEnum):
    """In the order of a report."""

    LOST_FUSION = "lost_fusion"
    INTERFACE = "interface"
    VERSION = "version"
    FUSION = "fusion"
    REPLACED = "replaced"
    REMOVED = "removed"
    ADDED = "added"
    CHANGED = "changed"
    CONSTANT = "constant"
    SHARING = "sharing"
    WEIGHT = "weight"

    @property
    def words(self) -> str:
        return self.replace("_", " ")

    @property
    def tone(self) -> str:
        if self in (ChangeKind.LOST_FUSION, ChangeKind.INTERFACE, ChangeKind.REMOVED):
            return "red"
        return "green" if self in (ChangeKind.FUSION, ChangeKind.ADDED) else "yellow"


_FAILING = {
    "any": set(ChangeKind),
    "interface": {ChangeKind.INTERFACE},
    "lost-fusions": {ChangeKind.LOST_FUSION},
    "none": set(),
}
_ANSI = {"red": 31, "green": 32, "yellow": 33}


def clipped(text: str, length: int = MAX_LINE) -> str:
    """Anyone's text as one short line. The end of a name tells as much as its start."""
    text, half = printable(text), (length - 3) // 2
    return text if len(text) <= length else f"{text[:half]}...{text[-half:]}"


def _code(text: str) -> str:
    """A Markdown code span, in which no name is markup, a link or a mention."""
    text = clipped(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


@dataclass(frozen=True)
class Change:
    kind: ChangeKind
    summary: str
    details: tuple[str, ...] = ()
    where: str = ""  # the subgraph or function, if it is in one
    before: tuple[Node, ...] = field(default=(), repr=False)
    after: tuple[Node, ...] = field(default=(), repr=False)
    largest_difference: float | None = None
    # Pairs of the unchanged nodes that read it, which show its place on a side where it is not.
    exits: tuple[tuple[Node, Node], ...] = field(default=(), repr=False)
    # Those that its nodes are in, if it was found with functions inlined.
    outlines: tuple[Outline, Outline] | None = field(default=None, repr=False, compare=False)

    def notes(self) -> list[str]:
        """The details, kept short."""
        lines = [f"in {self.where}"] * bool(self.where) + list(self.details)
        if (more := len(lines) - MAX_DETAILS) > 0:
            lines[MAX_DETAILS - 1 :] = [f"and {more + 1} more"]
        return lines

    def _content(self) -> dict[str, object]:
        def listed(nodes: tuple[Node, ...]) -> list[dict[str, str]]:
            return [
                {"op": node.op, "name": node.name}
                if node.kind is Kind.OP
                else {"op": node.kind, "name": node.name if node.kind is Kind.CONSTANT else node.op}
                for node in nodes
            ]

        largest = self.largest_difference
        return {
            "kind": self.kind,
            "summary": self.summary,
            "details": self.details,
            "where": self.where,
            "before": listed(self.before),
            "after": listed(self.after),
            "largest_difference": "inf" if largest == math.inf else largest,
        }


@dataclass(frozen=True)
class Diff:
    """The changes from `before` to `after`, which are names. It is true if there are any."""

    before: str
    after: str
    changes: tuple[Change, ...]
    outlines: tuple[Outline, Outline] = field(repr=False)

    @property
    def same(self) -> bool:
        return not self.changes

    @property
    def counts(self) -> dict[str, int]:
        """The number of changes of each kind."""
        return dict(Counter(change.kind.value for change in self.changes))

    @property
    def verdict(self) -> str:
        counts = ", ".join(f"{n} {ChangeKind(kind).words}" for kind, n in self.counts.items())
        return f"{counted(len(self.changes), 'change')} ({counts})" if self else "the same"

    def fails(self, *on: str) -> bool:
        """Whether some change is among "any" (the default), "interface" and "lost-fusions"."""
        if unknown := [name for name in on if name not in _FAILING]:
            raise ValueError(f"cannot fail on {unknown[0]!r}: choose from {', '.join(_FAILING)}")
        return any(c.kind in _FAILING[name] for name in on or ["any"] for c in self.changes)

    def to_text(self, *, colour: bool = False) -> str:
        lines = [printable(f"{self.before} -> {self.after}: {self.verdict}")]
        for change in self.changes[:MAX_TEXT_CHANGES]:
            word = change.kind.words
            if colour:
                word = f"\x1b[1;{_ANSI[change.kind.tone]}m{word}\x1b[0m"
            lines.append(f"{word}: {clipped(change.summary)}")
            lines += [f"    {clipped(note)}" for note in change.notes()]
        return "\n".join([*lines, *self._rest(MAX_TEXT_CHANGES), ""])

    def to_markdown(self) -> str:
        lines = [f"### Graph diff: {self.verdict}", ""]
        lines += [f"From {_code(self.before)} to {_code(self.after)}.", ""]
        for change in self.changes[:MAX_MARKDOWN_CHANGES]:
            lines.append(f"- **{change.kind.words}** {_code(change.summary)}")
            lines += [f"  - {_code(note)}" for note in change.notes()]
        lines += [f"- {line}" for line in self._rest(MAX_MARKDOWN_CHANGES)]
        return "\n".join(lines).rstrip() + "\n"

    def to_json(self) -> str:
        content = {
            "version": SCHEMA_VERSION,
            "before": self.before,
            "after": self.after,
            "same": self.same,
            "counts": self.counts,
            "changes": [change._content() for change in self.changes],
        }
        return json.dumps(content, indent=2) + "\n"

    def to_html(self) -> str:
        """One page that needs no other file, with each changed region drawn before and after."""
        from companionforge_rewrite.diffing.page import render  # it loads Graphviz

        return render(self)

    def _rest(self, shown: int) -> Iterator[str]:
        if (more := len(self.changes) - shown) > 0:
            yield f"and {more} more, which `--format json` lists"

    def __bool__(self) -> bool:
        return bool(self.changes)

    def __str__(self) -> str:
        return self.to_text().rstrip()
