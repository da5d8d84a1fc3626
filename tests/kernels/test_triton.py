"""What only the Triton back end has. The other tests here run on both."""

import numpy as np
import oracles
import pytest
from kernels.backends import on_triton
from kernels.samples import features, voxels

from companionforge_rewrite.errors import ContractError

torch = pytest.importorskip("torch")
triton = pytest.importorskip("companionforge_rewrite.kernels.triton")

COORDS = voxels(0, (2, 6, 7, 8), 0.3)


@pytest.mark.parametrize("kernel", [(3, 3, 3), (5, 3, 3)])
def test_rows_sorted_by_their_taps(kernel, monkeypatch):
    monkeypatch.setattr("companionforge_rewrite.kernels.triton.conv._WORTH_SORTING", 0)
    weight = features(4, 3 * np.prod(kernel)).reshape(4, *kernel, 3)
    layer = features(len(COORDS)), weight, features(4, 1).ravel()
    (output,) = on_triton("SparseConv3D", "coordinate", *layer, COORDS)
    wanted = oracles.convolve(*layer, oracles.coordinate_neighbours(COORDS, kernel))
    np.testing.assert_allclose(output, wanted, atol=1e-4)


def test_takes_views_and_parameters():
    place = triton.Device.best().place
    rows = torch.nn.Parameter(torch.randn(6, 5, device=place)).T[:, ::2]
    parents = torch.tensor([4, 9, 0, 9], device=place)[::2]
    (output,) = triton.run("SparseUpsample", "indexed", rows, parents)
    assert torch.equal(output, rows[parents])


def test_refuses_arrays():
    with pytest.raises(ContractError, match=r"tensors on one device, not \['cpu', 'ndarray'\]"):
        triton.run("SparseUpsample", "indexed", torch.ones(2, 3), np.arange(2))
