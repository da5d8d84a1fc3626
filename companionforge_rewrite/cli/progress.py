"""Signs of life on long work."""

import sys
import time


class ProgressPrinter:
    """Prints a line to stderr now and then, and so nothing on short work."""

    INTERVAL_SECONDS = 2.0

    def __init__(self) -> None:
        self._last = time.monotonic()

    def __call__(self, step: str, done: int, total: int) -> None:
        if (now := time.monotonic()) - self._last >= self.INTERVAL_SECONDS:
            self._last = now
            print(f"{step}: {100 * done // total}%", file=sys.stderr)
