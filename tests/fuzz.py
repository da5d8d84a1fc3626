"""The long run of the fuzz tests, with Numba's bounds checks on: `python tests/fuzz.py`."""

import argparse
import faulthandler
import os
import resource
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

os.environ["NUMBA_BOUNDSCHECK"] = "1"

import numpy as np
import odd_voxels
import onnxruntime as ort
import pytest
from building import LAYERS
from diffing.test_snapshots import test_the_reader_survives_fuzzing
from kernels import fuzzing

from companionforge_rewrite.kernels.cpu.indices import sort_by_label
from companionforge_rewrite.kernels.forms import KERNELS


def verdict(op_type, form, seed):
    try:
        return fuzzing.check(op_type, form, seed, (np.int32, np.int64))
    except Exception:
        print(f"{op_type} {form}, seed {seed}:\n{traceback.format_exc(-2)}", file=sys.stderr)
        return "FAILED"


def fuzz_kernels(cases):
    total = Counter()
    for op_type, form in KERNELS:
        total += (counts := Counter(verdict(op_type, form, seed) for seed in range(cases)))
        print(f"  {op_type} {form}: {dict(counts)}", flush=True)
    return total


def fuzz_exports(_):
    # An original that sizes its grid by the coords must fail, and not take the machine's memory.
    resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30,) * 2)
    return Counter(outcome for name in LAYERS for outcome in odd_voxels.outcomes(name))


def fuzz_snapshots(cases):
    os.environ["CF_FUZZ_ROUNDS"] = str(10 * cases)
    with tempfile.TemporaryDirectory() as scratch:
        test_the_reader_survives_fuzzing(Path(scratch))
    return Counter({"read or refused": 10 * cases})


PARTS = {"kernels": fuzz_kernels, "snapshots": fuzz_snapshots, "exports": fuzz_exports}
SOUND = {"computed", "refused", "read or refused", "same", "original fails"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--cases", type=int, default=1000, help="of each form, and 10 snapshots")
    arguments = parser.parse_args()
    faulthandler.enable()
    ort.set_default_logger_severity(4)
    with pytest.raises(IndexError):  # or else the checks are not on
        sort_by_label(np.array([1]), 1)
    seen = set()
    for part in arguments.only or PARTS:
        for outcome, count in PARTS[part](arguments.cases).items():
            print(f"{part}: {count} {outcome}", flush=True)
            seen.add(outcome)
    return not seen <= SOUND


if __name__ == "__main__":
    sys.exit(main())
