"""A node's kernel, behind the registry's checks."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from companionforge_rewrite import registry
from companionforge_rewrite.errors import ContractError, InputError
from companionforge_rewrite.kernels import (
    attention,
    conv,
    downsample,
    dual_grid,
    dual_marching,
    marching_cubes,
    subdivide,
    upsample,
)
from companionforge_rewrite.kernels.call import Allocate, Call
from companionforge_rewrite.kernels.jit import Array, DType
from companionforge_rewrite.kernels.pages import MAX_ROWS
from companionforge_rewrite.kernels.parallel import THIS_THREAD, Threads
from companionforge_rewrite.registry.spec import Attributes

# Each is called as `kernel(call, *inputs)`.
KERNELS: dict[tuple[str, str], Callable[..., None]] = {
    ("SparseConv3D", "indexed"): conv.indexed,
    ("SparseConv3D", "pairs"): conv.pairs,
    ("SparseConv3D", "keyed"): conv.keyed,
    ("SparseConv3D", "searched"): conv.searched,
    ("SparseConv3D", "coordinate"): conv.coordinate,
    ("SparseConv3D", "strided"): conv.strided,
    ("SparseConv3D", "inverse"): conv.inverse,
    ("SparseWindowAttention", "keyed"): attention.keyed,
    ("SparseWindowAttention", "coordinate"): attention.coordinate,
    ("SparseDownsample", "indexed"): downsample.indexed,
    ("SparseDownsample", "keyed"): downsample.keyed,
    ("SparseDownsample", "coordinate"): downsample.coordinate,
    ("SparseDownsample", "strided"): downsample.strided,
    ("SparseUpsample", "indexed"): upsample.indexed,
    ("SparseUpsample", "coordinate"): upsample.coordinate,
    ("SparseSubdivide", "coordinate"): subdivide.coordinate,
    ("SparseSubdivide", "masked"): subdivide.masked,
    ("MeshTopologyExtract", "dual_indexed"): dual_grid.indexed,
    ("MeshTopologyExtract", "dual_keyed"): dual_grid.keyed,
    ("MeshTopologyExtract", "dual_coordinate"): dual_grid.coordinate,
    ("MeshTopologyExtract", "case_table"): marching_cubes.case_table,
    ("MeshTopologyExtract", "dual_marching"): dual_marching.dual_marching,
}

_data_type = functools.cache(ir.DataType.from_numpy)


class Node:
    """A node that is ready to run, from any number of threads at once.

    `constants` are the indices of the inputs that never change, and so are prepared only once.
    """

    def __init__(
        self,
        op: registry.Op,
        attributes: Attributes,
        name: str = "",
        constants: Iterable[int] = (),
    ) -> None:
        self.label = f"{op.name} node {name!r}" if name else op.name
        try:
            self.form = op.form(attributes.get("form"))
            self._attributes = self.form.parse_attributes(attributes)
        except ContractError as error:
            raise self._named(error) from None
        self._kernel = KERNELS[op.name, self.form.name]
        self._prepared: dict[int, dict[object, Any]] = {index: {} for index in constants}
        self._last_checked: tuple[object, list[DType]] = (None, [])

    def run(self, inputs: Sequence[Array], allocate: Allocate, threads: Threads) -> None:
        """Check contiguous inputs, and fill the outputs that `allocate` gives."""
        try:
            dtypes = self._check(inputs)
            call = Call(self._attributes, threads, inputs, self._prepared, allocate, dtypes)
            self._kernel(call, *inputs)
            call.finish()
        except (ContractError, InputError) as error:
            raise self._named(error) from None

    def _check(self, inputs: Sequence[Array]) -> list[DType]:
        """Return the outputs' dtypes. Inference takes longer than a small kernel, so keep it."""
        signature = [(array.dtype, array.shape) for array in inputs]
        checked, dtypes = self._last_checked
        if signature != checked:
            types = [registry.TensorType(_data_type(dtype), shape) for dtype, shape in signature]
            outputs = self.form.infer(self._attributes, types)
            if (rows := max(len(array) for array in inputs if array.ndim)) > MAX_ROWS:
                raise InputError(f"there are {rows} rows, and the kernels take {MAX_ROWS}")
            dtypes = [output.dtype.numpy() for output in outputs if output.dtype]
            self._last_checked = signature, dtypes
        return dtypes

    def _named(self, error: Exception) -> Exception:
        return type(error)(f"{self.label}: {error}")


def run(op_type: str, form: str, *inputs: npt.ArrayLike, **attributes: Any) -> list[Array]:
    """Run an op on numpy arrays, on this thread, and return its outputs."""
    outputs: dict[int, Array] = {}

    def allocate(index: int, shape: tuple[int, ...], dtype: DType) -> Array:
        return outputs.setdefault(index, np.empty(shape, dtype))

    node = Node(registry.lookup(registry.DOMAIN, op_type), {"form": form, **attributes})
    # Numba would compile again for any other kind of array.
    arrays = [np.require(array, requirements=["C", "ALIGNED", "WRITEABLE"]) for array in inputs]
    node.run(arrays, allocate, THIS_THREAD)
    return [outputs[index] for index in sorted(outputs)]
