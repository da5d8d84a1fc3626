"""Writing a file so that a kill or a full disk leaves the old one or the new one, whole."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from companionforge_rewrite.errors import ModelError


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a scratch file beside `path`, which replaces `path` if the block succeeds."""
    try:
        if path.exists() and not path.is_file():
            raise ModelError(f"cannot write {path}: it is not a regular file")
        with tempfile.TemporaryDirectory(
            prefix=".cf-rewrite-", dir=path.parent, ignore_cleanup_errors=True
        ) as scratch:
            draft = Path(scratch, path.name)
            yield draft
            publish(draft, path)
    except OSError as error:
        raise ModelError(f"cannot write {path}: {error.strerror or error}") from error


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def publish(draft: Path, path: Path) -> None:
    """Rename a file once its bytes are on the disk, and before any later rename gets there."""
    flush(draft)
    if path.exists():
        shutil.copymode(path, draft)
    draft.replace(path)
    with contextlib.suppress(OSError):  # not every system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
