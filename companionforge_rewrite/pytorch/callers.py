"""Whose code is running: the module's own, or a library's on its behalf."""

from __future__ import annotations

import itertools
import os
import re
import sys
from collections.abc import Iterator
from types import FrameType

from torch.fx import traceback

_LAYERS = (f"{__package__}.layers.", f"{__package__}.spconv.", "spconv.")
_LIBRARIES = ("torch.", "sympy.", "contextlib.", f"{__package__}.")


def _module_name(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


def stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_library(frame: FrameType) -> bool:
    return _module_name(frame).startswith((*_LIBRARIES, *_LAYERS))


def is_sparse_layer(frame: FrameType) -> bool:
    """Whether it is ours or spconv's. Those check what they assume, and take any number of rows."""
    return _module_name(frame).startswith(_LAYERS)


def is_ours(frame: FrameType) -> bool:
    return _module_name(frame).startswith(f"{__package__}.")


def caller() -> FrameType:
    """The innermost frame of the module's own code, or of a sparse layer."""
    return next(frame for frame in stack() if _is_caller(frame))


def own_frames() -> Iterator[FrameType]:
    """The frames of the module's own code, from the innermost to its `forward`."""
    inside = itertools.takewhile(lambda frame: not _is_outermost(frame), stack())
    return itertools.filterfalse(is_library, inside)


def _is_caller(frame: FrameType) -> bool:
    return _is_outermost(frame) or is_sparse_layer(frame) or not is_library(frame)


def _is_outermost(frame: FrameType) -> bool:
    """`Call.run` is the last, lest a search go on to the code that called `export`."""
    return _module_name(frame) in (f"{__package__}.signature.", f"{__package__}.tracing.")


def place(frame: FrameType) -> str:
    """The file's name and the line. It goes into models, so it has no folder and no code."""
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def place_of_node() -> str:
    """As `place`, for the node that the exporter is working on."""
    frames = re.findall(
        r'File "(.*)", line (\d+)', traceback.get_current_meta().get("stack_trace", "")
    )
    return f"{os.path.basename(frames[-1][0])}:{frames[-1][1]}" if frames else "some line"
