"""Each speed target beside its peer, in one run, with outputs checked. Needs `[bench]`.

python benchmarks/targets.py [GROUP ...] [--chart FILE.svg]
"""

from __future__ import annotations

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import layers
import levels
import meshers
import numpy as np
import onnx
import onnx_ir as ir
import passes
import torch
from timing import (
    THREADS,
    both,
    check,
    exported,
    fastest,
    fused,
    normal,
    print_header,
    print_row,
    timed,
)
from torch import Tensor, nn
from torch.nn import functional

import companionforge_rewrite as cf
from companionforge_rewrite import cube_cases
from companionforge_rewrite.pytorch import layers as sparse

VOXELS = 100_000
DECODER_BYTES_PER_VOXEL = 2_200_000  # unfused. onnxruntime takes as much again on its second run


class Row(NamedTuple):
    work: str
    peer: str
    theirs: float
    ours: float
    target: float
    unit: str = "ms"

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


def sgemm_rate(rows: int, depth: int) -> float:
    """onnxruntime's multiply-adds in a millisecond."""
    weight = onnx.numpy_helper.from_array(normal(depth, depth), "w")
    x, y = (cf.helpers.vi(name, onnx.TensorProto.FLOAT, [rows, depth]) for name in "xy")
    product = onnx.helper.make_node("MatMul", ["x", "w"], ["y"])
    model = cf.helpers.model(onnx.helper.make_graph([product], "sgemm", [x], [y], [weight]))
    return rows * depth**2 / timed(model, {"x": normal(rows, depth)}).ms


def convolution() -> Iterator[Row]:
    rate = max(sgemm_rate(*shape) for shape in ((4096, 256), (2048, 512), (1024, 1024)))
    for channels, target in ((16, 3), (32, 3), (40, 2.2), (64, 2.2), (128, 2.2), (256, 2)):
        coords, side = layers.shell(VOXELS if channels < 256 else 20_000)
        feed = {"feats": normal(len(coords), channels), "indices": coords}
        model = layers.export(layers.Conv(channels, layers.padded_lookup, side), feed)
        theirs, ours = both(model, feed)
        yield Row(work := f"convolution, {channels} channels", "unfused", theirs, ours, target)
        if channels >= 64:
            pairs = int((layers.padded_lookup(torch.from_numpy(coords), side) >= 0).sum())
            yield Row(work, "SGEMM on the useful work", pairs * channels**2 / rate, ours, 0.85)


class OnSpconv(nn.Module):
    def __init__(self, stages: nn.Module, grid: list[int]) -> None:
        super().__init__()
        self.stages, self.grid = stages, grid

    def forward(self, feats: Tensor, coords: Tensor) -> tuple[Tensor, Tensor]:
        from spconv.pytorch import SparseConvTensor

        result = self.stages(SparseConvTensor(feats, coords, self.grid, 1))
        return result.features, result.indices


def beside_spconv(work: str, module: OnSpconv, feats: np.ndarray, coords: np.ndarray) -> Row:
    def by_voxel(features: np.ndarray, voxels: np.ndarray) -> list[np.ndarray]:
        order = np.lexsort(voxels.T)
        return [features[order], voxels[order]]

    feed = {"feats": feats, "coords": coords}
    ours, runs = timed(fused(exported(module, feed)), feed), []
    for threads in (1, THREADS):  # it is right only on one thread, and may be faster there
        torch.set_num_threads(threads)
        runs.append(fastest(torch.no_grad()(lambda: module(*map(torch.from_numpy, feed.values())))))
    check(by_voxel(*ours.result), by_voxel(*(x.numpy() for x in runs[0].result)))
    return Row(work, "spconv", min(run.ms for run in runs), ours.ms, 3)


def spconv() -> Iterator[Row]:
    import lidar_backbone
    import spconv.pytorch as peer

    for channels in (16, 64, 256):
        coords, side = layers.shell(VOXELS if channels < 256 else 20_000)
        module = OnSpconv(peer.SubMConv3d(channels, channels, 3, bias=False), [side] * 3)
        feats = normal(len(coords), channels)
        yield beside_spconv(f"convolution, {channels} channels", module, feats, coords)

    stages, level = [], 0
    for layer in lidar_backbone.Backbone().modules():
        if isinstance(layer, sparse.SubMConv3d | sparse.SparseConv3d):
            out_channels, *kernel, channels = layer.weight.shape
            if isinstance(layer, sparse.SubMConv3d):
                conv = peer.SubMConv3d(
                    channels, out_channels, kernel, bias=False, indice_key=f"level{level}"
                )
            else:
                conv = peer.SparseConv3d(
                    channels,
                    out_channels,
                    kernel,
                    layer.kernel.stride,
                    layer.kernel.padding,
                    bias=False,
                )
                level += 1
            stages += [conv, nn.BatchNorm1d(out_channels), nn.ReLU()]
    module = OnSpconv(peer.SparseSequential(*stages), lidar_backbone.GRID.tolist())
    scan = lidar_backbone.voxelised(lidar_backbone.simulated_scan(128))
    yield beside_spconv("the lidar backbone", module, *scan)


def subdivision() -> Iterator[Row]:
    for parents, channels, out_channels in (
        (VOXELS, 16, 16),
        (VOXELS // 8, 64, 64),
        (VOXELS // 8, 192, 96),
    ):
        coords, side = layers.shell(parents)
        feed = {"feats": normal(len(coords), channels), "coords": coords.astype(np.int64)}
        model = layers.export(levels.SubdivideThenConv(side, channels, out_channels), feed)
        work = f"subdivide {parents / 1000:g}k, convolve {channels} to {out_channels}"
        yield Row(work, "unfused", *both(model, feed), 5)


class PaddedAttention(nn.Module):
    def forward(self, query: Tensor, key: Tensor, value: Tensor, coords: Tensor) -> Tensor:
        return sparse.window_attention(
            query, key, value, sparse.SparseTensor(query[:, 0], coords), 8
        )


@torch.no_grad()
def attend_by_window(query: Tensor, key: Tensor, value: Tensor, coords: Tensor) -> Tensor:
    keys, order = layers.keys_of(coords // torch.tensor([1, 8, 8, 8]), 1024).sort()
    sizes = keys.unique_consecutive(return_counts=True)[1].tolist()
    parts = (x[order].transpose(0, 1)[None].split(sizes, 2) for x in (query, key, value))
    mixed = [
        functional.scaled_dot_product_attention(*window) for window in zip(*parts, strict=True)
    ]
    return torch.empty_like(value).index_copy_(0, order, torch.cat(mixed, 2)[0].transpose(0, 1))


def attention() -> Iterator[Row]:
    coords, _ = layers.shell(20_000)
    for heads, channels in ((8, 24), (8, 32), (12, 64)):
        query, key, value = normal(3, len(coords), heads, channels)
        feed = {"query": query, "key": key, "value": value, "coords": coords}
        model, work = exported(PaddedAttention(), feed), f"attention, {heads} heads of {channels}"
        theirs, ours = both(model, feed)
        yield Row(work, "sorted and padded", theirs, ours, 5)
        tensors = list(map(torch.from_numpy, feed.values()))
        eager = fastest(lambda tensors=tensors: attend_by_window(*tensors))
        check(cf.create_session(fused(model)).run(None, feed), [eager.result.numpy()])
        yield Row(work, "torch, by window", eager.ms, ours, 2)


def resampling() -> Iterator[Row]:
    coords, side = layers.shell(VOXELS)
    coords, feats = coords.astype(np.int64), normal(len(coords), 64)
    coarse = np.unique(coords // levels.HALVE.numpy(), axis=0)
    feed = {"feats": feats, "coords": coords}
    two_levels = {"feats": feats[: len(coarse)], "coarse": coarse, "fine": coords}
    for work, module, inputs, target in (
        ("downsample", levels.Downsample(side), feed, 3),
        ("upsample", levels.Upsample(side), two_levels, 1),
        ("subdivide", levels.Subdivide(), feed, 1),
    ):
        yield Row(work, "unfused", *both(layers.export(module, inputs), inputs), target)


def meshing() -> Iterator[Row]:
    from skimage.measure import marching_cubes

    coords, side = layers.shell(VOXELS)
    feed = {"flags": normal(len(coords), 3) < 0, "coords": coords.astype(np.int64)}
    yield Row("dual grid", "unfused", *both(layers.export(meshers.DualGrid(side), feed), feed), 5)

    field = meshers.sphere(256, 73)
    feed = dict(zip(("sdf", "coords"), meshers.cut_cells(field), strict=True))
    model = layers.export(meshers.MarchingCubes(256), feed)
    theirs, ours = both(model, feed)
    yield Row("marching cubes", "unfused", theirs, ours, 5)
    dense = fastest(lambda: marching_cubes(field, 0, method="lorensen"))
    vertices, faces = cf.create_session(fused(model)).run(None, feed)
    assert len(faces) == len(dense.result[1])
    check([np.sort(vertices, axis=0)], [np.sort(dense.result[0], axis=0)])
    yield Row("marching cubes, 256 cubed", "scikit-image", dense.ms, ours, 5)

    sdf, coords = meshers.cut_cells(field, cube_cases.CORNERS)
    feed = {"feats": np.c_[sdf, normal(len(sdf), 93)], "coords": coords[:, 1:].copy()}
    yield Row("FlexiCubes", "unfused", *both(exported(meshers.FlexiCubes(256), feed), feed), 5)


def decoder() -> Iterator[Row]:
    import trellis_decoder

    fits = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // DECODER_BYTES_PER_VOXEL
    coords, _ = layers.shell(min(fits, 22_000))  # a larger one would leave the grid
    feed = {"feats": normal(len(coords), 8), "coords": coords[:, 1:].copy()}
    module = trellis_decoder.MeshDecoder()
    nn.init.constant_(module.out_layer.bias[: trellis_decoder.SDF].data, -0.5)
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "before.onnx"), Path(folder, "after.onnx")
        onnx.save(exported(module, feed, 100), before)
        cf.optimize_file(before, after, verify=[{name: x[:300] for name, x in feed.items()}])
        _, _, theirs, ours = vars(
            cf.bench(before, after, feed, repeats=1, layers=False).model
        ).values()
    work = f"the TRELLIS decoder, {len(feed['feats'])} voxels"
    yield Row(work, "unfused", theirs.seconds, ours.seconds, 2, "s")
    yield Row(work, "its peak memory", theirs.peak_bytes / 2**30, ours.peak_bytes / 2**30, 4, "GiB")


def optimiser() -> Iterator[Row]:
    def seconds(*command: object) -> float:
        arguments = [Path(sys.executable).with_name(str(command[0])), *map(str, command[1:])]
        run = functools.partial(subprocess.run, arguments, check=True, capture_output=True)
        return min(timeit.repeat(run, number=1, repeat=3))

    with tempfile.TemporaryDirectory() as folder:
        small, large, out = (Path(folder, f"{name}.onnx") for name in ("small", "large", "out"))
        ir.save(passes.chain(70), small)
        ir.save(passes.chain(700), large)
        ours = seconds("cf-rewrite", "optimize", small, "-o", out)
        yield Row(
            "optimize, 10,000 nodes", "onnxslim", seconds("onnxslim", small, out), ours, 4, "s"
        )
        longer = seconds("cf-rewrite", "optimize", large, "-o", out)
        yield Row("optimize, 100,000 nodes", "12 times that", 12 * ours, longer, 1, "s")


def draw(rows: list[Row], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(8, 0.22 * len(rows) + 0.8), layout="constrained")
    colours = ["#2a7f62" if row.ratio >= row.target else "#d1802b" for row in rows]
    bars = axes.barh([f"{r.work} / {r.peer}" for r in rows], [r.ratio for r in rows], color=colours)
    axes.bar_label(bars, [f"{row.ratio:.3g}x" for row in rows], label_type="center", color="white")
    axes.plot([row.target for row in rows], range(len(rows)), "k|", markersize=11)
    axes.set(xscale="log", xlim=0.5, ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("Times faster than the peer. A tick marks the target.")
    axes.xaxis.set_major_formatter("{x:g}")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


GROUPS = {
    group.__name__: group
    for group in (
        convolution,
        spconv,
        subdivision,
        attention,
        resampling,
        meshing,
        decoder,
        optimiser,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    arguments, rows = parser.parse_args(), []
    torch.manual_seed(0)
    print_header("work", "against", "theirs", "ours", "ratio", "target")
    for name in arguments.groups or GROUPS:
        for row in GROUPS[name]():
            rows.append(row)
            amounts = (f"{amount:.1f} {row.unit}" for amount in (row.theirs, row.ours))
            verdict = f"{row.target:g}x" + ", missed" * (row.ratio < row.target)
            print_row(row.work, row.peer, *amounts, f"{row.ratio:.2f}x", verdict)
    if arguments.chart:
        draw(rows, arguments.chart)


if __name__ == "__main__":
    main()
