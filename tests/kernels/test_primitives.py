import numba
import numpy as np
import onnx_ir as ir
import pytest

from companionforge_rewrite import registry
from companionforge_rewrite.kernels.backend import NO_FAULT
from companionforge_rewrite.kernels.cpu import halves, simd
from companionforge_rewrite.kernels.cpu.jit import native
from companionforge_rewrite.kernels.cpu.parallel import THIS_THREAD, parallel_for
from companionforge_rewrite.kernels.forms import KERNELS

HALVES = [ir.DataType.FLOAT16.numpy(), ir.DataType.BFLOAT16.numpy()]


def assert_same_floats(actual, wanted):
    with np.errstate(invalid="ignore"):
        actual, wanted = actual.astype(np.float32), wanted.astype(np.float32)
    np.testing.assert_array_equal(actual, wanted)
    numbers = ~np.isnan(wanted)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(wanted[numbers]))


def test_every_form_has_a_kernel():
    assert KERNELS.keys() == {(op.name, form.name) for op in registry.OPS for form in op.forms}


@pytest.mark.parametrize("dtype", HALVES)
def test_widens_every_half(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    assert_same_floats(halves.widen(every, THIS_THREAD), every)


@pytest.mark.parametrize("dtype", HALVES)
def test_narrows_around_every_tie(dtype):
    ties = np.arange(2**20, dtype=np.uint32) << 12
    wide = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    narrow = np.empty(len(wide), dtype)
    halves.narrow(wide, narrow, THIS_THREAD)
    with np.errstate(all="ignore"):
        assert_same_floats(narrow, wide.astype(dtype))


def test_exp_is_as_good_as_float32():
    @numba.njit
    def exp(values):
        for i in range(len(values)):
            simd.store(values, i, simd.exp(simd.load(values, i, 1)))
        return values

    x = np.linspace(-87, 0, 100_001, dtype=np.float32)
    np.testing.assert_allclose(exp(x.copy()), np.exp(x.astype(np.float64)), rtol=3e-7)
    special = np.float32([0, -88, -1e30, -np.inf, np.nan])
    np.testing.assert_array_equal(exp(special), [1, 0, 0, 0, np.nan])


@pytest.mark.parametrize(
    ("triple", "features", "registers"),
    [
        ("x86_64-unknown-linux-gnu", "+avx,+avx2,+avx512f", (16, 32)),
        ("x86_64-unknown-linux-gnu", "+avx,+avx2,-avx512f", (8, 16)),
        ("x86_64-unknown-linux-gnu", "-avx", (4, 16)),
        ("arm64-apple-darwin", "", (4, 32)),
    ],
)
def test_vectors_follow_the_cpu(triple, features, registers):
    assert simd.register_file(triple, features) == registers


def test_parallel_for_passes_on_the_least_fault_and_any_exception():
    @native
    def task(index, faults):
        if faults[index] < NO_FAULT:
            raise MemoryError("from a task")
        return faults[index]

    loop = numba.njit(lambda faults: parallel_for(THIS_THREAD, task, len(faults), (faults,)))
    assert loop(np.array([NO_FAULT, NO_FAULT])) == NO_FAULT
    assert loop(np.array([7, NO_FAULT, 3, 5])) == 3
    with pytest.raises(MemoryError, match="from a task"):
        loop(np.array([NO_FAULT, -2]))
