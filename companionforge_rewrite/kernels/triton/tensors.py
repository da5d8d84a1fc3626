"""The device that a node runs on, and moving numbers to and from it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import onnx_ir as ir
import torch
from onnx_ir import tensor_adapters
from torch import Tensor

from companionforge_rewrite.kernels.backend import Table
from companionforge_rewrite.kernels.call import Call
from companionforge_rewrite.kernels.node import Node


class Device(NamedTuple):
    place: torch.device
    tf32: bool = False

    @classmethod
    def best(cls) -> "Device":
        if not torch.cuda.is_available():
            return cls(torch.device("cpu"))
        # With no index it would mean another GPU on another thread.
        return cls(torch.device("cuda", torch.cuda.current_device()))

    @property
    def precision(self) -> str:
        """Of `tl.dot`, whose own default is TF32."""
        return "tf32" if self.tf32 else "ieee"

    def run(self, node: Node, inputs: Sequence[Tensor]) -> list[Tensor]:
        # Triton launches on the current GPU, wherever the tensors are. -1 leaves it as it is.
        with torch.cuda.device(self.place if self.place.type == "cuda" else -1):
            return node.outputs(inputs, functools.partial(torch.empty, device=self.place), self)

    def copy_of(self, array: npt.NDArray[Any]) -> Tensor:
        dtype = tensor_adapters.to_torch_dtype(ir.DataType.from_numpy(array.dtype))
        bits = array.view(f"i{array.itemsize}")  # torch does not take numpy's bfloat16
        return torch.tensor(bits, device=self.place).contiguous().view(dtype)


def on_host(tensor: Tensor) -> npt.NDArray[Any]:
    return tensor_adapters.TorchTensor(tensor).numpy()


def constant(call: Call[Device], table: Table) -> Tensor:
    return uploaded(table, call.context.place)


def uploaded(numbers: npt.ArrayLike, device: torch.device) -> Tensor:
    """As int64. The copy is kept, since making one waits for the GPU."""
    table = np.asarray(numbers, np.int64)
    return _uploaded(table.tobytes(), table.shape, device)


@functools.lru_cache(maxsize=1024)
def _uploaded(data: bytes, shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(np.frombuffer(data, np.int64).reshape(shape), device=device)
