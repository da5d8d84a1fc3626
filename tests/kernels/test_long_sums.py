"""Sums of very many terms do not drift. Triton's interpreter gets fewer of them."""

import numpy as np
import pytest
from kernels.backends import run

pytestmark = pytest.mark.usefixtures("backend")


def lopsided(rows, dtype=np.float32):
    """A first row so large that float32 loses each of the others when it adds them one by one."""
    features = np.ones((rows, 1), dtype)
    features[0] = 2**24
    return features


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("form", ["indexed", "keyed", "coordinate", "strided"])
def test_the_mean_of_a_large_group(form, dtype, backend):
    rows = 3_000_000 if backend == "cpu" else 300
    zeros = np.zeros((rows, 4), np.int64)
    indices = {"indexed": (zeros[:, 0], 1), "strided": (zeros, [1, 1, 1])}.get(form, (zeros,))
    attributes = {"kernel": [1] * 3, "stride": [1] * 3} if form == "strided" else {}
    features = np.full((rows, 5), 1.1, dtype)
    mean, *_ = run("SparseDownsample", form, features, *map(np.array, indices), **attributes)
    np.testing.assert_allclose(mean, features[:1], rtol=2e-6)


def test_large_groups_beside_small_ones():
    parents = np.repeat([0, 1, 2, 4], [600, 3, 300, 129])
    features = lopsided(len(parents))
    features[603] = np.inf
    (sums,) = run("SparseDownsample", "indexed", features, parents, np.array(5), reduction="sum")
    np.testing.assert_allclose(sums[:, 0], [2**24 + 599, 3, np.inf, 0, 129], rtol=1e-5)


def test_a_target_of_many_pairs(backend):
    rows = 200_000 if backend == "cpu" else 600
    layer = lopsided(rows), np.ones((1,) * 5, np.float32), np.ones(1, np.float32)
    zeros = np.zeros(rows, np.int64)
    (output,) = run("SparseConv3D", "pairs", *layer, np.arange(rows), zeros, zeros, np.array(2))
    np.testing.assert_allclose(output[:, 0], [2**24 + rows, 1], rtol=1e-5)


def test_the_sum_of_a_voxel_that_is_repeated_often():
    features, weight = np.full((300, 1), 1000, np.float16), np.full((1,) * 5, 2**-10, np.float16)
    layer, coords = (features, weight, np.zeros(1, np.float16)), np.zeros((300, 4), np.int64)
    (output,) = run("SparseConv3D", "coordinate", *layer, coords, repeats="sum")
    np.testing.assert_allclose(output, 300_000 / 1024, rtol=1e-3)


def test_attention_over_a_long_window(backend, monkeypatch):
    rows = 30_000
    if backend == "triton":
        rows = 150
        monkeypatch.setattr("companionforge_rewrite.kernels.triton.attention._SPAN", 64)
    query, key = np.ones((rows, 1, 1), np.float32), np.linspace(0, 3, rows, dtype=np.float32)
    key[rows // 2] = 5
    value = np.stack([np.full(rows, 1.1, np.float32), key], axis=1)
    layer = query, key[:, None, None], value[:, None]
    (output,) = run("SparseWindowAttention", "keyed", *layer, np.zeros((rows, 1), np.int64))
    weights = np.exp(key.astype(np.float64))
    np.testing.assert_allclose(output[::97, 0] / (weights @ value / weights.sum()), 1, rtol=3e-6)
