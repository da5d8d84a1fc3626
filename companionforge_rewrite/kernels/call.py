"""One run of one node."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.backend import MAX_ROWS, Backend, Epilogue, Table, Tensor
from companionforge_rewrite.registry.spec import Attributes

Allocate = Callable[[int, tuple[int, ...], Any], Tensor]
Context = TypeVar("Context")
Prepared = TypeVar("Prepared")

# An output that is both this large and this many times its inputs comes from a wrong count.
_LARGE, _MAX_GROWTH = 2**30, 1024
_ROW_SCRATCH = 4  # what a kernel may keep for each row, however narrow, in elements


@dataclass(slots=True)
class Call(Generic[Context]):
    """Its inputs are contiguous, and have passed the registry's checks."""

    backend: Backend
    context: Context  # the back end's own: the CPU's threads, or a device
    attributes: Attributes
    inputs: Sequence[Tensor]
    _prepared: dict[int, dict[object, Any]]  # by the index of each constant input
    _allocate: Allocate
    _output_dtypes: Sequence[Any]

    def output(self, index: int, shape: tuple[int, ...]) -> Tensor:
        """Allocate an output, for the kernel to fill. Its shape may depend on the data."""
        self.check_size(shape)
        return self._allocate(index, shape, self._output_dtypes[index])

    def check_size(self, shape: tuple[int, ...]) -> None:
        if not 0 <= shape[0] <= MAX_ROWS:
            raise InputError(f"an output would have {shape[0]} rows, not 0 to {MAX_ROWS}")
        size = max(math.prod(shape), _ROW_SCRATCH * shape[0])
        if size > _LARGE and size > _MAX_GROWTH * sum(math.prod(x.shape) for x in self.inputs):
            raise InputError(f"an output of shape {list(shape)} is too large for these inputs")

    def count(self, index: int, extent: int) -> None:
        """Write the scalar output that gives an extent."""
        self._allocate(index, (), self._output_dtypes[index])[()] = extent

    def epilogue(self) -> Epilogue:
        """Of a convolution."""
        place, slope = self.attributes.get("add_residual", "none"), self.attributes["slope"]
        residual = None if place == "none" else self.inputs[-1]
        return Epilogue(self.attributes["activation"], slope, residual, place == "after")

    def constant(self, table: Table) -> Tensor:
        return self.backend.constant(self, table)

    def prepare(self, function: Callable[..., Prepared], index: int, *fixed: Any) -> Prepared:
        """`function(call, inputs[index], *fixed)`, kept between runs if that input is constant."""
        kept = self._prepared.get(index, {})
        if function not in kept:
            kept[function] = function(self, self.inputs[index], *fixed)
        return cast(Prepared, kept[function])
