"""Each launch that the ops make compiles to a CUDA binary, as Triton's JIT would make it."""

import gc
import re
from types import SimpleNamespace

import numpy as np
import pytest
from kernels.nodes import COORDS, NODES, inputs_of
from kernels.samples import FLOATS

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from companionforge_rewrite.kernels import triton as backend  # noqa: E402
from companionforge_rewrite.kernels.triton.launching import OPTIONS, Kernel  # noqa: E402

SHARED_BYTES = 99 * 1024  # what sm_89 gives a block, which is the least of the three
TENSOR_CORES = re.compile(r"mma[.\w]*\.(tf32|f16|bf16)\b")


@pytest.fixture(params=[80, 89, 90], ids="sm_{}".format)
def compile_op(request, monkeypatch, tmp_path):
    """Runs an op in the interpreter, and returns the binary for each kernel that it launched."""
    driver = SimpleNamespace(
        get_current_device=lambda: -request.param,  # Triton keeps binaries by device
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    binaries, launch = {}, Kernel.launch

    def compile_and_launch(kernel, grid, *arguments, **named):
        binary = kernel.compiled.warmup(*arguments, grid=grid, **OPTIONS, **named)
        binaries[kernel] = binary
        assert binary.asm["cubin"].startswith(b"\x7fELF")
        assert f".target sm_{request.param}" in binary.asm["ptx"]
        assert binary.metadata.shared <= SHARED_BYTES
        launch(kernel, grid, *arguments, **named)

    def run(op_type, form, inputs, **attributes):
        binaries.clear()
        backend.run(op_type, form, *map(backend.Device("cpu").copy_of, inputs), **attributes)
        return dict(binaries)

    monkeypatch.setattr(Kernel, "launch", compile_and_launch)
    return run


def test_every_kernel(compile_op):
    compiled = set()
    for (op_type, form), (_, attributes) in NODES.items():
        inputs = inputs_of(op_type, form, COORDS[:40])
        compiled.update(compile_op(op_type, form, inputs, **attributes))
    assert compiled == {value for value in gc.get_objects() if type(value) is Kernel}


def test_attention_over_a_long_window(compile_op, monkeypatch):
    monkeypatch.setattr(backend.attention, "_SPAN", 64)
    rows, groups = np.ones((65, 1, 128), np.float16), np.zeros((65, 1), np.int64)
    binaries = compile_op("SparseWindowAttention", "keyed", [rows] * 3 + [groups])
    assert ".f64" in binaries[backend.attention._attend].asm["ptx"]


@pytest.mark.parametrize(
    ("dtype", "tf32", "operands"),
    [
        (FLOATS[0], False, set()),
        (FLOATS[0], True, {"tf32"}),
        (FLOATS[1], False, {"f16"}),
        (FLOATS[2], False, {"bf16"}),
    ],
    ids=["float32", "tf32", "float16", "bfloat16"],
)
def test_the_largest_tiles_use_tensor_cores_unless_that_would_round(
    compile_op, dtype, tf32, operands
):
    coords, rows = COORDS[:2], np.ones((2, 1, 128), dtype)
    layer = rows[:, 0], np.ones((128, 1, 1, 3, 128), dtype), rows[0, 0], coords
    for binaries in (
        compile_op("SparseConv3D", "coordinate", layer, tf32=tf32),
        compile_op(
            "SparseWindowAttention", "coordinate", [rows] * 3 + [coords], window=[4] * 3, tf32=tf32
        ),
    ):
        code = "".join(binary.asm["ptx"] for binary in binaries.values())
        assert set(TENSOR_CORES.findall(code)) == operands
