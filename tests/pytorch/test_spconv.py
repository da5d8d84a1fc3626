"""Networks of real spconv layers, against spconv's CPU build."""

import copy

import numpy as np
import pytest
import torch
from building import forms
from pytorch.modules import Exported, Lambda, as_feed, example
from torch import nn
from torch.nn import functional

import companionforge_rewrite as cf
from companionforge_rewrite.errors import InputError
from companionforge_rewrite.pytorch import ExportError, export, layers
from companionforge_rewrite.pytorch.spconv import layers as stand_ins

spconv = pytest.importorskip("spconv.pytorch")
pytestmark = pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")

GRID = (21, 24, 18)


def normed(conv):
    norm = nn.BatchNorm1d(conv.out_channels)
    norm.running_mean.normal_(0, 0.1)
    norm.running_var.uniform_(0.02, 0.1)
    return spconv.SparseSequential(conv, norm, nn.ReLU())


def subm(channels, out_channels, key):
    return normed(spconv.SubMConv3d(channels, out_channels, 3, padding=1, indice_key=key))


class Second(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = spconv.SparseSequential(
            subm(4, 8, "subm1"),
            subm(8, 8, "subm1"),
            normed(spconv.SparseConv3d(8, 16, 3, 2, padding=1, bias=False)),
            subm(16, 16, "subm2"),
            normed(spconv.SparseConv3d(16, 16, 3, 2, padding=(0, 1, 1), bias=False)),
            normed(spconv.SparseConv3d(16, 6, (3, 1, 1), (2, 1, 1), bias=False)),
        )

    def forward(self, feats, coords):
        batch_size = int(coords[:, 0].max()) + 1
        volume = self.stages(spconv.SparseConvTensor(feats, coords.int(), GRID, batch_size)).dense()
        return volume.flatten(1, 2)


class Residual(spconv.SparseModule):
    def __init__(self, channels, key):
        super().__init__()
        self.first = subm(channels, channels, key)
        self.second = spconv.SubMConv3d(channels, channels, 3, indice_key=key)

    def forward(self, x):
        out = self.second(self.first(x))
        return out.replace_feature(functional.relu(out.features + x.features))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = spconv.SparseSequential(spconv.SubMConv3d(4, 6, 1), Residual(6, "fine"))
        self.inner = spconv.SparseSequential(
            normed(spconv.SparseConv3d(6, 8, 2, 2, indice_key="down")),
            Residual(8, "coarse"),
            spconv.SparseMaxPool3d(3, 2, 1, indice_key="pool"),
            spconv.SubMConv3d(8, 8, (3, 1, 3), dilation=2),
            spconv.SparseInverseConv3d(8, 8, 3, indice_key="pool"),
            spconv.SparseInverseConv3d(8, 6, 2, indice_key="down"),
        )
        self.join, self.head = spconv.JoinTable(), subm(12, 3, "fine")

    def forward(self, feats, coords):
        skip = self.stem(spconv.SparseConvTensor(feats, coords, GRID, 3))
        return self.head(self.join([skip, self.inner(skip)])).features


def by_spconv(module, args):
    twin, threads = copy.deepcopy(module).eval(), torch.get_num_threads()
    for layer in twin.modules():
        if isinstance(layer, spconv.conv.SparseConvolution):
            layer.training = True  # the CPU build adds a bias in no other mode
    torch.set_num_threads(1)  # on more it gives wrong rows
    try:
        with torch.no_grad():
            return twin(*args)
    finally:
        torch.set_num_threads(threads)


def sorted_rows(x):
    order = x.indices.unique(dim=0, return_inverse=True)[1].argsort()
    return x.features[order], x.indices[order]


def on_tensor(*parts):
    def forward(feats, coords, network):
        return network(spconv.SparseConvTensor(feats, coords, GRID, 3))

    return Lambda(forward, spconv.SparseSequential(*parts))


TRACED = example(0, 200, (2, *GRID))
OTHERS = [example(1, 4000, (3, *GRID)), example(2, 60, (1, *GRID))]


@pytest.mark.parametrize(
    ("network", "fused", "machinery"),
    [
        (Second, "coordinate coordinate strided coordinate strided strided", ["ScatterElements"]),
        (UNet, "coordinate coordinate strided " * 2 + "coordinate inverse inverse coordinate", []),
    ],
)
def test_a_network_matches_spconv_on_other_voxels(network, fused, machinery, tmp_path):
    torch.manual_seed(0)
    module = network()
    before = [(type(part), part.training) for part in module.modules()]
    exported = Exported(module, TRACED, tmp_path)
    assert (forms(exported.report), exported.machinery) == (fused.split(), machinery)
    assert [(type(part), part.training) for part in module.modules()] == before
    for args in OTHERS:
        wanted = by_spconv(module, args)
        assert wanted.std() > 0.02
        exported.assert_gives(args, [wanted])


def test_new_voxels_come_sorted_and_a_subclass_keeps_its_own_forward(tmp_path):
    class Doubled(spconv.SparseConv3d):
        def forward(self, x):
            return super().forward(x.replace_feature(2 * x.features))

    module = on_tensor(Doubled(4, 5, 3, (1, 2, 3), 2, 2), nn.ReLU(), spconv.SparseMaxPool3d(2))
    exported = Exported(module, TRACED, tmp_path)
    assert [value.name for value in exported.model.graph.output] == ["features", "indices"]
    assert not exported.machinery
    exported.assert_gives(OTHERS[0], sorted_rows(by_spconv(module, OTHERS[0])))


def test_the_pools_that_spconv_runs_only_on_a_gpu_match_dense_ones(tmp_path):
    def forward(feats, coords, mean, maximum, whole):
        x = spconv.SparseConvTensor(feats, coords, GRID, 3)
        return mean(x).dense(), maximum(x).dense(), whole(x)

    maximum = spconv.SparseMaxPool3d(2)
    maximum.algo = spconv.ConvAlgo.MaskImplicitGemm  # which keeps a negative maximum
    module = Lambda(forward, spconv.SparseAvgPool3d(3, 2, 1), maximum, spconv.SparseGlobalMaxPool())
    feats, coords = OTHERS[0]
    volume, ones = (layers.SparseTensor(x, coords, GRID).dense(3) for x in (feats, feats * 0 + 1))
    totals, counts = (functional.avg_pool3d(x, 3, 2, 1) for x in (volume, ones))
    volume = volume.masked_fill(ones == 0, -torch.inf)
    greatest = functional.max_pool3d(volume, 2).nan_to_num(neginf=0)
    wanted = (totals / counts).nan_to_num(), greatest, volume.amax((2, 3, 4))
    Exported(module, TRACED, tmp_path).assert_gives(OTHERS[0], wanted)


def test_a_grid_whose_size_comes_from_the_data_stays_dynamic(tmp_path):
    def forward(feats, coords, network):
        shape = (coords[:, 1:].max(0).values + 1).tolist()
        return network(spconv.SparseConvTensor(feats, coords, shape, coords[:, 0].max().item() + 1))

    network = spconv.SparseSequential(subm(4, 4, "a"), spconv.SparseConv3d(4, 4, 2, 2))
    module = Lambda(forward, network)
    exported = Exported(module, example(), tmp_path)
    assert (forms(exported.report), exported.machinery) == (["coordinate", "strided"], [])
    exported.assert_gives(OTHERS[0], sorted_rows(by_spconv(module, OTHERS[0])))
    too_wide = as_feed(example()) | {"coords": example()[1].numpy() + np.int32([0, 0, 55_000, 0])}
    for model in (exported.model, exported.fused):
        with pytest.raises(InputError, match="at most 50000 along an axis"):
            cf.create_session(model).run(None, too_wide)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: spconv.SparseConvTranspose3d(4, 4, 2, 2), "is a transposed convolution"),
        (lambda: spconv.SubMConv2d(4, 4, 3), "has 2 dimensions"),
        (lambda: spconv.SubMConv3d(4, 4, 2), "has an even kernel size"),
        (lambda: spconv.SubMConv3d(4, 4, 5, indice_key="a"), "shares the key 'a'"),
        (lambda: spconv.SparseMaxPool3d(2, indice_key="a"), "a key that is taken"),
        (lambda: spconv.SparseInverseConv3d(4, 4, 3, indice_key="a"), "follows no strided layer"),
        (lambda: spconv.SparseGlobalAvgPool(), "gives only its first channel"),
        (lambda: spconv.tables.AddTableMisaligned(), "is not supported"),
    ],
)
def test_an_unsupported_layer_is_named_with_its_path(layer, message, tmp_path):
    name = type(layer := layer()).__name__
    with pytest.raises(ExportError, match=f"the {name} at 'parts.0.1' .*{message}"):
        export(on_tensor(subm(4, 4, "a"), layer), TRACED, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_submanifold_layer_that_spconv_would_answer_otherwise_is_refused(tmp_path):
    reused = on_tensor(subm(4, 4, "a"), spconv.SparseConv3d(4, 4, 3, 1, 1), subm(4, 4, "a"))
    with pytest.raises(ExportError, match="shares the key 'a' with a layer on other voxels"):
        export(reused, TRACED, tmp_path / "model.onnx")
    with pytest.raises(ExportError, match="has a voxel outside its spatial_shape"):
        export(on_tensor(subm(4, 4, "a")), example(grid=(2, *GRID[::-1])), tmp_path / "model.onnx")


def test_the_file_refuses_a_voxel_outside_the_grid_and_takes_an_empty_frame(tmp_path):
    exported = Exported(
        on_tensor(spconv.SparseConv3d(4, 4, 2, 2), subm(4, 5, "a")), TRACED, tmp_path
    )
    for column, value in ((0, 3), (0, -1), (1, GRID[0]), (3, GRID[2]), (2, -1)):
        feed = as_feed((TRACED[0], TRACED[1].clone()))
        feed["coords"][7, column] = value
        for model in (exported.model, exported.fused):
            with pytest.raises(InputError, match="inside spconv's batch_size and spatial_shape"):
                cf.create_session(model).run(None, feed)
    exported.assert_gives([x[:0] for x in TRACED], [torch.zeros(0, 5), TRACED[1][:0]])


def test_a_fused_file_takes_padding_but_no_voxel_with_two_features(tmp_path):
    module, path = on_tensor(subm(4, 4, "a"), subm(4, 4, "a")), tmp_path / "model.onnx"
    export(module, TRACED, path, fuse=True)
    feats, coords = (functional.pad(x, (0, 0, 0, 30)) for x in OTHERS[1])
    actual, _ = (session := cf.create_session(path)).run(None, as_feed((feats, coords)))
    torch.testing.assert_close(
        torch.from_numpy(actual), by_spconv(module, (feats, coords)).features
    )
    feats[-1] = 1
    with pytest.raises(InputError, match="repeats the voxel"):
        session.run(None, as_feed((feats, coords)))


def test_a_grid_that_is_longer_than_16_bits(tmp_path):
    def forward(feats, coords, network):
        return network(spconv.SparseConvTensor(feats, coords, [100_000, *GRID[1:]], 3)).features

    exported = Exported(module := Lambda(forward, subm(4, 4, "a")), TRACED, tmp_path)
    assert (forms(exported.report), exported.machinery) == (["coordinate"], [])
    far = OTHERS[0][0], OTHERS[0][1] + torch.tensor([0, 100_000 - GRID[0], 0, 0]).int()
    exported.assert_gives(far, [by_spconv(module, far)])


def test_indices_that_change_between_layers(tmp_path):
    def forward(feats, coords, first, second, keyed):
        x = first(spconv.SparseConvTensor(feats, coords.clone(), [64] * 3, 3))
        x.indices[:, 1:] *= 2
        x = second(x)
        x.indices = x.indices + 1  # which a layer of a known key ignores
        x = keyed(x)
        return x.features, x.indices

    module = Lambda(forward, subm(4, 4, "a"), subm(4, 4, None), subm(4, 4, "a"))
    Exported(module, TRACED, tmp_path).assert_gives(OTHERS[0], by_spconv(module, OTHERS[0]))


def test_the_check_runs_spconv_itself(tmp_path, monkeypatch):
    convolve = stand_ins.convolve
    monkeypatch.setattr(stand_ins, "convolve", lambda x, w, *rest: convolve(x, w.flip(1), *rest))
    with pytest.raises(ExportError, match="differs from the module on the example"):
        export(on_tensor(subm(4, 4, "a")), TRACED, tmp_path / "model.onnx")


def test_a_maximum_on_which_spconvs_builds_disagree_is_refused(tmp_path):
    module, (feats, coords) = on_tensor(spconv.SparseMaxPool3d(2)), TRACED
    with pytest.raises(ExportError, match=r"'parts.0.0' gets negative .*MaskImplicitGemm.*ReLU"):
        export(module, TRACED, tmp_path / "model.onnx")
    exported = Exported(module, (feats.abs(), coords), tmp_path)
    for model in (exported.model, exported.fused):
        with pytest.raises(InputError, match=r"SparseMaxPool is negative.*MaskImplicitGemm"):
            cf.create_session(model).run(None, as_feed(TRACED))


def test_our_layers_load_spconvs_weights():
    theirs = on_tensor(
        spconv.SubMConv3d(4, 6, 1),
        normed(spconv.SparseConv3d(6, 5, 3, 2, 1, indice_key="a")),
        spconv.SubMConv3d(5, 5, 3, dilation=2),
        spconv.SparseInverseConv3d(5, 3, 3, indice_key="a"),
        spconv.SparseConv3d(3, 2, 1, 2),
    )
    ours = layers.SparseSequential(
        layers.SubMConv3d(4, 6, 1),
        layers.SparseSequential(layers.SparseConv3d(6, 5, 3, 2, 1), nn.BatchNorm1d(5), nn.ReLU()),
        layers.SubMConv3d(5, 5, 3, dilation=2),
        layers.SparseInverseConv3d(5, 3, 3),
        layers.SparseConv3d(3, 2, 1, 2),
    )
    ours.eval().load_state_dict(theirs.parts[0].state_dict())
    out = ours(layers.SparseTensor(*OTHERS[0], GRID))
    torch.testing.assert_close(
        (out.features, out.coords), sorted_rows(by_spconv(theirs, OTHERS[0]))
    )
