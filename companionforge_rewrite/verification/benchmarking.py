"""`bench`: the time and memory of an original and its fused model, whole and layer by layer."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from companionforge_rewrite.engine.stages import Progress
from companionforge_rewrite.errors import InputError, RunError
from companionforge_rewrite.report import SCHEMA_VERSION
from companionforge_rewrite.runtime import BackendName
from companionforge_rewrite.terminal import columns, printable
from companionforge_rewrite.verification import feeds, pairs
from companionforge_rewrite.verification.making import Maker
from companionforge_rewrite.verification.models import Model, StrPath, names
from companionforge_rewrite.verification.outcome import shapes_line
from companionforge_rewrite.verification.pairs import Layer
from companionforge_rewrite.verification.runners import ChildProcess, Cost
from companionforge_rewrite.verification.worker import Arrays, Program

VOXELS = 5000
REPEATS = 5


@dataclass(frozen=True)
class Timing:
    name: str
    op: str
    original: Cost
    fused: Cost

    def cells(self) -> list[str]:
        costs = (self.original, self.fused)
        return [
            self.name,
            self.op,
            *(f"{1000 * cost.seconds:.2f}" for cost in costs),
            f"{self.original.seconds / self.fused.seconds:.1f}x",
            *("?" if c.peak_bytes is None else f"{c.peak_bytes / 2**20:.1f}" for c in costs),
        ]


@dataclass(frozen=True)
class Benchmark:
    backend: str
    label: str
    inputs: dict[str, tuple[int, ...]]
    model: Timing
    layers: tuple[Timing, ...]

    def to_json(self) -> str:
        content = {"version": SCHEMA_VERSION, "verified": False, **dataclasses.asdict(self)}
        return json.dumps(content, indent=2) + "\n"

    def __str__(self) -> str:
        heads = [
            ["", "", "original", "fused", "", "original", "fused"],
            ["layer", "op", "ms", "ms", "speed-up", "MiB", "MiB"],
        ]
        rows = heads + [timing.cells() for timing in (*self.layers, self.model)]
        table = [[name, op, *(f"{figure:>8}" for figure in figures)] for name, op, *figures in rows]
        return "\n".join(
            [
                printable(shapes_line(self.label, self.inputs)),
                *columns(table, indent=""),
                "Numerics: not checked",
            ]
        )


def bench(
    original: StrPath,
    fused: StrPath,
    inputs: feeds.Source | None = None,
    *,
    backend: BackendName = "cpu",
    voxels: int | None = None,
    seed: int = 0,
    repeats: int = REPEATS,
    threads: int = 0,
    layers: bool = True,
    progress: Progress | None = None,
) -> Benchmark:
    """Measure each model in a process of its own. `threads=0` is onnxruntime's default.

    With `layers=False`, only the whole models are measured.
    """
    if repeats < 1 or threads < 0:
        raise InputError(f"cannot measure {repeats} runs on {threads} threads")
    progress = progress or (lambda *_: None)
    with pairs.opened(original, fused, ChildProcess(), backend) as pair:
        if inputs is None:
            case = Maker(pair, seed, voxels or VOXELS, progress).typical()
        else:
            case = feeds.read_one(inputs, pair.original.graph)
        measured = pair.layers({*pair.twins, *case.feed}) if layers else []
        sides = []
        for kind, model in (("original", pair.original), ("fused", pair.fused)):
            costs: list[Cost] = []
            with contextlib.closing(model.runner) as child:
                try:
                    parts = _parts(model, pair.twins, measured, case.feed, threads)
                    for program, feed in parts:
                        progress(f"bench {kind}", len(costs), len(measured) + 1)
                        costs.append(child.measure(program, feed, repeats))
                except RunError as error:
                    raise InputError(f"{model.path} cannot run on {case.label}: {error}") from None
            sides.append(costs)
    titles = [
        ("whole model", ""),
        *((x.node.name or x.results[0], x.node.op_type) for x in measured),
    ]
    whole, *timings = (Timing(*title, *costs) for title, *costs in zip(titles, *sides, strict=True))
    return Benchmark(backend, case.label, case.shapes, whole, tuple(timings))


def _parts(
    model: Model[ChildProcess],
    twins: Sequence[str],
    layers: Sequence[Layer],
    feed: Arrays,
    threads: int,
) -> Iterator[tuple[Program, Arrays]]:
    """The whole model, and then each layer. Work that layers share counts for the first."""
    measured = model.using(model.backend, threads, as_written=False)
    yield measured.whole(), feed
    done, varying, inputs = {*twins, *feed}, set(model.varying), []
    for layer in layers:
        region = model.region(layer.results, done)
        inputs.append(region.inputs)
        done |= varying.intersection(names(v for node in region.nodes for v in node.outputs))
    needed = dict.fromkeys(name for each in inputs for name in each if name not in feed)
    known = feed | model.compute(list(needed), feed)
    for layer, each in zip(layers, inputs, strict=True):
        given = feed | {name: known[name] for name in each if name in known}
        yield measured.part(layer.results, given)
