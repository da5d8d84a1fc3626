"""No exported scatter depends on the thread count."""

import onnx
import onnxruntime as ort
import pytest
import torch
from building import forms, op_types
from pytorch.modules import Exported, Lambda, as_feed, example
from torch import nn

import companionforge_rewrite as cf
from companionforge_rewrite.pytorch import export


def repeating(feats, coords):
    _, x, y, z = coords.long().unbind(1)
    grid, kept = feats.new_zeros(8, 8, 4), feats[:, 0] > 0
    by_column, apart, masked = feats.new_zeros(4, 8), feats.new_zeros(8, 4, 8), grid.clone()
    by_column[:, x] = feats.T
    apart[x, :, z - 8] = feats
    masked[x[kept], y[kept]] = feats[kept]
    return (
        by_column,
        apart,
        masked,
        grid[0].index_add(0, x, feats),
        grid[0].T.index_add(1, coords[:, 1], feats.T, alpha=2),
        grid[0].index_copy(0, x, feats),
        grid.index_put((x, y), feats),
        grid.index_put((x - 8, y), feats, accumulate=True),
        grid.index_put((x[:, None], y[:, None], torch.arange(4)), feats, accumulate=True),
        grid.index_put((x, y), torch.tensor(1.0), accumulate=True),
        grid[0].index_put((torch.tensor([1, -7, 2]),), feats[:3], accumulate=True),
    )


def on_threads(model):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 4, 4
    return ort.InferenceSession(model.SerializeToString(), options)


def test_updates_of_one_cell_land_in_order(tmp_path):
    exported = Exported(Lambda(repeating), example(count=20, grid=(1, 8, 8, 8)), tmp_path)
    assert "ScatterND" not in {*op_types(exported.model), *op_types(exported.fused)}
    random = torch.Generator().manual_seed(0)
    args = (
        torch.randint(-9, 9, (100_000, 4), generator=random).float(),
        torch.randint(8, (100_000, 4), generator=random).int(),
    )
    torch.set_num_threads(1)
    results = on_threads(exported.model).run(None, as_feed(args))
    torch.testing.assert_close(list(map(torch.from_numpy, results)), repeating(*args))


def test_an_index_out_of_range_does_not_reach_another_cell(tmp_path):
    def forward(feats, coords):
        return feats.new_zeros(8, 8, 8, 4).index_put(tuple(coords[:, 1:].T), feats)

    export(Lambda(forward), example(count=20, grid=(1, 8, 8, 8)), tmp_path / "model.onnx")
    session = on_threads(onnx.load(tmp_path / "model.onnx"))
    for cell in ([8, 1, 1], [1, 8, 1], [1, 1, 8], [-9, 1, 1], [1, -9, 1], [1, 1, -9]):
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, as_feed((torch.ones(1, 4), torch.tensor([[0, *cell]]).int())))


def test_masks_and_slices_need_no_index_for_each_element(tmp_path):
    def forward(feats, coords):
        feats = feats.clone()
        feats[coords[:, 1] > 2] = 0
        feats[1::2] += 1
        feats[:, 1:] *= 2
        return feats

    export(Lambda(forward), example(), tmp_path / "model.onnx")
    assert "ScatterElements" not in op_types(onnx.load(tmp_path / "model.onnx"))


class GridConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(12, 5)

    def forward(self, feats, coords):
        item, x, y, z = coords.long().unbind(1)
        grid = torch.full((2, 8, 8, 10), -1)
        grid[item, x, y, z + 1] = torch.arange(feats.shape[0])
        padded = torch.cat([feats, feats.new_zeros(1, 4)])
        return self.linear(torch.cat([padded[grid[item, x, y, z + k]] for k in range(3)], 1))


def test_a_lookup_in_a_scattered_grid_fuses_away(tmp_path):
    module, args = GridConv(), example(1, 500, (2, 8, 8, 8))
    exported = Exported(module, example(grid=(2, 8, 8, 8)), tmp_path)
    assert (forms(exported.report), exported.machinery) == (["coordinate"], [])
    exported.assert_gives(args, [module(*args).detach()])

    # With another stride the rows are no longer the cells' numbers, and are not read as such.
    product = next(node for node in exported.model.graph.node[::-1] if node.op_type == "Mul")
    product.op_type = "Add"
    cf.optimize(exported.model)
    assert "ScatterElements" in op_types(exported.model)
