"""Sparse layers as people write them in plain PyTorch, and voxels to run them on.

Run as a script, this writes the demo's model and voxels into testdata/demo/.
"""

from __future__ import annotations

import itertools
import logging
import warnings
from pathlib import Path

import numpy as np
import numpy.typing as npt
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

Feed = dict[str, npt.NDArray[np.generic]]

OFFSETS = torch.tensor([(0, *step) for step in itertools.product((-1, 0, 1), repeat=3)])


def shell(count: int) -> tuple[npt.NDArray[np.int32], int]:
    """About `count` voxels of a sphere's surface, with 18 of 27 neighbours, and the grid's side."""
    radius = (count / (8 * np.pi)) ** 0.5
    side = 2 * int(radius) + 4
    x, y, z = np.ogrid[:side, :side, :side]
    distance = np.sqrt(sum((axis - side / 2) ** 2 for axis in (x, y, z)))
    return np.argwhere(np.abs(distance - radius)[None] < 1).astype(np.int32, order="C"), side


def keys_of(coords: Tensor, side: int) -> Tensor:
    return (coords * torch.tensor([side**3, side**2, side, 1])).sum(-1)


def row_grid(keys: Tensor, side: int) -> Tensor:
    return torch.full((side**3,), -1).scatter(0, keys, torch.arange(keys.shape[0]))


def padded_lookup(coords: Tensor, side: int) -> Tensor:
    """The cheapest plain lookup: a grid with a margin needs no bounds checks."""
    keys = keys_of(coords.long() + torch.tensor([0, 1, 1, 1]), side + 2)
    return row_grid(keys, side + 2)[keys[:, None] + keys_of(OFFSETS, side + 2)]


def checked_lookup(coords: Tensor, side: int) -> Tensor:
    wanted = coords.long()[:, None] + OFFSETS
    inside = ((wanted >= 0) & (wanted < side)).all(-1)
    found = row_grid(keys_of(coords.long(), side), side)[
        torch.where(inside, keys_of(wanted, side), 0)
    ]
    return torch.where(inside, found, -1)


class Conv(nn.Module):
    """One gather, in which -1 wraps round to a row of zeros, and one GEMM."""

    def __init__(self, channels: int, lookup=None, side: int = 0, out_channels: int = 0) -> None:
        super().__init__()
        self.lookup, self.side = lookup, side
        self.linear = nn.Linear(27 * channels, out_channels or channels)

    def forward(self, feats: Tensor, indices: Tensor) -> Tensor:
        table = self.lookup(indices, self.side) if self.lookup else indices
        rows = functional.embedding(table, functional.pad(feats, (0, 0, 0, 1)))
        return self.linear(rows.flatten(1))


class MaskedAttention(nn.Module):
    """Attention within windows of 8 x 8 x 8, by an N x N mask."""

    def forward(self, qkv: Tensor, coords: Tensor) -> Tensor:
        window = keys_of(coords.long() // torch.tensor([1, 8, 8, 8]), 64)
        q, k, v = qkv[None].permute(2, 0, 3, 1, 4)
        out = functional.scaled_dot_product_attention(q, k, v, window[:, None] == window[None])
        return out[0].transpose(0, 1)


class Block(nn.Module):
    """Two convolutions that share a lookup, then window attention."""

    def __init__(self, channels: int = 32, side: int = 64) -> None:
        super().__init__()
        self.side, self.first, self.second = side, Conv(channels), Conv(channels)
        self.to_qkv, self.attention = nn.Linear(channels, 3 * channels), MaskedAttention()

    def forward(self, feats: Tensor, coords: Tensor) -> Tensor:
        table = checked_lookup(coords, self.side)
        feats = feats + self.second(self.first(feats, table).relu(), table)
        qkv = self.to_qkv(feats).unflatten(1, (3, 2, -1))
        return feats + self.attention(qkv, coords).flatten(1)


def export(module: nn.Module, feed: Feed, *, optimize: bool = True) -> onnx.ModelProto:
    logging.disable(logging.WARNING)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module.eval(),
            tuple(map(torch.from_numpy, feed.values())),
            input_names=list(feed),
            dynamic_shapes=[{0: "fine" if name == "fine" else "voxels"} for name in feed],
            opset_version=23,
            optimize=optimize,
            verbose=False,
        )
    for node in program.model.graph:
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)  # it names local folders
    return program.model_proto


if __name__ == "__main__":
    torch.manual_seed(0)
    folder = Path(__file__).parents[1] / "testdata" / "demo"
    coords, _ = shell(6000)
    feats = np.zeros((len(coords), 32), np.float32)
    onnx.save(
        export(Block(), {"feats": feats, "coords": coords}, optimize=False), folder / "block.onnx"
    )
    np.savez_compressed(folder / "voxels.npz", coords=coords)
