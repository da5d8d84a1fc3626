"""Triton's interpreter, for one launch at a time.

Triton's own switch, TRITON_INTERPRET, holds for the whole process and must be set before Triton is
first imported, which torch may have done already.
"""

import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

_lock = threading.Lock()  # the interpreter patches `triton.language` while it runs
_interpreted = functools.cache(interpreter.InterpretedFunction)


@triton.jit
def loop_end(count: tl.tensor) -> tl.tensor:
    """`count`, in the form that `range` takes: Triton 3.6's interpreter needs a Python int."""
    return count


def _call(function: Any, *arguments: Any, **named: Any) -> Any:
    if function is loop_end:
        return arguments[0].handle.data.item()
    return _interpreted(function.fn).rewrite()(*arguments, **named)


def interpret(
    function: Callable[..., None],
    grid: tuple[int, ...],
    arguments: Sequence[Any],
    named: dict[str, Any],
) -> None:
    """The interpreter has no arithmetic on bfloat16, so those go through float32.

    Only the tensor called `output` is copied back.
    """
    given = dict(zip(inspect.signature(function).parameters, arguments, strict=False)) | named
    wide = {
        name: value.float()
        for name, value in given.items()
        if torch.is_tensor(value) and value.dtype == torch.bfloat16
    }
    with (
        _lock,
        mock.patch.object(type(loop_end), "__call__", _call),  # its class follows Triton's switch
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),  # NaN in masked lanes
    ):
        # Functions such as `tl.sum` see the language through a module that a launch does not patch.
        patches = interpreter._patch_lang(tl.sum.fn)
        try:
            _interpreted(function)[grid](**given | wide)
        finally:
            patches.restore()
    if "output" in wide:
        given["output"].copy_(wide["output"])
