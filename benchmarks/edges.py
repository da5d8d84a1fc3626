"""The cases that are easy to leave slow. Needs `[bench]`.

python benchmarks/edges.py [layers] [memory] [small] [commands] [--corpus FOLDER]
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import layers
import levels
import meshers
import numpy as np
import onnx
import targets
import torch
from timing import both, exported, fused, normal, print_header, print_row, timed
from torch import Tensor, nn

import companionforge_rewrite as cf
from companionforge_rewrite.pytorch import layers as sparse

TESTDATA = Path(__file__).parents[1] / "testdata"
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"}
Case = tuple[str, onnx.ModelProto, layers.Feed]


class Searching(nn.Module):
    """A layer whose export searches sorted keys, and so suits a grid of any size."""

    def __init__(self, layer: nn.Module, grid: tuple[int, ...]) -> None:
        super().__init__()
        self.layer, self.grid = layer, grid

    def forward(self, feats: Tensor, coords: Tensor) -> Tensor:
        return self.layer(sparse.SparseTensor(feats, coords, self.grid)).features


class BitKeyConv(nn.Module):
    """Keys that the rules cannot take apart, so the convolution takes each tap's."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(27 * channels, channels)
        self.register_buffer("offsets", torch.ones(3, 3, 3).nonzero())

    def forward(self, feats: Tensor, coords: Tensor) -> Tensor:
        x, y, z = (coords[:, None, 1:] + self.offsets).unbind(2)
        queries = x << 40 | y << 20 | z
        keys, order = queries[:, 13].sort()
        places = torch.searchsorted(keys, queries).clamp(max=len(keys) - 1)
        return self.linear((feats[order[places]] * (keys[places] == queries)[..., None]).flatten(1))


def conv(count: int, channels: int, *, shuffled: bool = False, dtype: type = np.float32) -> Case:
    coords, side = layers.shell(count)
    coords = np.random.default_rng(0).permutation(coords) if shuffled else coords
    feed = {"feats": normal(len(coords), channels).astype(dtype), "indices": coords}
    module = layers.Conv(channels, layers.padded_lookup, side).to(
        torch.from_numpy(feed["feats"]).dtype
    )
    label = f"convolution, {channels} channels" + ", shuffled" * shuffled
    return label + ", float16" * (dtype == np.float16), layers.export(module, feed), feed


def wide_grids() -> Iterator[Case]:
    import lidar_backbone

    _, scan = lidar_backbone.voxelised(lidar_backbone.simulated_scan(128))
    ball, _ = layers.shell(5_000_000)  # its cap, since the unfused graph cannot hold it all
    for label, coords, grid in (
        ("a lidar scan on 41 x 1440 x 1440", scan[(scan < 1440).all(1)], (41, 1440, 1440)),
        ("a shell on 1024 cubed", ball[:500_000], (1024,) * 3),
    ):
        feed = {"feats": normal(len(coords), 16), "coords": coords}
        module = Searching(sparse.SubMConv3d(16, 16), grid)
        yield f"convolution, {label}", exported(module, feed), feed


def other_layers(count: int) -> Iterator[Case]:
    coords, side = layers.shell(count)
    coords = np.random.default_rng(0).permutation(coords).astype(np.int64)
    feed = {"feats": normal(len(coords), 32), "coords": coords}
    for label, module in (
        ("strided convolution", levels.StridedConv(side, 32)),
        ("downsample", levels.Downsample(side)),
        ("subdivide", levels.Subdivide()),
    ):
        yield f"{label}, shuffled", layers.export(module, feed), feed
    pool = Searching(sparse.SparseMaxPool3d(3, 2, 1), (side,) * 3)
    yield "max pool, shuffled", exported(pool, feed), feed
    yield "searched convolution, shuffled", exported(BitKeyConv(32), feed), feed
    feed = {"flags": normal(len(coords), 3) < 0, "coords": coords}
    yield "dual grid, shuffled", layers.export(meshers.DualGrid(side), feed), feed
    feed = dict(zip(("query", "key", "value"), normal(3, len(coords), 2, 32), strict=True))
    feed["coords"] = coords
    yield "attention, shuffled", exported(targets.PaddedAttention(), feed), feed


def time_layers() -> None:
    def show(label: str, model: onnx.ModelProto, feed: layers.Feed, **options: int) -> None:
        theirs, ours = both(model, feed, **options)
        rows = len(next(iter(feed.values())))
        print_row(label, rows, f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.1f}x")

    print_header("layer", "voxels", "unfused, ms", "fused, ms", "speed-up")
    for count, channels in ((500, 16), (500, 256), (2_000_000, 16)):
        show(*conv(count, channels))
    for channels in (3, 5, 100):
        show(*conv(100_000, channels))
    for channels in (16, 64):
        show(*conv(100_000, channels, shuffled=True))
        show(*conv(100_000, channels, dtype=np.float16))
    show("convolution, 64 channels, one thread", *conv(100_000, 64)[1:], threads=1)
    for cases in (wide_grids(), other_layers(500), other_layers(100_000)):
        for case in cases:
            show(*case)


def measure_memory() -> None:
    print_header("layer", "voxels", "unfused, MiB", "fused, MiB", "fused, bytes a voxel")
    for label, model, feed in wide_grids():
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, before := Path(folder, "before.onnx"))
            onnx.save(fused(model), after := Path(folder, "after.onnx"))
            whole = cf.bench(before, after, feed, repeats=1, layers=False).model
        theirs, ours, rows = whole.original.peak_bytes, whole.fused.peak_bytes, len(feed["feats"])
        print_row(label, rows, theirs >> 20, ours >> 20, ours // rows)


def time_small_exports(corpus: Path) -> None:
    """A fusion may cost some 20 µs a node, and no more."""
    losses = {}
    for path in sorted(corpus.glob("*/*/*.onnx")):
        after = onnx.load(path)
        if layers_fused := len(cf.optimize(after).layers):
            names, recorded = (
                {v.name for v in after.graph.input},
                np.load(path.with_name("feed_0.npz")),
            )
            feed = {name: array for name, array in recorded.items() if name in names}
            theirs, ours = (
                timed(model, feed, seconds=0.05).ms for model in (onnx.load(path), after)
            )
            losses[path.relative_to(corpus)] = 1000 * (ours - theirs) / layers_fused
    slower = sorted((loss, path) for path, loss in losses.items() if loss > 0)
    print(f"{len(slower)} of {len(losses)} exports are slower once fused.")
    for loss, path in slower[::-1]:
        print(f"  {path}: by {loss:.0f} µs a fused node")


def time_commands() -> None:
    def run(*arguments: object, **variables: str) -> tuple[float, str]:
        command = [sys.executable, "-m", "companionforge_rewrite", *map(str, arguments)]
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
        assert done.returncode < 2, done.stderr
        return time.perf_counter() - start, done.stdout

    import lidar_backbone

    feats, coords = lidar_backbone.voxelised(lidar_backbone.simulated_scan(64))
    feed, start = {"feats": feats, "coords": coords}, time.perf_counter()
    model = exported(lidar_backbone.Backbone(), feed)
    print_header("on the lidar example", "seconds")
    print_row("`export`, with its checks", f"{time.perf_counter() - start:.1f}")
    with tempfile.TemporaryDirectory() as folder:
        before, after, inputs = (Path(folder, name) for name in ("a.onnx", "b.onnx", "x.npz"))
        onnx.save(model, before)
        np.savez(inputs, **feed)
        for label, arguments, variables in (
            ("`--help`", ["--help"], {}),
            ("`optimize`", ["optimize", before, "-o", after], {}),
            (
                "`run`, on a cold cache",
                ["run", after, "--inputs", inputs],
                {"NUMBA_CACHE_DIR": folder},
            ),
            ("`run`", ["run", after, "--inputs", inputs], {"NUMBA_CACHE_DIR": folder}),
            ("`diff`", ["diff", before, after], {}),
            ("`inspect`", ["inspect", after], {}),
            ("`verify`, on made-up inputs", ["verify", before, after], {}),
            ("`verify`, on a scan", ["verify", before, after, "--inputs", inputs], {}),
        ):
            print_row(label, f"{run(*arguments, **variables)[0]:.2f}")
    print("\nOur kernels built for AVX2. The peers keep all that the CPU has.", flush=True)
    subprocess.run(
        [sys.executable, targets.__file__, "convolution"], env=os.environ | AVX2, check=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help="layers, memory, small, commands")
    parser.add_argument("--corpus", type=Path, default=TESTDATA, help="the exports for `small`")
    arguments = parser.parse_args()
    parts = {
        "layers": time_layers,
        "memory": measure_memory,
        "small": lambda: time_small_exports(arguments.corpus),
        "commands": time_commands,
    }
    for name in arguments.parts or parts:
        parts[name]()
        print()


if __name__ == "__main__":
    main()
