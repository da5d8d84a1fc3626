"""Running an op on the back end under test. Triton runs on the GPU, if there is one."""

import contextlib
import re
from unittest import mock

import numpy as np
import pytest

from companionforge_rewrite import kernels
from companionforge_rewrite.errors import CompanionforgeError

current = "cpu"


def run(op_type, form, *inputs, **attributes):
    """The outputs. Triton's must have the CPU's shapes and integers, and its errors their text."""
    if current == "cpu":
        return kernels.run(op_type, form, *inputs, **attributes)
    try:
        wanted = kernels.run(op_type, form, *inputs, **attributes)
    except CompanionforgeError as error:
        with pytest.raises(type(error), match=f"^{re.escape(str(error))}$"):
            on_triton(op_type, form, *inputs, **attributes)
        raise
    outputs = on_triton(op_type, form, *inputs, **attributes)
    for actual, expected in zip(outputs, wanted, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.dtype.kind != "i" or np.array_equal(actual, expected)
    return outputs


def is_interpreted():
    import torch

    return not torch.cuda.is_available()


def on_triton(op_type, form, *inputs, **attributes):
    from companionforge_rewrite.kernels import triton

    tensors = [triton.Device.best().copy_of(np.asarray(array)) for array in inputs]
    with bounds_checked():
        outputs = triton.run(op_type, form, *tensors, **attributes)
    return list(map(triton.on_host, outputs))


@contextlib.contextmanager
def bounds_checked():
    """Fail on an interpreted access outside the launch's tensors, which Triton does not check."""
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    spans, launch = [], GridExecutor.__call__

    def noting_tensors(executor, **arguments):
        tensors = [x for x in arguments.values() if hasattr(x, "data_ptr")]
        assert all(x.is_contiguous() for x in tensors)
        spans[:] = np.uint64([(x.data_ptr(), x.nbytes) for x in tensors]).T
        launch(executor, **arguments)

    def checking(name, pointer_at, mask_at):
        access = getattr(InterpreterBuilder, name)

        def checked(builder, *arguments, **named):
            addresses = arguments[pointer_at].data
            addresses = addresses[arguments[mask_at].data] if mask_at else addresses
            starts, sizes = spans
            assert (addresses.reshape(-1, 1) - starts < sizes).any(1).all(), "out of bounds"
            return access(builder, *arguments, **named)

        return checked

    accesses = {
        "create_masked_load": (0, 1),
        "create_masked_store": (0, 2),
        "create_atomic_cas": (0, None),
        "create_atomic_rmw": (1, 3),
    }
    with (
        mock.patch.object(GridExecutor, "__call__", noting_tensors),
        mock.patch.multiple(
            InterpreterBuilder, **{n: checking(n, *at) for n, at in accesses.items()}
        ),
    ):
        yield
