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

from companionforge_rewrite import assertions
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

    def check(self, label: str, inputs: Tensors, wanted: Tensors) -> list[str]:
        """Raise if the outputs differ. Where only a threshold makes them, say how they differ."""
        differences = self._differences(self._run(self._path, label, inputs), wanted)
        if differences and not self._agrees_but_for_ties(label, inputs):
            raise ExportError(
                f"the {self._kind} differs from the module on {label}: {differences[0]}. Look for "
                "a number that Python works out from data, for randomness, and for a sort whose "
                "ties matter, which needs stable=True"
            )
        return differences

    def _run(self, path: Path, label: str, inputs: Tensors) -> list[Array]:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        opener = create_session if self._is_fused else ort.InferenceSession
        try:
            session = opener(path, options, ["CPUExecutionProvider"])
            feed = {name: np.asarray(x.cpu().numpy(), order="C") for name, x in inputs.items()}
            return list(session.run(None, feed))
        except Exception as error:  # onnxruntime's errors share no base
            cause = assertions.failure_in(error) or error
            raise ExportError(
                f"onnxruntime cannot run the {self._kind} on {label}: {cause}"
            ) from error

    def _differences(self, results: Sequence[Array], wanted: Tensors) -> list[str]:
        comparisons = (
            compare(name, actual, tensor.cpu().numpy(), self._tolerance)
            for actual, (name, tensor) in zip(results, wanted.items(), strict=False)
        )
        return [each.difference for each in comparisons if each.difference]

    def _agrees_but_for_ties(self, label: str, inputs: Tensors) -> bool:
        """Rounding may take a value across a threshold, and so change a whole mesh.

        Run the module again, deciding each such comparison as the file did.
        """
        model = onnx.load(self._path, load_external_data=False)
        graph, count = model.graph, len(model.graph.output)

        def run_with(names: list[str]) -> list[Array]:
            del graph.output[count:]
            graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
            onnx.save(model, probe := self._path.with_name(f"probe-{self._path.name}"))
            return self._run(probe, label, inputs)

        while branching := next((node for node in graph.node if node.op_type == "If"), None):
            _inline(graph, branching, bool(run_with([branching.input[0]])[-1]))
        tests = [node.output[0] for node in graph.node if node.op_type in _ONNX_COMPARISONS]
        if not tests:
            return False
        results = run_with(tests)
        masks = [torch.from_numpy(result) for result in results if result.dtype == bool]
        with _DecidedTies(masks, self._tolerance):
            return not self._differences(results[:count], self._eager(inputs))


def _inline(graph: onnx.GraphProto, branching: onnx.NodeProto, outcome: bool) -> None:
    """Replace an If by one of its branches, whose values can then be outputs."""
    body = onnx.helper.get_node_attr_value(branching, "then_branch" if outcome else "else_branch")
    pairs = zip(body.output, branching.output, strict=True)
    graph.node.extend(body.node)  # onnxruntime sorts them
    graph.node.extend(onnx.helper.make_node("Identity", [v.name], [name]) for v, name in pairs)
    graph.initializer.extend(body.initializer)
    graph.node.remove(branching)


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
