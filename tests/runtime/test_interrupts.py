"""Ctrl-C at each step. Python raises it as a function starts, even one that onnxruntime calls."""

import contextlib
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from kernels.nodes import COORDS, NODES, inputs_of
from runtime.test_forms import open_node

from companionforge_rewrite import runtime
from companionforge_rewrite.errors import InputError

NODE = "SparseConv3D", "coordinate"  # the dtype of its second output is inferred in a callback
FOLDERS = tuple(str(Path(package.__file__).parent) for package in (runtime, numba))


def feed_of(coords):
    return {f"input{index}": array for index, array in enumerate(inputs_of(*NODE, coords))}


def opened():
    return open_node(*NODE, feed_of(COORDS[:9]), NODES[NODE][1])


def interrupts(action):
    """Interrupt `action` in each function of the runtime and Numba, and count the times."""
    seen = set()

    def interrupt(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(FOLDERS) and code not in seen:
            seen.add(code)
            raise KeyboardInterrupt

    count = 0
    while True:
        sys.setprofile(interrupt)
        try:
            with contextlib.suppress(InputError):
                action()
        except KeyboardInterrupt:
            count += 1
            continue
        finally:
            sys.setprofile(None)
        assert len(seen) == count, "an interrupt was lost"
        return count


def test_while_a_session_opens():
    wanted = opened().run(None, feed := feed_of(COORDS[:9]))
    assert interrupts(opened) > 10
    np.testing.assert_equal(opened().run(None, feed), wanted)


@pytest.mark.parametrize("rows", [[0, 1, 2], [0, 1, 0]], ids=["sound", "refused"])
def test_while_it_runs(rows):
    session = opened()
    wanted = session.run(None, feed := feed_of(COORDS[:9]))
    assert interrupts(lambda: session.run(None, feed_of(COORDS[rows]))) > 3
    np.testing.assert_equal(session.run(None, feed), wanted)
