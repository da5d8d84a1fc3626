"""`inspect`, `ops` and `rules`."""

from __future__ import annotations

import argparse
from pathlib import Path


def _inspect(arguments: argparse.Namespace) -> int:
    from companionforge_rewrite.inspection import inspect

    found = inspect(arguments.model, dict(arguments.dim), arguments.target)
    print(found.to_json() if arguments.json else f"{found.to_text(full=arguments.all)}\n", end="")
    return int(bool(found.target and found.target.unsupported))


def _ops(arguments: argparse.Namespace) -> None:
    from companionforge_rewrite.inspection import listings

    ops = listings.list_ops(*arguments.names)
    lines = listings.op_lines(ops, full=bool(arguments.names))
    print(listings.to_json("ops", ops) if arguments.json else "\n".join(lines))


def _rules(arguments: argparse.Namespace) -> None:
    from companionforge_rewrite.inspection import listings
    from companionforge_rewrite.packs import builtin_rules, load_pack

    added = (rule for pack in arguments.rules for rule in load_pack(pack))
    rules = listings.list_rules([*builtin_rules(), *added], arguments.globs)
    lines = listings.rule_lines(rules)
    print(listings.to_json("rules", rules) if arguments.json else "\n".join(lines))


def _dim(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SIZE, as in n=20000")
    return name, int(size)


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    inspect = commands.add_parser(
        "inspect", help="show what a model holds, the memory it takes, and where it runs"
    )
    inspect.set_defaults(run=_inspect)
    inspect.add_argument("model", metavar="MODEL", type=Path, help="the model to read")
    inspect.add_argument(
        "--dim",
        metavar="NAME=SIZE",
        type=_dim,
        action="append",
        default=[],
        help="give a dynamic size its value, to estimate memory (repeatable)",
    )
    inspect.add_argument(
        "--target",
        choices=("onnxruntime", "tensorrt"),
        help="list the plugins that it needs and the nodes that it cannot run; exit 1 for those",
    )
    inspect.add_argument("--all", action="store_true", help="cut no list short")

    ops = commands.add_parser("ops", help="list the fused ops")
    ops.set_defaults(run=_ops)
    ops.add_argument("names", metavar="OP", nargs="*", help="show these ops in full")

    rules = commands.add_parser("rules", help="list the rules, in the order of their turns")
    rules.set_defaults(run=_rules)
    rules.add_argument("globs", metavar="GLOB", nargs="*", help="only these, as with 'conv.*'")
    rules.add_argument(
        "--rules", metavar="PACK", action="append", default=[], help="add a rule pack (repeatable)"
    )

    for command in (inspect, ops, rules):
        command.add_argument("--json", action="store_true", help="print JSON")
