"""Many sessions, threads and real Ctrl-Cs in one process: `python tests/soak.py`. Linux only."""

import gc
import mmap
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from kernels.nodes import COORDS, NODES, inputs_of
from runtime.test_forms import open_node

from companionforge_rewrite.errors import InputError

ROUNDS = 1000
KINDS = list(NODES)


def feed_of(kind, coords):
    return {f"input{index}": array for index, array in enumerate(inputs_of(*kind, coords))}


FEEDS = {kind: feed_of(kind, COORDS[:1000]) for kind in KINDS}
REPEATED = feed_of(KINDS[0], COORDS[[*range(999), 0]])


def opened(kind):
    return open_node(*kind, FEEDS[kind], NODES[kind][1])


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def main():
    ort.set_default_logger_severity(4)
    sessions = {kind: opened(kind) for kind in KINDS}
    wanted = {kind: session.run(None, FEEDS[kind]) for kind, session in sessions.items()}

    def check(kind, session):
        np.testing.assert_equal(session.run(None, FEEDS[kind]), wanted[kind])

    def in_a_row():
        for kind in random.choices(KINDS, k=ROUNDS):
            check(kind, opened(kind))

    def at_once():
        def run(kind):
            check(kind, sessions[kind])
            with pytest.raises(InputError, match="row 999 repeats"):
                sessions[KINDS[0]].run(None, REPEATED)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(run, random.choices(KINDS, k=ROUNDS)))

    def interrupted():
        signal.signal(signal.SIGALRM, signal.default_int_handler)  # as for Ctrl-C, but on a timer
        counts = Counter()
        for kind in random.choices(KINDS, k=ROUNDS):
            is_opening = random.random() < 0.5
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-2))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    opened(kind) if is_opening else sessions[kind].run(None, FEEDS[kind])
                time.sleep(0.01)
            except KeyboardInterrupt:
                counts["raised"] += 1
            else:
                counts["lost"] += 1
            check(kind, sessions[kind])
        print(f"  interrupts: {dict(counts)}")

    random.seed(0)
    for trial in (in_a_row, at_once, interrupted):
        sizes = [resident_megabytes()]
        for _ in range(2):  # the first also fills the allocators' pools
            trial()
            sizes.append(resident_megabytes())
        print(f"{trial.__name__}: {' -> '.join(f'{size:.1f}' for size in sizes)} MB", flush=True)


if __name__ == "__main__":
    main()
