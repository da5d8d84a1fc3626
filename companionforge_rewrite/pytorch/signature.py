"""A module's inputs and outputs as flat, named tensors."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.utils import _pytree as pytree

from companionforge_rewrite.errors import ExportError
from companionforge_rewrite.pytorch.layers import SparseTensor

Tensors = dict[str, torch.Tensor]

_NUMBERS = {
    bool | torch.SymBool: torch.bool,
    int | torch.SymInt: torch.int64,
    float | torch.SymFloat: torch.float32,
}


def _named(stem: str, path: Sequence[Any]) -> str:
    keys = (dataclasses.astuple(key)[0] for key in path)
    return "_".join(map(str, [stem, *keys] if stem else keys))


class Call:
    """The arguments of one call. Its tensors are inputs, and all else is fixed."""

    def __init__(self, module: torch.nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        args = tuple(args) if isinstance(args, tuple | list) else (args,)
        try:
            self._bound = inspect.signature(module.forward).bind(*args, **kwargs)
        except TypeError as error:
            raise ExportError(f"the arguments do not fit forward: {error}") from None
        leaves, self._structure = pytree.tree_flatten_with_path(dict(self._bound.arguments))
        self._leaves = {_named("", path): leaf for path, leaf in leaves}
        if len(self._leaves) < len(leaves):
            raise ExportError("two nested arguments would have the same name as inputs")
        for name, leaf in self._leaves.items():
            if _hides_tensor(leaf, set()) or (type(leaf).__module__ == "numpy" and leaf.ndim):
                raise ExportError(
                    f"the argument {name} is a {type(leaf).__name__}, which would be fixed in the "
                    "model: let forward take tensors, and build it from them"
                )
        self.inputs: Tensors = {
            name: leaf.detach()
            for name, leaf in self._leaves.items()
            if isinstance(leaf, torch.Tensor)
        }
        if not self.inputs:
            raise ExportError("no argument is a tensor")
        self.settings = {
            name: leaf for name, leaf in self._leaves.items() if isinstance(leaf, int | float | str)
        }

    def run(self, module: torch.nn.Module, inputs: Tensors) -> Tensors:
        arguments = pytree.tree_unflatten((self._leaves | inputs).values(), self._structure)
        bound = inspect.BoundArguments(self._bound.signature, arguments)
        outputs: Tensors = {}
        for name, tensor in _outputs("", module(*bound.args, **bound.kwargs)):
            while name in outputs or name in inputs:
                name += "_out"
            outputs[name] = tensor
        if not outputs:
            raise ExportError("forward returns no tensor")
        return outputs


def _hides_tensor(value: Any, seen: set[int]) -> bool:
    """Whether there is a tensor anywhere inside an object, other than as a module's weight."""
    if id(value) in seen or isinstance(value, torch.Tensor | torch.nn.Module | type | ModuleType):
        return False
    seen.add(id(value))
    items = value.values() if isinstance(value, Mapping) else ()
    parts = [
        *(value if isinstance(value, tuple | list) else items),
        *getattr(value, "__dict__", {}).values(),
        *(_fields(value) or {}).values(),
    ]
    return any(isinstance(part, torch.Tensor) or _hides_tensor(part, seen) for part in parts)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """The parts of an object that holds tensors."""
    if isinstance(value, SparseTensor):
        return {"features": value.features, "coords": value.coords}
    if any(kind.__name__ == "SparseConvTensor" for kind in type(value).__mro__):
        return {"features": value.features, "indices": value.indices}
    if dataclasses.is_dataclass(value):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return parts if any(isinstance(p, torch.Tensor) for p in parts.values()) else None
    return None


def _outputs(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name or "output", value
    elif dtypes := [dtype for kind, dtype in _NUMBERS.items() if isinstance(value, kind)]:
        yield name or "output", torch.full((), value, dtype=dtypes[0])
    elif isinstance(value, tuple | list) and not hasattr(value, "_fields"):
        for number, item in enumerate(value):
            yield from _outputs(f"{name or 'output'}_{number}", item)
    elif value is not None and not isinstance(value, str):
        parts = value._asdict() if isinstance(value, tuple) else _fields(value) or value  # type: ignore[attr-defined]
        if not isinstance(parts, Mapping):
            raise ExportError(f"forward returns a {type(value).__name__}: return its tensors")
        for key, item in parts.items():
            yield from _outputs(f"{name}_{key}" if name else str(key), item)


def cloned(inputs: Tensors) -> Tensors:
    return {name: x.clone(memory_format=torch.contiguous_format) for name, x in inputs.items()}
