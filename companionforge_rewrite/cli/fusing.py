"""`optimize` and `explain`."""

from __future__ import annotations

import argparse
import contextlib
import warnings
from pathlib import Path
from typing import Any

import companionforge_rewrite as cf
from companionforge_rewrite.cli.progress import ProgressPrinter
from companionforge_rewrite.errors import ModelError, OpsetWarning


def _fuse(arguments: argparse.Namespace, target: Path | None, **checks: Any) -> cf.Report:
    from companionforge_rewrite.packs import load_pack

    rules = [*cf.builtin_rules(), *(rule for pack in arguments.rules for rule in load_pack(pack))]
    with warnings.catch_warnings(action="ignore", category=OpsetWarning):  # the report says it
        return cf.optimize_file(
            arguments.model,
            target,
            rules,
            only=arguments.only,
            skip=arguments.skip,
            progress=ProgressPrinter(),
            **checks,
        )


def _optimize(arguments: argparse.Namespace) -> None:
    from companionforge_rewrite import files

    source, target, report_path = arguments.model, arguments.output, arguments.report
    if target is None and not arguments.dry_run:
        arguments.parser.error("give -o OUT, or --dry-run")
    if report_path and report_path.suffix != ".json":
        # So that no slip can make it overwrite a model's weights.
        raise ModelError(f"the report's name must end in .json, unlike {report_path}")
    if report_path:
        files.check_apart(report_path, source, target or source)
    if target:
        files.check_apart(target, *arguments.inputs)
    # The report is staged first, so that a bad path for it fails before the model is written.
    with files.staged(report_path) if report_path else contextlib.nullcontext() as draft:
        report = _fuse(
            arguments,
            None if arguments.dry_run else target,
            expect=dict(arguments.expect),
            verify=arguments.inputs or arguments.verify or arguments.tolerance is not None,
            tolerance=arguments.tolerance,
        )
        if draft:
            draft.write_text(report.to_json())
    print(report.to_json() if arguments.json else f"{report}\n", end="")


def _explain(arguments: argparse.Namespace) -> None:
    report = _fuse(arguments, None)
    print(report.to_json() if arguments.json else f"{report.explain()}\n", end="")


def _expectation(text: str) -> tuple[str, int]:
    from companionforge_rewrite import registry

    op, _, count = text.partition("=")
    names = [known.name for known in registry.OPS]
    if op not in names or not count.isdecimal():
        raise argparse.ArgumentTypeError(
            f"{text!r} is not OP=COUNT, with OP one of {', '.join(names)}"
        )
    return op, int(count)


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    fusing = argparse.ArgumentParser(add_help=False)
    fusing.add_argument("model", metavar="IN", type=Path, help="the model to read")
    for flag, metavar, text in (
        ("--only", "GLOB", "narrow each stage that the glob matches in, as with 'conv.*'"),
        ("--skip", "GLOB", "leave these rules out"),
        ("--rules", "PACK", "add a rule pack: file.py, module, module:name or an installed name"),
    ):
        fusing.add_argument(
            flag, metavar=metavar, action="append", default=[], help=f"{text} (repeatable)"
        )
    fusing.add_argument("--json", action="store_true", help="print the report as JSON")

    optimize = commands.add_parser(
        "optimize", parents=[fusing], help="fuse a model's sparse layers"
    )
    optimize.set_defaults(run=_optimize, parser=optimize)
    optimize.add_argument("-o", "--output", metavar="OUT", type=Path, help="may be IN itself")
    optimize.add_argument("--dry-run", action="store_true", help="report, and write no model")
    optimize.add_argument("--report", metavar="FILE.json", type=Path, help="write the report")
    optimize.add_argument(
        "--expect",
        metavar="OP=COUNT",
        type=_expectation,
        action="append",
        default=[],
        help="exit 1 and write nothing if fewer layers of this op fuse (repeatable)",
    )
    optimize.add_argument(
        "--verify", action="store_true", help="exit 1 and write nothing if the outputs change"
    )
    optimize.add_argument(
        "--inputs",
        metavar="PATH",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        help="verify on these .npz files or test-data folders, and not on made-up inputs",
    )
    optimize.add_argument(
        "--tolerance",
        metavar="X",
        type=float,
        help="verify floats to this (default: by their dtype)",
    )

    explain = commands.add_parser(
        "explain",
        parents=[fusing],
        help="say what would fuse and on what terms, and why not the rest",
    )
    explain.set_defaults(run=_explain)
