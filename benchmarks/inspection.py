"""Check `inspect` against real runs and real sessions, and time it.

python benchmarks/inspection.py memory [FOLDER]   # cases laid out as in testdata/
python benchmarks/inspection.py sessions          # ONNX's node test cases
python benchmarks/inspection.py time
"""

from __future__ import annotations

import statistics
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from passes import chain

import companionforge_rewrite as cf

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))

from measuring import dims_of, measure, opens  # noqa: E402


def _runs(folder: Path) -> Iterator[tuple[Path, str, onnx.ModelProto, dict[str, np.ndarray]]]:
    for path in sorted(folder.glob("**/*.onnx")):
        feeds = [dict(np.load(feed)) for feed in sorted(path.parent.glob("feed_*.npz"))]
        model = onnx.load(path)
        yield from ((path, "exported", model, feed) for feed in feeds)
        if feeds and cf.optimize(model).layers:
            yield from ((path, "fused", model, feed) for feed in feeds)


def memory(folder: Path = ROOT / "testdata") -> None:
    ratios: dict[tuple[str, str], list[float]] = {}
    for path, state, model, feed in _runs(Path(folder)):
        found = cf.inspect(model, dims_of(model, feed)).memory
        peak, sizes = measure(model, feed)
        pinned = cf.inspect(model, dims_of(model, feed) | sizes).memory
        holds = found.at_least <= peak <= (found.at_most or peak)
        kind = "exact" if found.at_least == found.at_most else "bounded"
        kind = "unbounded" if found.at_most is None else kind
        ratios.setdefault((state, kind), []).append(found.estimate / peak)
        ratios.setdefault((state, "sizes given"), []).append(pinned.estimate / peak)
        print(
            f"{path.relative_to(folder)} {state} {kind}: estimate {found.estimate / peak:.2f}, "
            f"most {(found.at_most or np.inf) / peak:.3g}, given {pinned.estimate / peak:.2f}",
            "" if holds else "OUTSIDE ITS BOUNDS",
            flush=True,
        )
    print("| model | sizes | runs | least | median | most | within 2x |\n" + "|---" * 7 + "|")
    for (state, kind), each in sorted(ratios.items()):
        figures = " | ".join(f"{f(each):.2f}" for f in (min, statistics.median, max))
        print(
            f"| {state} | {kind} | {len(each)} | {figures} | {sum(0.5 <= r <= 2 for r in each)} |"
        )


def sessions() -> None:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    verdicts: Counter[str] = Counter()
    for case in cases:
        support = cf.inspect(case.model, target="onnxruntime").target
        cf.inspect(case.model, target="tensorrt")
        verdict = "opens" if opens(case.model) else "refused"
        if (verdict == "opens") == bool(support.unsupported):
            verdict += ", against the check"
            print(case.name, verdict, support.unsupported[:1], support.doubts[:1])
        verdicts[verdict] += 1
    print(f"onnxruntime {onnxruntime.__version__}, onnx {onnx.__version__}: {dict(verdicts)}")


def timing() -> None:
    print("| nodes | CPU seconds | µs a node |\n" + "|---" * 3 + "|")
    for length in (7, 70, 700):
        model = chain(length)
        dims = dict.fromkeys(cf.inspect(chain(1)).unbound, 20000)
        start = time.process_time()
        nodes = cf.inspect(model, dims, "onnxruntime").nodes
        seconds = time.process_time() - start
        print(f"| {nodes} | {seconds:.1f} | {1e6 * seconds / nodes:.0f} |")


if __name__ == "__main__":
    {"memory": memory, "sessions": sessions, "time": timing}[sys.argv[1]](*sys.argv[2:])
