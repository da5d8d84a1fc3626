"""The `cf-rewrite` command. Exit status: 0 for success, 1 for a failed check, 2 for bad input.

Each module adds its commands, whose `run` returns an exit status, or None for success.
"""

import argparse
import gc
import importlib.metadata
import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

from companionforge_rewrite.cli import diffing, fusing, inspecting, verifying
from companionforge_rewrite.errors import CheckError, CompanionforgeError
from companionforge_rewrite.terminal import printable

FAILED_CHECK = 1
BAD_INPUT = 2
INTERRUPTED = 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cf-rewrite", description="Fuse sparse 3D layers in ONNX models."
    )
    version = importlib.metadata.version("companionforge-rewrite")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    fusing.add_commands(commands)
    verifying.add_commands(commands)
    inspecting.add_commands(commands)
    diffing.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except CheckError as error:
        print(error, file=sys.stderr)
        return FAILED_CHECK
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:  # a user's rule or a malformed model may raise anything
        kind = "" if isinstance(error, CompanionforgeError) else f"{type(error).__name__}: "
        message = printable(" ".join(f"{kind}{error}".split()))
        print(f"cf-rewrite: error: {message}", file=sys.stderr)
        return BAD_INPUT


def run() -> NoReturn:
    """As a process. Graphs are cyclic and last to its end, so collecting would only cost time."""
    gc.disable()
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # it warns of what the load then refuses
    status = main()
    gc.freeze()
    sys.exit(status)
