"""Fuse and verify every export under a folder: `python tests/verify_corpus.py [CORPUS]`.

Each runs on made-up inputs with both back ends, and on its recorded inputs with the CPU's.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import companionforge_rewrite as cf
from companionforge_rewrite.runtime import BACKENDS


def verdict(original, fused, inputs, backend):
    try:
        result = cf.verify(original, fused, inputs, backend=backend)
    except cf.CompanionforgeError as error:
        return "error", str(error)
    rows = [max(max(shape, default=0) for shape in t.inputs.values()) for t in result.trials]
    return "verified" if result else "failed", f"{rows} rows, {result.summary}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "corpus", nargs="?", type=Path, default=Path(__file__).parents[1] / "testdata"
    )
    parser.add_argument("--only", default="*/*/*", help="a glob on family/case/export")
    parser.add_argument("--backend", choices=BACKENDS, action="append")
    parser.add_argument("--one-export", action="store_true", help="only the first of each case")
    arguments = parser.parse_args()
    counts, seen = Counter(), set()
    for path in sorted(arguments.corpus.glob(f"{arguments.only}.onnx")):
        if arguments.one_export and path.parent in seen:
            continue
        seen.add(path.parent)
        with tempfile.TemporaryDirectory() as scratch:
            fused = Path(scratch, "fused.onnx")
            expected = json.loads(path.with_name("case.json").read_text()).get("expect")
            if not cf.optimize_file(path, fused, expect=expected).layers:
                continue
            for backend in arguments.backend or BACKENDS:
                for inputs in (None, path.parent) if backend == "cpu" else (None,):
                    start = time.monotonic()
                    word, detail = verdict(path, fused, inputs, backend)
                    kind = f"{backend}, {'recorded' if inputs else 'made up'}"
                    counts[kind, word] += 1
                    name, seconds = path.relative_to(arguments.corpus), time.monotonic() - start
                    print(f"{word:8} {name} ({kind}, {seconds:.0f} s): {detail}", flush=True)
    for (kind, word), count in sorted(counts.items()):
        print(f"{kind}: {count} {word}")
    return {word for _, word in counts} != {"verified"}


if __name__ == "__main__":
    sys.exit(main())
