"""Carrying a kernel's exception across onnxruntime, which passes on only a message."""

import collections
import contextlib
import contextvars
import traceback
from collections.abc import Iterator
from types import TracebackType

_MESSAGE_LIMIT = 500  # onnxruntime would cut a long one, and we could not recognise it

# Bounded, because a session of the user's own never claims its failures. Not per thread, because
# a node may run on another thread than the caller's.
_unclaimed: collections.deque[tuple[str, BaseException]] = collections.deque(maxlen=256)
_postponed = contextvars.ContextVar[list[BaseException]]("postponed")


def record(error: BaseException) -> str:
    """Keep `error`, and return the message for onnxruntime."""
    # The frames' arrays view memory that onnxruntime is about to free.
    traceback.clear_frames(error.__traceback__)
    error.__context__ = None
    message = traceback.format_exception_only(error)[0][:_MESSAGE_LIMIT].strip()
    _unclaimed.append((message, error))
    return message


def claim(report: Exception) -> BaseException | None:
    """The exception behind an error from onnxruntime, if it was ours."""
    text = str(report).strip()
    for message, error in reversed(_unclaimed.copy()):
        if text.endswith(message):
            with contextlib.suppress(ValueError):  # another thread failed alike, and took this one
                _unclaimed.remove((message, error))
                return error
    return None


def postpone(_: type, error: BaseException, __: TracebackType | None) -> None:
    """cffi's `onerror` for Ctrl-C in the callbacks that onnxruntime does not let fail."""
    if (errors := _postponed.get(None)) is None:
        raise error  # in a session of the user's own, where cffi can only print it
    errors.append(error)


@contextlib.contextmanager
def raising_postponed() -> Iterator[None]:
    errors: list[BaseException] = []
    token = _postponed.set(errors)
    try:
        yield
    finally:
        _postponed.reset(token)
        if errors:
            raise errors[0] from None
