"""A SECOND-style lidar backbone, from PyTorch to a fused model to a picture.

    python examples/lidar_backbone.py
    python examples/lidar_backbone.py --scan 000008.bin

The picture shows the scan from above, beside the strength of the backbone's features there. The
weights are random. The layers are ours: a network of spconv's own exports by the same call.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

import companionforge_rewrite as cf
from companionforge_rewrite.pytorch import export, layers

# KITTI's usual range and voxel, as (z, y, x) in metres.
ORIGIN, VOXEL, GRID = (
    np.array([-3, -40, 0]),
    np.array([0.1, 0.05, 0.05]),
    np.array([41, 1600, 1408]),
)


def block(conv: nn.Module) -> layers.SparseSequential:
    return layers.SparseSequential(conv, nn.BatchNorm1d(len(conv.weight), eps=1e-3), nn.ReLU())


def stage(channels: int, out_channels: int, padding: tuple[int, ...], depth: int) -> nn.Module:
    return layers.SparseSequential(
        block(layers.SparseConv3d(channels, out_channels, 3, 2, padding, bias=False)),
        *(block(layers.SubMConv3d(out_channels, out_channels, bias=False)) for _ in range(depth)),
    )


class Backbone(nn.Module):
    """Gives features on a grid that is 8 times coarser, and 2 voxels high."""

    def __init__(self, depth: int = 2) -> None:
        super().__init__()
        self.stages = layers.SparseSequential(
            block(layers.SubMConv3d(4, 16, bias=False)),
            block(layers.SubMConv3d(16, 16, bias=False)),
            stage(16, 32, (1, 1, 1), depth),
            stage(32, 64, (1, 1, 1), depth),
            stage(64, 64, (0, 1, 1), depth),
            block(layers.SparseConv3d(64, 128, (3, 1, 1), (2, 1, 1), bias=False)),
        )

    def forward(self, feats: Tensor, coords: Tensor) -> layers.SparseTensor:
        return self.stages(layers.SparseTensor(feats, coords, GRID.tolist()))


def simulated_scan(beams: int) -> np.ndarray:
    """Points as (x, y, z, reflectance), where a spinning lidar's rays meet a road and some cars."""
    down, around = np.meshgrid(np.linspace(0.02, 0.4, beams), np.linspace(-1.5, 1.5, 16 * beams))
    rays = np.stack([np.cos(around), np.sin(around), -np.tan(down)], 2).reshape(-1, 1, 3)
    cars = np.random.default_rng(0).uniform([8, -25, -0.9], [55, 25, -0.9], (24, 3))
    near, far = np.sort([(cars + side * np.array([2, 0.9, 0.8])) / rays for side in (-1, 1)], 0)
    to_car = np.where(near.max(2) < far.min(2), near.max(2), np.inf).min(1)
    to_road = -1.7 / rays[:, 0, 2]
    return np.c_[rays[:, 0] * np.minimum(to_car, to_road)[:, None], 0.2 + 0.6 * (to_car < to_road)]


def voxelised(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first point of each voxel, and its coords as (item, z, y, x)."""
    cells = np.floor((points[:, 2::-1] - ORIGIN) / VOXEL).astype(np.int32)
    inside = ((cells >= 0) & (cells < GRID)).all(1)
    cells, first = np.unique(cells[inside], axis=0, return_index=True)
    return points[inside][first].astype(np.float32), np.pad(cells, ((0, 0), (1, 0)))


def from_above(coords: np.ndarray, values: np.ndarray, stride: int) -> Image.Image:
    canvas = np.zeros(GRID[1:] // stride)
    np.maximum.at(canvas, (coords[:, 2], coords[:, 3]), 0.25 + 0.75 * values / values.max())
    grey = Image.fromarray(np.uint8(255 * canvas)).resize(
        GRID[:0:-1] // 2, Image.Resampling.NEAREST
    )
    return ImageOps.colorize(grey, "black", "yellow", mid="teal")


def main(arguments: list[str] | None = None) -> cf.Report:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scan", type=Path, help="a KITTI .bin file, in place of a simulated scan")
    parser.add_argument("--small", action="store_true", help="fewer layers and points")
    parser.add_argument("--out", type=Path, default=Path("build/lidar"), help="a folder")
    options = parser.parse_args(arguments)

    if options.scan:
        points = np.fromfile(options.scan, np.float32).reshape(-1, 4)
    else:
        points = simulated_scan(16 if options.small else 64)
    feats, coords = voxelised(points)

    torch.manual_seed(0)
    options.out.mkdir(parents=True, exist_ok=True)
    model, example = options.out / "backbone.onnx", (feats[:1000], coords[:1000])
    backbone = Backbone(depth=1 if options.small else 2)
    report = export(backbone, tuple(map(torch.from_numpy, example)), model, fuse=True)
    print(report)

    session, start = cf.create_session(model), time.perf_counter()
    features, sites = session.run(None, {"feats": feats, "coords": coords})
    print(f"{len(coords)} voxels to {len(sites)} in {1000 * (time.perf_counter() - start):.0f} ms")
    scan = from_above(coords // [1, 1, 2, 2], feats[:, 3], 2)
    strength = from_above(sites, np.linalg.norm(features, axis=1), 8)
    Image.fromarray(np.hstack([scan, strength])).save(options.out / "features.png")
    print(f"Wrote {model} and {options.out / 'features.png'}")
    return report


if __name__ == "__main__":
    main()
