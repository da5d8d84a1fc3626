"""Layers that find their rows by `searchsorted` and its relatives, as ports write them."""

import pytest
import torch
from building import forms, fuse, op_types
from pytorch.modules import Exported, Lambda, as_feed, example
from torch import nn

OFFSETS = nn.functional.pad(torch.ones(3, 3, 3).nonzero() - 1, (1, 0))
STRIDES = torch.tensor([2**30, 2**20, 2**10, 1])
OTHERS = [example(1, 5000, (2, 20, 20, 20)), example(2, 1)]


def by_sort(keys, queries):
    ordered, order = keys.sort()
    places = torch.searchsorted(ordered, queries).clamp(max=len(keys) - 1)
    return torch.where(ordered[places] == queries, order[places], -1)


def by_argsort_from_the_right(keys, queries):
    order = keys.argsort(stable=True)
    places = (torch.searchsorted(keys[order], queries, right=True) - 1).clamp_min(0)
    return order[places].masked_fill(keys[order][places] != queries, -1)


def by_sorter(keys, queries):
    order = keys.argsort()
    places = torch.searchsorted(keys, queries.flatten(), sorter=order).view_as(queries)
    rows = order[places.clamp(0, len(keys) - 1)]
    return torch.where((places < len(keys)) & (keys[rows] == queries), rows, -1)


def by_bucketize(keys, queries):
    ordered, order = keys.sort()
    places = torch.bucketize(queries, ordered) % len(keys)
    return torch.where(ordered[places] == queries, order[places], -1)


def by_two_counts(keys, queries):
    ordered, order = keys.sort()
    low, high = (torch.searchsorted(ordered, queries, right=right) for right in (False, True))
    return torch.where(high > low, order[low.clamp(max=len(keys) - 1)], -1)


def by_isin(keys, queries):
    (ordered, order), found = keys.sort(), torch.isin(queries, keys)
    rows = torch.full_like(queries, -1)
    rows[found] = order[torch.searchsorted(ordered, queries)[found]]
    return rows


def with_a_margin(coords):
    return ((coords.long() + 1) * STRIDES).sum(-1)


def by_bits(coords):
    item, x, y, z = (coords.long() + 1).unbind(-1)
    return item << 48 | x << 32 | y << 16 | z


def convolution(find, key=with_a_margin):
    def forward(feats, coords, linear):
        rows = find(key(coords), key(coords[:, None] + OFFSETS))
        return (linear((feats[rows] * (rows >= 0)[..., None]).flatten(1)),)

    return Lambda(forward, nn.Linear(108, 3))


def on_a_grid_from_the_data(feats, coords, linear):
    size = int(coords.max()) + 1
    moved = coords[:, None].long() + OFFSETS
    strides = torch.tensor([size**3, size**2, size, 1])
    ordered, order = (coords * strides).sum(-1).sort()
    queries = (moved * strides).sum(-1)
    places = torch.searchsorted(ordered, queries).clamp(max=len(feats) - 1)
    found = ((moved >= 0) & (moved < size)).all(-1) & (ordered[places] == queries)
    return (linear(feats[order][places].masked_fill(~found[..., None], 0).flatten(1)),)


def pooled_then_convolved(feats, coords, linear):
    cells = with_a_margin(coords // 2)
    keys = cells.unique()
    parents = torch.searchsorted(keys, cells)[:, None].expand(-1, 4)
    feats = feats.new_zeros(len(keys), 4).scatter_reduce(0, parents, feats, "mean")
    queries = keys[:, None] + (OFFSETS * STRIDES).sum(1)
    places = torch.searchsorted(keys, queries).clamp(max=len(keys) - 1)
    return (linear((feats[places] * (keys[places] == queries)[..., None]).flatten(1)),)


@pytest.mark.parametrize(
    ("module", "fused"),
    [
        (convolution(by_sort), "keyed"),
        (convolution(by_argsort_from_the_right), "keyed"),
        (convolution(by_sorter), "keyed"),
        (convolution(by_bucketize), "keyed"),
        (convolution(by_two_counts), "keyed"),
        (convolution(by_isin), "keyed"),
        (convolution(by_sort, by_bits), "searched"),
        (Lambda(on_a_grid_from_the_data, nn.Linear(108, 3)), "searched"),
        (Lambda(pooled_then_convolved, nn.Linear(108, 3)), "keyed keyed"),
    ],
)
def test_a_search_fuses_away(module, fused, tmp_path):
    exported = Exported(module, example(), tmp_path)
    assert (forms(exported.report), exported.machinery) == (fused.split(), [])
    for args in OTHERS:
        with torch.no_grad():
            exported.assert_gives(args, module(*args))
    feats, coords = example()
    fuse(exported.model, [as_feed((feats, coords // 2))])  # with repeats, whose rows differ
    # The indexed form keeps the search, and must not gather at the places that it left out.
    kept = ["conv.keyed", "conv.searched"]
    assert "Loop" in op_types(fuse(exported.model, [as_feed(OTHERS[0])], skip=kept)[0])


def test_a_loop_that_differs_in_any_step_is_no_search(tmp_path):
    model = Exported(convolution(by_sort), example(), tmp_path).model
    (loop,) = (node for node in model.graph.node if node.op_type == "Loop")
    swaps = {"Add": "Sub", "Sub": "Add", "Greater": "Less", "GreaterOrEqual": "LessOrEqual"}
    steps = [node for node in loop.attribute[0].g.node if node.op_type in swaps]
    assert len(steps) == 5
    for node in steps:
        before, node.op_type = node.op_type, swaps[node.op_type]
        assert forms(fuse(model, [])[1]) == ["indexed"]
        node.op_type = before
