"""Modules through `export`: eager PyTorch, the unfused file and the fused one, in one run."""

from __future__ import annotations

import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
from kernels import fastest
from layers import shell
from torch import Tensor, nn

import companionforge_rewrite as cf
from companionforge_rewrite import cube_cases
from companionforge_rewrite.pytorch import export, layers

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from lidar_backbone import Backbone, simulated_scan, voxelised


class Pool(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.pool = layers.SparseMaxPool3d(3, 2, 1)

    def forward(self, feats: Tensor, coords: Tensor) -> layers.SparseTensor:
        return self.pool(layers.SparseTensor(feats, coords, (256, 256, 256)))


class Mesher(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mesher = layers.FlexiCubes(256)

    def forward(self, feats: Tensor, coords: Tensor) -> layers.Mesh:
        sdf, deformation, weights, colours = feats.split([8, 24, 21, 48], 1)
        return self.mesher(coords, sdf, deformation.view(-1, 8, 3), weights, colours.view(-1, 8, 6))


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


def compare(label: str, module: nn.Module, feats: np.ndarray, coords: np.ndarray) -> None:
    feed, args = {"feats": feats, "coords": coords}, tuple(map(torch.from_numpy, (feats, coords)))
    with tempfile.TemporaryDirectory() as folder:
        path, start = Path(folder, "model.onnx"), time.perf_counter()
        export(module.eval(), [x[:500] for x in args], path)
        seconds = time.perf_counter() - start
        unfused, _ = fastest(ort.InferenceSession(path), feed)
        one_thread = ort.SessionOptions()
        one_thread.intra_op_num_threads = 1  # its ScatterND races on more
        wanted = ort.InferenceSession(path, one_thread).run(None, feed)
        cf.optimize_file(path, path)
        fused, actual = fastest(cf.create_session(path), feed)
    for pair in zip(actual, wanted, strict=True):
        slack = 1e-4 if pair[0].dtype.kind == "f" else 0
        np.testing.assert_allclose(*pair, rtol=slack, atol=slack)
    run: Callable[[], object] = torch.no_grad()(lambda: module(*args))
    eager = 1000 * min(timeit.repeat(run, number=1, repeat=3))
    times = (f"{number:.1f}" for number in (seconds, eager, unfused, fused))
    print("|", " | ".join([label, str(len(coords)), *times, f"{unfused / fused:.1f}x"]), "|")


def main() -> None:
    print("| module | voxels | export, s | eager, ms | unfused, ms | fused, ms | speed-up |")
    print("|---" * 7 + "|")
    random = np.random.default_rng(0)
    for count in (500, 100_000):
        coords, side = shell(count)
        feats = random.normal(size=(len(coords), 101)).astype(np.float32)
        compare("max pool, 64 channels", Pool(), feats[:, :64].copy(), coords)
        compare("searched convolution, 32 channels", BitKeyConv(32), feats[:, :32].copy(), coords)
        radii = np.linalg.norm(coords[:, None, 1:] + cube_cases.CORNERS - side / 2, axis=2)
        feats[:, :8] = radii - radii.mean()
        compare("FlexiCubes with colours", Mesher(), feats, coords[:, 1:].copy())
    compare("the lidar example", Backbone(), *voxelised(simulated_scan(64)))


if __name__ == "__main__":
    main()
