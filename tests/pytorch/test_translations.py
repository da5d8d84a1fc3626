"""The operators that PyTorch's exporter refuses or gets wrong, each against PyTorch."""

import pytest
import torch
from pytorch.modules import Exported, Lambda, example
from torch import nn
from torch.nn import functional


def searches(feats, coords):
    keys, order = coords[:, 1].sort(stable=True)
    queries, reals = coords[:, 1:] - 1, feats[:, 0].sort().values
    by_column = coords.T.contiguous().sort(dim=1).values
    return (
        torch.searchsorted(keys, queries),
        torch.searchsorted(keys, queries.long(), right=True, out_int32=True),
        torch.searchsorted(coords[:, 1].contiguous(), queries, side="right", sorter=order),
        torch.searchsorted(by_column, coords.T.contiguous() + 1),
        torch.searchsorted(keys, 3),
        torch.searchsorted(keys, 2.5),
        torch.searchsorted(keys, feats * 3),
        torch.searchsorted(keys[:0], queries),
        torch.bucketize(feats, reals),
        torch.bucketize(feats, torch.tensor([-1.0, 0.0, 0.5]), right=True),
        torch.isin(coords, coords[:5, 2] * 2),
        torch.isin(coords, coords[:0, 0], invert=True),
        torch.isin(feats.round(), feats[:3, 0].round().log()),
    )


def sorts(feats, coords):
    odd = feats.round().log()  # with ties, infinities and NaN
    return (
        coords[:, 1].argsort(stable=True),
        *coords.sort(dim=0, descending=True, stable=True),
        *(coords[:, 1] > 2).sort(stable=True),
        *coords.to(torch.uint8).sort(dim=1, stable=True),
        *odd.sort(dim=0, stable=True),
        *odd.sort(dim=0, stable=True, descending=True),
        *coords.cummax(0),
        *coords[:, 2].cummin(-1),
        *odd.cummax(1),
        *coords[:, 1].unique(return_inverse=True, return_counts=True),
        *(coords // 2).unique(dim=0, return_inverse=True, return_counts=True),
        *coords.to(torch.int16).unique(return_inverse=True),
        *coords[:, 0].unique_consecutive(return_counts=True),
        coords[:, 1].bincount(),
    )


def scatters(feats, coords):
    index = (coords[:, 1:2] * 2).long().expand(-1, 4)
    start, rows = torch.linspace(-1, 1, 48).view(12, 4), index[:, 0]
    return (
        *(
            base.scatter_reduce(0, index, feats, reduce, include_self=include_self)
            for base in (start, torch.zeros(12, 4))
            for reduce in ("mean", "sum", "amax", "amin")
            for include_self in (True, False)
        ),
        start.scatter_reduce(0, index[:-2, :3], feats, "mean"),
        (start * 9).long().scatter_reduce(0, index, (feats * 9).long(), "mean"),
        start.scatter_add(0, index[:-2, :3], feats),
        start.index_reduce(0, rows, feats, "mean", include_self=False),
        torch.zeros(12, 4).half().index_add(0, rows, feats.sign().half()),
        feats.index_put((rows > 4,), feats[rows > 4].flip(0)),
        feats.index_put((feats > 0,), torch.tensor(7.0), accumulate=True),
        start.index_add(0, rows, feats),
        start.index_put((rows,), feats, accumulate=True),
    )


def arithmetic(feats, coords):
    mask = coords[:, 1] > 1
    mask &= coords[:, 2] < 4
    return (
        (coords - 3) // 2,
        coords[:, 1] << 4 | coords[:, 2],
        coords << coords,
        (coords.long() * (2**53 + 1)).sum(1),
        coords[:, 1:].long().cumprod(1),
        coords % len(coords),
        functional.scaled_dot_product_attention(*[feats[None, None]] * 3, mask[:, None] & mask),
        mask,
        feats.mT,
        coords * (coords[:, 1].max().item() + 1),
        coords * int(coords[:, 1:].sum()),
        torch.arange(len(feats)) / len(feats),
        feats.new_zeros(int(coords[:, 1].max()) + 1),
    )


def divisions(feats, coords):
    keys, rows = (coords.long() - 2) * (2**27 + 1), len(coords)
    return (
        *(
            torch.div(dividend, divisor, rounding_mode=mode)
            for mode in ("floor", "trunc")
            for dividend in (keys, keys.int(), feats)
            for divisor in (3, -7, rows, coords + 1, coords.long() + 1, 0.5)
        ),
        coords * -(-rows // 16),
        coords * ((int(coords.min()) - 3) // 2),
        coords * (-100 // rows),
    )


@pytest.mark.parametrize("function", [searches, sorts, scatters, arithmetic, divisions])
def test_operators_match_pytorch_on_more_rows_than_were_traced(function, tmp_path):
    exported = Exported(Lambda(function), example(count=20, grid=(2, 4, 4, 4)), tmp_path)
    for args in (example(1, 400), example(2, 7), example(3, 3000, (2, 6, 20, 20))):
        exported.assert_gives(args, function(*args))


@pytest.mark.parametrize("opset", [18, 23])
def test_sizes_that_data_makes_need_no_bounds_from_the_module(opset, tmp_path):
    def forward(feats, coords, norm, attention):
        kept = norm(feats[feats[:, 0] > 0])
        kept = kept[kept[:, 1] > -1][None]
        keys = (kept[..., 2] > -9)[:, None, None]
        padded = functional.scaled_dot_product_attention(*[kept[None]] * 3, keys)
        return padded, attention(kept, kept, kept, need_weights=False)[0]

    module = Lambda(forward, nn.BatchNorm1d(4), nn.MultiheadAttention(4, 2, batch_first=True))
    exported = Exported(module, example(), tmp_path, opset=opset)
    for args in (example(1, 400), (torch.ones(1, 4), example(count=1)[1])):
        with torch.no_grad():
            exported.assert_gives(args, module.eval()(*args))
