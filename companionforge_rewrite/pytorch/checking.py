"""Comparing an exported file with the module that it came from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from companionforge_rewrite.comparison import Array, compare, typical_size
from companionforge_rewrite.errors import ExportError
from companionforge_rewrite.pytorch.signature import Tensors
from companionforge_rewrite.runtime import create_session

Eager = Callable[[Tensors], Tensors]

_ONNX_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_COMPARISONS = (torch.ops.aten.gt, torch.ops.aten.ge, torch.ops.aten.lt, torch.ops.aten.le)


class Checker:
    """Floats must agree to `tolerance` times their scale, and all else exactly."""

    def __init__(self, path: Path, eager: Eager, tolerance: float, *, is_fused: bool) -> None:
        self._path, self._eager, self._tolerance, self._is_fused = path, eager, tolerance, is_fused
        self._kind = "fused export" if is_fused else "export"

    def check(self, label: str, inputs: Tensors, wanted: Tensors) -> None:
        difference = self._difference(self._run(self._path, label, inputs), wanted)
        if difference and not self._agrees_but_for_ties(label, inputs):
            raise ExportError(
                f"the {self._kind} differs from the module on {label}: {difference}. Look for a "
                "size or a branch that Python works out from data, for randomness, and for a sort "
                "whose ties matter, which needs stable=True"
            )

    def _run(self, path: Path, label: str, inputs: Tensors) -> list[Array]:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = 0 if self._is_fused else 1  # its ScatterND races on more
        opener = create_session if self._is_fused else ort.InferenceSession
        try:
            session = opener(path, options, ["CPUExecutionProvider"])
            feed = {name: np.asarray(x.cpu().numpy(), order="C") for name, x in inputs.items()}
            return list(session.run(None, feed))
        except Exception as error:  # onnxruntime's errors share no base
            raise ExportError(
                f"onnxruntime cannot run the {self._kind} on {label}: {error}"
            ) from error

    def _difference(self, results: Sequence[Array], wanted: Tensors) -> str | None:
        for actual, (name, tensor) in zip(results, wanted.items(), strict=False):
            if found := compare(name, actual, tensor.cpu().numpy(), self._tolerance).difference:
                return found
        return None

    def _agrees_but_for_ties(self, label: str, inputs: Tensors) -> bool:
        """Rounding may take a value across a threshold, and so change a whole mesh.

        Run the module again, deciding each such comparison as the file did.
        """
        model = onnx.load(self._path, load_external_data=False)
        count, outputs = len(model.graph.output), {value.name for value in model.graph.output}
        tests = [node.output[0] for node in model.graph.node if node.op_type in _ONNX_COMPARISONS]
        if not tests:
            return False
        model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in tests if n not in outputs)
        probe = self._path.with_name(f"probe-{self._path.name}")
        onnx.save(model, probe)
        results = self._run(probe, label, inputs)
        masks = [torch.from_numpy(result) for result in results if result.dtype == bool]
        with _DecidedTies(masks, self._tolerance):
            return self._difference(results[:count], self._eager(inputs)) is None


class _DecidedTies(TorchDispatchMode):
    """Gives a comparison of floats the result among `masks` that differs only at near ties."""

    def __init__(self, masks: Sequence[torch.Tensor], tolerance: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._masks, self._tolerance = masks, tolerance

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.overloadpacket not in _COMPARISONS or not args[0].is_floating_point():
            return result
        slack = self._tolerance * typical_size(args[0].detach().double().cpu().numpy())
        is_clear = ~((args[0] - args[1]).abs() <= slack)
        for mask in self._masks:
            mask = mask.to(result.device)
            if mask.shape == result.shape and not (is_clear & (mask != result)).any():
                return mask.clone()
        return result
