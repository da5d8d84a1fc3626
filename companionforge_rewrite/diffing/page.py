"""A diff as one HTML page, with no script and no outside file."""

from __future__ import annotations

from html import escape

from companionforge_rewrite.diffing.drawing import draw
from companionforge_rewrite.diffing.outline import readers_of
from companionforge_rewrite.diffing.result import Diff
from companionforge_rewrite.terminal import printable

MAX_DRAWN_CHANGES = 40

_STYLE = """
:root { color-scheme: light dark; --ink: #1f2328; --faint: #656d76; --line: #d0d7de; --paper: #fff;
  --shade: #f6f8fa; --red: #cf222e; --green: #1a7f37; --yellow: #9a6700 }
@media (prefers-color-scheme: dark) { :root { --ink: #e6edf3; --faint: #9198a1; --line: #3d444d;
  --paper: #0d1117; --shade: #151b23; --red: #ff7b72; --green: #3fb950; --yellow: #d29922 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 1400px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem; margin: 0 }
.red { --tone: var(--red) } .green { --tone: var(--green) } .yellow { --tone: var(--yellow) }
details { border: 1px solid var(--line); border-left: 4px solid var(--tone); border-radius: 6px;
  margin: 1rem 0 }
summary { padding: .5rem .8rem; background: var(--shade); border-radius: 6px; cursor: pointer }
summary b { color: var(--tone); margin-right: .5em }
ul { margin: .5rem 0; font: 13px/1.6 ui-monospace, monospace }
.sides { display: flex; flex-wrap: wrap }
figure { flex: 1 1 auto; min-width: 0; margin: 0; padding: .4rem .8rem;
  border-top: 1px solid var(--line) }
figcaption, figure p { color: var(--faint); font-size: 13px }
figure div { overflow: auto; text-align: center }
svg { max-width: 100%; font: 12px ui-monospace, monospace; text-anchor: middle }
rect { fill: var(--shade); stroke: var(--line) }
text { fill: var(--faint) }
path { fill: none; stroke: var(--faint) }
polygon { fill: var(--faint) }
.marked rect { stroke: var(--tone); fill: color-mix(in srgb, var(--tone) 12%, var(--paper)) }
.marked text { fill: var(--ink) }
text:first-of-type { font-weight: bold }
"""


def _text(text: str) -> str:
    return escape(printable(text))


def render(diff: Diff) -> str:
    outlines = [*diff.outlines, *next((c.outlines for c in diff.changes if c.outlines), ())]
    readers = readers_of([node for outline in outlines for node in outline.nodes])
    sections = []
    for number, change in enumerate(diff.changes):
        notes = [f"in {change.where}"] * bool(change.where) + list(change.details)
        body = f"<ul>{''.join(f'<li>{_text(note)}</li>' for note in notes)}</ul>" * bool(notes)
        if number < MAX_DRAWN_CHANGES and (change.before or change.after):
            sides = (
                ("Before", "red", change.before, [old for old, _ in change.exits]),
                ("After", "green", change.after, [new for _, new in change.exits]),
            )
            figures = (
                f'<figure class="{tone}"><figcaption>{word}</figcaption>'
                f"<div>{draw(marked, around, readers)}</div></figure>"
                for word, tone, marked, around in sides
            )
            body += f'<div class="sides">{"".join(figures)}</div>'
        sections.append(
            f'<details class="{change.kind.tone}"{" open" * (number < MAX_DRAWN_CHANGES)}><summary>'
            f"<b>{change.kind.words}</b> {_text(change.summary)}</summary>{body}</details>\n"
        )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Graph diff: {_text(diff.after)}</title>
<style>{_STYLE}</style>
<h1>Graph diff: {diff.verdict}</h1>
<p>From <code>{_text(diff.before)}</code> to <code>{_text(diff.after)}</code>.</p>
{"".join(sections)}</html>
"""
