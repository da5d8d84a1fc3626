"""Layers that change the set of voxels, in plain PyTorch."""

from __future__ import annotations

import itertools

import torch
from layers import OFFSETS, Conv, checked_lookup, keys_of, row_grid
from torch import Tensor, nn

HALVE = torch.tensor([1, 2, 2, 2])
CORNERS = torch.tensor([(0, *step) for step in itertools.product((0, 1), repeat=3)])


def summed(rows: Tensor, groups: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, rows.shape[1]).scatter_add(
        0, groups[:, None].expand_as(rows), rows
    )


class OnGrid(nn.Module):
    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side


class Downsample(OnGrid):
    def forward(self, feats: Tensor, coords: Tensor) -> Tensor:
        keys, parents = torch.unique(keys_of(coords // HALVE, self.side), return_inverse=True)
        return summed(feats, parents, keys.shape[0])


class Upsample(OnGrid):
    def forward(self, feats: Tensor, coarse: Tensor, fine: Tensor) -> Tensor:
        grid = row_grid(keys_of(coarse, self.side), self.side)
        return feats[grid[keys_of(fine // HALVE, self.side)]]


class Subdivide(nn.Module):
    def forward(self, feats: Tensor, coords: Tensor) -> tuple[Tensor, Tensor]:
        children = (coords * HALVE)[:, None] + CORNERS
        return feats[:, None].expand(-1, 8, -1).flatten(0, 1), children.flatten(0, 1)


class StridedConv(OnGrid):
    """3 x 3 x 3 with stride 2, by pair lists."""

    def __init__(self, side: int, channels: int) -> None:
        super().__init__(side)
        self.weight = nn.Parameter(torch.randn(27, channels, channels) / channels)

    def forward(self, feats: Tensor, coords: Tensor) -> Tensor:
        reached = coords[:, None, 1:] - OFFSETS[:, 1:]
        sites = reached // 2
        is_site = ((sites * 2 == reached) & (sites >= 0) & (sites < self.side)).all(-1)
        rows, taps = is_site.nonzero().unbind(1)
        sites = torch.cat([coords[:, None, :1].expand(-1, 27, 1), sites], -1)
        keys, targets = torch.unique(keys_of(sites, self.side)[rows, taps], return_inverse=True)
        products = torch.einsum("ni,kio->nko", feats, self.weight)
        return summed(products[rows, taps], targets, keys.shape[0])


class SubdivideThenConv(OnGrid):
    def __init__(self, side: int, channels: int, out_channels: int) -> None:
        super().__init__(side)
        self.conv = Conv(channels, checked_lookup, 2 * side, out_channels)

    def forward(self, feats: Tensor, coords: Tensor) -> Tensor:
        return self.conv(*Subdivide()(feats, coords))
