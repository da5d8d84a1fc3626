"""What a kernel is given, besides its inputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numpy as np

from companionforge_rewrite.errors import InputError
from companionforge_rewrite.kernels.halves import FLOAT32, narrow
from companionforge_rewrite.kernels.jit import Array, DType
from companionforge_rewrite.kernels.pages import MAX_ROWS
from companionforge_rewrite.kernels.parallel import Threads
from companionforge_rewrite.registry.spec import Attributes

Allocate = Callable[[int, tuple[int, ...], DType], Array]
Prepared = TypeVar("Prepared")

# An output that is both this large and this many times its inputs comes from a wrong count.
_LARGE, _MAX_GROWTH = 2**30, 1024
_ROW_SCRATCH = 4  # what a kernel may keep for each row, however narrow, in elements


@dataclass(slots=True)
class Call:
    """One run of one node. Its inputs are contiguous, and have passed the registry's checks."""

    attributes: Attributes
    threads: Threads
    _inputs: Sequence[Array]
    _prepared: dict[int, dict[object, Any]]  # by the index of each constant input
    _allocate: Allocate
    _output_dtypes: Sequence[DType]
    _to_narrow: list[tuple[Array, Array]] = field(default_factory=list)

    def output(self, index: int, shape: tuple[int, ...]) -> Array:
        """Allocate an output, for the kernel to fill. Its shape may depend on the data."""
        if not 0 <= shape[0] <= MAX_ROWS:
            raise InputError(f"an output would have {shape[0]} rows, not 0 to {MAX_ROWS}")
        size = max(math.prod(shape), _ROW_SCRATCH * shape[0])
        if size > _LARGE and size > _MAX_GROWTH * sum(array.size for array in self._inputs):
            raise InputError(f"an output of shape {list(shape)} is too large for these inputs")
        return self._allocate(index, shape, self._output_dtypes[index])

    def count(self, index: int, extent: int) -> None:
        """Write the scalar output that gives an extent."""
        self._allocate(index, (), self._output_dtypes[index])[()] = extent

    def float32_output(self, index: int, shape: tuple[int, ...]) -> Array:
        """As `output`, but float32 until the kernel returns, when it is rounded if need be."""
        output = self.output(index, shape)
        if output.dtype == FLOAT32:
            return output
        wide = np.empty(shape, FLOAT32)
        self._to_narrow.append((wide, output))
        return wide

    def prepare(self, function: Callable[[Array, Threads], Prepared], index: int) -> Prepared:
        """`function(inputs[index], threads)`, kept for later runs if that input is constant."""
        kept = self._prepared.get(index, {})
        if function not in kept:
            kept[function] = function(self._inputs[index], self.threads)
        return cast(Prepared, kept[function])

    def finish(self) -> None:
        for wide, output in self._to_narrow:
            narrow(wide, output, self.threads)
