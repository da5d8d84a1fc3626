"""A node's kernel, behind the registry's checks."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from companionforge_rewrite import registry
from companionforge_rewrite.errors import ContractError, InputError
from companionforge_rewrite.kernels.backend import MAX_ROWS, Backend, Tensor
from companionforge_rewrite.kernels.call import Allocate, Call
from companionforge_rewrite.kernels.forms import KERNELS
from companionforge_rewrite.registry.spec import Attributes


class Node:
    """A node that is ready to run, from any number of threads at once.

    `constants` are the indices of the inputs that never change, and so are prepared only once.
    """

    def __init__(
        self,
        backend: Backend,
        op: registry.Op,
        attributes: Attributes,
        name: str = "",
        constants: Iterable[int] = (),
    ) -> None:
        self.label = f"{op.name} node {name!r}" if name else op.name
        try:
            self.form, self._attributes = op.select(attributes)
        except ContractError as error:
            raise self._named(error) from None
        self._fixed_inputs = sum(not operand.when for operand in self.form.inputs)
        self._backend, self._kernel = backend, KERNELS[op.name, self.form.name]
        self._prepared: dict[int, dict[object, Any]] = {index: {} for index in constants}
        self._last_checked: tuple[object, list[Any]] = (None, [])

    def run(self, inputs: Sequence[Tensor], allocate: Allocate, context: Any) -> None:
        """Check contiguous inputs, and fill the outputs that `allocate` gives."""
        try:
            dtypes = self._check(inputs)
            call = Call(
                self._backend, context, self._attributes, inputs, self._prepared, allocate, dtypes
            )
            self._kernel(call, *inputs[: self._fixed_inputs])
        except (ContractError, InputError) as error:
            raise self._named(error) from None

    def outputs(
        self, inputs: Sequence[Tensor], empty: Callable[..., Tensor], context: Any
    ) -> list[Tensor]:
        """Run, with outputs made by `empty(shape, dtype=dtype)`."""
        outputs: dict[int, Tensor] = {}

        def allocate(index: int, shape: tuple[int, ...], dtype: Any) -> Tensor:
            return outputs.setdefault(index, empty(shape, dtype=dtype))

        self.run(inputs, allocate, context)
        return [outputs[index] for index in sorted(outputs)]

    def _check(self, inputs: Sequence[Tensor]) -> list[Any]:
        """Return the outputs' dtypes. Inference takes longer than a small kernel, so keep it."""
        signature = [(array.dtype, array.shape) for array in inputs]
        checked, dtypes = self._last_checked
        if signature != checked:
            data_type = self._backend.data_type
            types = [registry.TensorType(data_type(dtype), shape) for dtype, shape in signature]
            outputs = self.form.infer(self._attributes, types)
            if (rows := max(len(array) for array in inputs if array.ndim)) > MAX_ROWS:
                raise InputError(f"there are {rows} rows, and the kernels take {MAX_ROWS}")
            dtypes = [self._backend.native_dtype(out.dtype) for out in outputs if out.dtype]
            self._last_checked = signature, dtypes
        return dtypes

    def _named(self, error: Exception) -> Exception:
        return type(error)(f"{self.label}: {error}")
