"""A `try` is a decision too: a trace raises none of the errors that depend on data."""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from companionforge_rewrite.pytorch import callers
from companionforge_rewrite.pytorch.symbols import SYMBOLIC


def may_be_caught() -> bool:
    """Whether the module's own code would go on after some error that is raised here."""
    frames = (frame for frame in callers.own_frames() if frame.f_code.co_exceptiontable)
    return any(
        frame.f_lineno in _tried_lines("".join(linecache.getlines(frame.f_code.co_filename)))
        for frame in frames
    )


@functools.lru_cache(maxsize=64)
def _tried_lines(source: str) -> set[int]:
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # a notebook's cell, or a file that has been edited since
        return set()
    bodies = (
        node.body for node in nodes if isinstance(node, ast.Try | ast.With) and _goes_on(node)
    )
    return {n for body in bodies for n in range(body[0].lineno, (body[-1].end_lineno or 0) + 1)}


def _goes_on(node: ast.Try | ast.With) -> bool:
    if isinstance(node, ast.With):
        return any("suppress(" in ast.unparse(item) for item in node.items)
    return any(not isinstance(handler.body[-1], ast.Raise) for handler in node.handlers)


def error_on_no_rows(func: Callable[..., Any], args: Any, kwargs: Any) -> Exception | None:
    """What a function of one tensor, such as `max`, raises if that tensor's open sizes are zero."""
    first, *others = pytree.tree_leaves((args, kwargs)) or [None]
    if not args or first is not args[0] or not isinstance(first, torch.Tensor):
        return None
    shape, dtype = [size if type(size) is int else 0 for size in first.shape], first.dtype
    if 0 not in shape or any(isinstance(other, torch.Tensor | SYMBOLIC) for other in others):
        return None
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        try:
            func(torch.zeros(shape, dtype=dtype), *args[1:], **kwargs)
        except (IndexError, RuntimeError) as error:
            return error
    return None
