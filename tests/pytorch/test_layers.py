"""The layers against the oracles, and their exports against them."""

import numpy as np
import oracles
import pytest
import torch
from building import forms
from pytorch.modules import Exported, Lambda, as_feed, example
from torch import nn

import companionforge_rewrite as cf
from companionforge_rewrite import InputError
from companionforge_rewrite.pytorch import layers

GRID = (6, 7, 5)


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=[0, -1], ids=["batched", "one item"])
def batch_column(request):
    return request.param


@pytest.fixture
def x(batch_column):
    grid = (2, *GRID)[batch_column < 0 :]
    return layers.SparseTensor(*example(0, 90, grid, channels=90), GRID)


def assert_close(actual, wanted):
    np.testing.assert_allclose(actual.numpy(), wanted, atol=1e-5)


def convolved(layer, x, neighbours):
    return oracles.convolve(x.features, layer.weight.data, layer.bias.data, neighbours)


def test_submanifold_convolution(x, batch_column):
    layer = layers.SubMConv3d(90, 3, (3, 5, 3), dilation=(1, 1, 2))
    coords = x.coords.numpy()
    neighbours = oracles.coordinate_neighbours(coords, (3, 5, 3), batch_column, (1, 1, 2))
    assert_close(layer(x).features, convolved(layer, x, neighbours))


def test_strided_and_inverse_convolution_and_pools(x, batch_column):
    kernel, geometry = (3, 2, 3), {"stride": (2, 2, 1), "padding": (1, 0, 0)}
    sites, neighbours = oracles.strided_neighbours(
        x.coords.numpy(), kernel, (3, 3, 3), None, batch_column, **geometry
    )
    down, up = (
        layers.SparseConv3d(90, 3, kernel, **geometry),
        layers.SparseInverseConv3d(3, 2, kernel),
    )
    coarse = down(x)
    assert (coarse.coords.tolist(), coarse.spatial_shape) == (np.array(sites).tolist(), (3, 3, 3))
    assert_close(coarse.features, convolved(down, x, neighbours))
    back = oracles.inverse_neighbours(
        np.array(sites), x.coords.numpy(), kernel, batch_column, **geometry
    )
    assert_close(up(coarse).features, convolved(up, coarse, back))
    groups = [x.features.numpy()[[row for row in rows if row is not None]] for rows in neighbours]
    for pool, reduce in ((layers.SparseMaxPool3d, np.max), (layers.SparseAvgPool3d, np.mean)):
        assert_close(pool(kernel, **geometry)(x).features, [reduce(g, axis=0) for g in groups])


@pytest.mark.parametrize("reduction", ["sum", "mean", "mean_with_self", "max"])
def test_downsample_and_upsample(x, batch_column, reduction):
    cells = oracles.coarse_voxels(x.coords.numpy(), (2, 3, 1), batch_column)
    keys, parents = np.unique(cells, axis=0, return_inverse=True)
    coarse = layers.Downsample((2, 3, 1), reduction)(x)
    assert (coarse.coords.tolist(), coarse.spatial_shape) == (keys.tolist(), (3, 3, 5))
    wanted = oracles.pool(x.features.numpy(), parents, len(keys), reduction)
    assert_close(coarse.features, wanted)
    assert_close(layers.Upsample()(coarse).features, wanted[parents])


@pytest.mark.parametrize("is_masked", [False, True])
def test_subdivide(x, batch_column, is_masked):
    keep = x.features[:, :4] > 0 if is_masked else None
    parents, coords = oracles.subdivide(
        x.coords.numpy(), keep if keep is None else keep.numpy(), (2, 1, 2), None, batch_column
    )
    fine = layers.Subdivide((2, 1, 2))(x, keep)
    assert fine.coords.tolist() == np.array(coords).tolist()
    assert_close(fine.features, x.features[parents])


@pytest.mark.parametrize(("window", "shift"), [((4, 2, 3), (2, 1, 0)), (None, (0, 0, 0))])
def test_window_attention(x, batch_column, window, shift):
    operands = x.features.view(-1, 3, 2, 15).unbind(1)
    labels = oracles.windows(x.coords.numpy(), window or (0, 0, 0), shift, batch_column)
    wanted = oracles.attend(*(operand.numpy() for operand in operands), labels)
    assert_close(layers.window_attention(*operands, x, window, shift), wanted)


def test_the_dual_grid_of_a_block_is_closed_and_faces_one_way():
    coords = torch.ones(2, 2, 2).nonzero()
    flags = torch.stack([coords[:, [1, 2]], coords[:, [0, 2]], coords[:, [0, 1]]], 1).sum(2) == 0
    faces = layers.DualGrid()(layers.SparseTensor(coords, coords), flags)
    a, b, c = coords[faces].float().unbind(1)
    assert (
        sorted(torch.linalg.cross(b - a, c - a).abs().argmax(1).tolist())
        == [0] * 4 + [1] * 4 + [2] * 4
    )


def test_trellis_names_for_a_convolutions_weights_load():
    source, layer = nn.ModuleDict({"conv": layers.SubMConv3d(2, 3)}), layers.SubMConv3d(2, 3)
    layer.load_state_dict(state := source.state_dict())
    assert torch.equal(layer.weight, state["conv.weight"])


@pytest.mark.parametrize(
    ("layer", "coords", "message"),
    [
        (layers.SubMConv3d(1, 1), [[0, 0, 0], [0, 0, 70000]], "row 1 .* outside the grid"),
        (layers.SubMConv3d(1, 1), [[0, 0], [0, 1]], "coords must be integers of shape"),
        (layers.SubMConv3d(1, 1), [[0, 0, 0]], "2 features for 1 voxels"),
        (layers.SparseMaxPool3d(2), [[0, 0, 0], [0, 0, 1]], "needs .* spatial_shape"),
        (layers.Upsample(), [[0, 0, 0], [0, 0, 1]], "no Downsample"),
        (layers.SparseInverseConv3d(1, 1, 2), [[0, 0, 0], [0, 0, 1]], "no strided layer"),
    ],
)
def test_bad_input_is_named(layer, coords, message):
    with pytest.raises(InputError, match=message):
        layer(layers.SparseTensor(torch.ones(2, 1), torch.tensor(coords)))


def test_coords_that_are_edited_in_place_are_searched_again(tmp_path):
    def forward(feats, coords, conv, subdivide, *, is_fresh=False):
        x = conv(layers.SparseTensor(feats, coords.clone()))
        subdivide(x).coords.zero_()
        children = subdivide(x).coords
        x.coords[:, 1:] *= 2
        return conv(layers.SparseTensor(x.features, x.coords) if is_fresh else x).features, children

    module = Lambda(forward, layers.SubMConv3d(4, 4), layers.Subdivide())
    wanted = forward(*example(1), *module.parts, is_fresh=True)
    assert wanted[1].any()
    with torch.inference_mode():
        torch.testing.assert_close(module(*example(1)), wanted)
    Exported(module, example(), tmp_path).assert_gives(example(1), wanted)


def test_padded_rows_are_taken_and_a_voxel_that_has_no_key_is_refused(tmp_path):
    network = layers.SparseSequential(
        layers.SubMConv3d(4, 4), layers.SubMConv3d(4, 4), layers.SparseConv3d(4, 4, 3, 2, 1)
    )
    module = Lambda(lambda f, c, n: [n(layers.SparseTensor(f, c, (6, 6, 6))).features], network)
    exported = Exported(module, example(), tmp_path)
    feats, coords = (nn.functional.pad(x, (0, 0, 0, 50)) for x in example(1))
    exported.assert_gives((feats, coords), module(feats, coords))
    coords[-50:] = -1
    exported.assert_gives((feats, coords), module(feats, coords))
    coords[3, 2] = 70_000
    for model in (exported.model, exported.fused):
        with pytest.raises(InputError, match="grid from"):
            cf.create_session(model).run(None, as_feed((feats, coords)))


def every_layer(feats, coords, network, subdivide, mesher):
    x = network(layers.SparseTensor(feats, coords, (2**15,) * 3))
    x = subdivide(subdivide(x), x.features.repeat_interleave(8, 0).repeat(1, 2).float() > 0)
    return x.features, x.coords, mesher(x, x.features[:, 1:] < 0.1)


@pytest.mark.parametrize("columns", [4, 3])
def test_every_layer_fuses_whole_and_needs_no_memory_for_the_grid(columns, tmp_path):
    network = layers.SparseSequential(
        layers.SubMConv3d(4, 80),
        layers.SubMConv3d(80, 4),
        layers.Downsample(),
        layers.WindowAttention(4, 2, 2, 1, qk_rms_norm=True),
        layers.Upsample(),
        layers.SparseAvgPool3d(3, 2, 1),
        layers.SparseInverseConv3d(4, 4, 3),
    )
    module = Lambda(every_layer, network, layers.Subdivide(), layers.DualGrid())
    grid = (2, 6, 6, 6)[-columns:]
    exported = Exported(module, example(grid=grid), tmp_path)
    assert not exported.machinery
    assert set(forms(exported.report)) == {
        *("coordinate", "indexed", "strided", "inverse", "masked", "dual_coordinate")
    }
    assert len(exported.report.counts) == 6
    for count in (200, 1):
        feats, coords = example(1, count, grid)
        coords[:, -3:] += 14000
        coords[:, :-3] *= 20000  # whose keys a sum in doubles would round
        exported.assert_gives((feats, coords), module(feats, coords))


def test_half_precision_fuses_whole(tmp_path):
    network = layers.SparseSequential(
        layers.SparseConv3d(4, 4, 2, 2), layers.WindowAttention(4, 1, 2), layers.SubMConv3d(4, 2)
    )
    module = Lambda(
        lambda f, c, n: [n(layers.SparseTensor(f, c, (6, 6, 6))).features], network
    ).half()
    traced, other = ((feats.half(), coords) for feats, coords in (example(), example(1, 300)))
    exported = Exported(module, traced, tmp_path)
    assert (forms(exported.report), exported.machinery) == (["strided", *["coordinate"] * 2], [])
    exported.assert_gives(other, module(*other), 1e-2)
