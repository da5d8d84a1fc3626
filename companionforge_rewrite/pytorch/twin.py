"""Running and tracing a module without changing it."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from companionforge_rewrite.errors import ExportError
from companionforge_rewrite.pytorch import spconv
from companionforge_rewrite.pytorch.signature import Call, Tensors, cloned


class Twin:
    """A copy in eval mode. Each use gets a copy of that, as forward may keep some of its input."""

    def __init__(self, module: torch.nn.Module, call: Call) -> None:
        self._original, self._call = module, call
        memo: dict[int, Any] = {}
        for part in module.modules():
            # What a run with gradients has left behind cannot be copied as it is.
            tensors = (value for value in vars(part).values() if isinstance(value, torch.Tensor))
            memo |= {id(tensor): tensor.detach().clone() for tensor in tensors}
        try:
            self._module = copy.deepcopy(module, memo)
        except Exception as error:  # an attribute's own code may raise anything
            message = f"export needs a deepcopy of the module, which fails: {error}"
            raise ExportError(message) from error
        self._module.eval()
        self.has_spconv = spconv.has_layers(self._module)

    @contextlib.contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        """A lambda in a copy still calls the original's layers, whose statistics must not move."""
        training = [part for part in self._original.modules() if part.training]
        try:
            for part in training:
                part.training = False
            yield
        finally:
            for part in training:
                part.training = True

    def reference(self, inputs: Tensors) -> Tensors:
        """The module's true results."""
        return self._run(self._fresh(spconv.REAL), inputs)

    def rehearse(self, inputs: Tensors, *watchers: TorchFunctionMode) -> Tensors:
        """The results of the code that will be traced."""
        return self._run(self._fresh(spconv.STAND_INS), inputs, *watchers)

    def attempt(self, inputs: Tensors, *watchers: TorchFunctionMode) -> Tensors | None:
        """Rehearse on the CPU, as an index out of range spoils a GPU for the whole process."""
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            on_cpu = {name: x.cpu() for name, x in inputs.items()}
            return self._run(self._fresh(spconv.STAND_INS).cpu(), on_cpu, *watchers)
        return None

    def to_trace(self) -> torch.nn.Module:
        weights = {id(weight): weight for weight in self._module.parameters()}  # it only reads them
        return self._fresh(spconv.STAND_INS, weights)

    def _fresh(
        self, forwards: spconv.Forwards, shared: dict[int, Any] | None = None
    ) -> torch.nn.Module:
        return spconv.with_forwards(copy.deepcopy(self._module, shared), forwards)

    def _run(
        self, module: torch.nn.Module, inputs: Tensors, *watchers: TorchFunctionMode
    ) -> Tensors:
        inputs = cloned(inputs)
        with torch.no_grad(), self.in_eval_mode(), contextlib.ExitStack() as stack:
            for watcher in watchers:
                stack.enter_context(watcher)
            return self._call.run(module, inputs)
