"""`diff` and `snapshot`."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from companionforge_rewrite.errors import CompanionforgeError

FORMATS = {".txt": "text", ".json": "json", ".md": "markdown", ".html": "html"}


def _diff(arguments: argparse.Namespace) -> int:
    from companionforge_rewrite import diffing, files

    inputs, target = (arguments.before, arguments.after), arguments.output
    if target and target.suffix not in FORMATS:
        # So that no slip can make it overwrite a model's weights.
        raise CompanionforgeError(f"the report {target} must end in one of {', '.join(FORMATS)}")
    if target:
        files.check_apart(target, *inputs)
    result = diffing.diff(
        *inputs, ignore_weights=arguments.ignore_weights, atol=arguments.atol, rtol=arguments.rtol
    )
    form = arguments.format or (FORMATS[target.suffix] if target else "text")
    if target:
        with files.staged(target) as draft:
            draft.write_bytes(getattr(result, f"to_{form}")().encode())
    if target or form == "text":
        is_terminal = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        colour = {"auto": is_terminal, "always": True, "never": False}[arguments.color]
        print(result.to_text(colour=colour), end="")
    else:
        sys.stdout.buffer.write(getattr(result, f"to_{form}")().encode())
    return int(result.fails(*arguments.fail_on))


def _snapshot(arguments: argparse.Namespace) -> None:
    from companionforge_rewrite import diffing

    text = diffing.snapshot(arguments.model, arguments.output)
    if arguments.output is None:
        sys.stdout.buffer.write(text.encode())


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    diff = commands.add_parser(
        "diff",
        help="compare two models or snapshots by structure",
        epilog="The exit status is 0 if they are the same, 1 if they differ, and 2 on trouble.",
    )
    diff.set_defaults(run=_diff)
    diff.add_argument("before", metavar="A", type=Path, help="the old model or snapshot")
    diff.add_argument("after", metavar="B", type=Path, help="the new one")
    diff.add_argument("--format", choices=FORMATS.values(), help="default: by -o's ending, or text")
    diff.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        type=Path,
        help="write the report here, and print the text",
    )
    diff.add_argument(
        "--fail-on",
        choices=("any", "interface", "lost-fusions", "none"),
        action="append",
        default=[],
        help="the changes that give exit status 1 (repeatable; default: any)",
    )
    diff.add_argument("--ignore-weights", action="store_true", help="compare only weights' types")
    diff.add_argument("--atol", metavar="X", type=float, help="let each weight move by X")
    diff.add_argument("--rtol", metavar="X", type=float, help="and by X times its old size")
    diff.add_argument("--color", choices=("auto", "always", "never"), default="auto")

    snapshot = commands.add_parser(
        "snapshot", help="write a small description of a model, to commit and to diff against"
    )
    snapshot.set_defaults(run=_snapshot)
    snapshot.add_argument("model", metavar="MODEL", type=Path, help="the model to describe")
    snapshot.add_argument(
        "-o", "--output", metavar="FILE.json", type=Path, help="default: standard output"
    )
