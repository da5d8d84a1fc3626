"""What only the Triton back end has. The other tests here run on both."""

import contextlib
import os
import runpy
import subprocess
import sys

import numpy as np
import oracles
import pytest
from building import TESTDATA
from kernels import backends
from kernels.backends import on_triton
from kernels.fuzzing import Case
from kernels.samples import features, voxels

from companionforge_rewrite import kernels, registry
from companionforge_rewrite.errors import ContractError, InputError
from companionforge_rewrite.kernels.forms import KERNELS

torch = pytest.importorskip("torch")
triton = pytest.importorskip("companionforge_rewrite.kernels.triton")

COORDS = voxels(0, (2, 6, 7, 8), 0.3)
LOOKUPS = [
    (op_type, form)
    for op_type, form in KERNELS
    if "repeats"
    in (a.name for a in registry.lookup(registry.DOMAIN, op_type).form(form).attributes)
]


@pytest.mark.parametrize("kernel", [(3, 3, 3), (5, 3, 3)])
def test_rows_sorted_by_their_taps(kernel, monkeypatch):
    monkeypatch.setattr("companionforge_rewrite.kernels.triton.conv._WORTH_SORTING", 0)
    weight = features(4, 3 * np.prod(kernel)).reshape(4, *kernel, 3)
    layer = features(len(COORDS)), weight, features(4, 1).ravel()
    (output,) = on_triton("SparseConv3D", "coordinate", *layer, COORDS)
    wanted = oracles.convolve(*layer, oracles.coordinate_neighbours(COORDS, kernel))
    np.testing.assert_allclose(output, wanted, atol=1e-4)


@pytest.mark.parametrize(("op_type", "form"), LOOKUPS)
def test_repeats_and_strays_give_what_the_cpu_does(op_type, form, monkeypatch):
    """One small case for each value of `repeats`, and one with voxels below the grid."""
    monkeypatch.setattr(backends, "current", "triton")
    cases = {}
    for case in (Case(op_type, form, seed, (np.int64,)) for seed in range(400)):
        is_small = 7 <= case.sizes["rows"] <= 30 and case.sizes["taps"] <= 12
        if is_small and case.is_padded and not case.is_spoilt and case.sizes["out_rows"] <= 110:
            is_below = case.given.get("least") and case.inputs["coords"].min() < 0
            is_refused = case.given["repeats"] == "error"
            cases.setdefault(
                "below" if is_below and not is_refused else case.given["repeats"], case
            )
    assert len(cases) >= 2
    for case in cases.values():
        arguments = (op_type, form, *case.inputs.values())
        with contextlib.suppress(InputError):  # `run` has compared the two messages
            actual, wanted = (
                run(*arguments, **case.given)[0] for run in (backends.run, kernels.run)
            )
            slack = 1e-3 if wanted.itemsize >= 4 else 0.3
            np.testing.assert_allclose(*np.float64([actual, wanted]), rtol=slack / 10, atol=slack)


def test_takes_views_and_parameters():
    place = triton.Device.best().place
    rows = torch.nn.Parameter(torch.randn(6, 5, device=place)).T[:, ::2]
    parents = torch.tensor([4, 9, 0, 9], device=place)[::2]
    (output,) = triton.run("SparseUpsample", "indexed", rows, parents)
    assert torch.equal(output, rows[parents])


def test_refuses_arrays():
    with pytest.raises(ContractError, match=r"tensors on one device, not \['cpu', 'ndarray'\]"):
        triton.run("SparseUpsample", "indexed", torch.ones(2, 3), np.arange(2))


def test_tritons_own_switch_may_be_set():
    script = """if True:
        import torch
        from companionforge_rewrite.kernels import triton
        rows, groups = torch.ones(3, 1, 2, dtype=torch.bfloat16), torch.zeros(3, 1, dtype=int)
        (output,) = triton.run("SparseWindowAttention", "keyed", rows, rows, rows, groups)
        assert torch.equal(output, rows)"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


def test_the_benchmarks_plain_peers_compute_the_same_layers(monkeypatch):
    monkeypatch.syspath_prepend(folder := TESTDATA.parent / "benchmarks")
    gpu = runpy.run_path(folder / "gpu.py")
    for contestants in (
        gpu["conv_contestants"](100, 4, "cpu"),
        gpu["attention_contestants"](400, 1, 4, "cpu"),
    ):
        contestants.popitem()  # the last needs a GPU
        gpu["check"](contestants)
