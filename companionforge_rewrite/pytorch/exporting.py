"""`export`: trace a module, check the file, and only then keep it."""

from __future__ import annotations

import contextlib
import itertools
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort
import torch

from companionforge_rewrite import files
from companionforge_rewrite.api import optimize
from companionforge_rewrite.comparison import TOLERANCES
from companionforge_rewrite.errors import ExportError
from companionforge_rewrite.pytorch import checking, spconv
from companionforge_rewrite.pytorch.axes import (
    Axes,
    by_name,
    check_axes,
    voxel_axes,
    with_fewer_rows,
)
from companionforge_rewrite.pytorch.joining import join
from companionforge_rewrite.pytorch.open_sizes import OpenSizes
from companionforge_rewrite.pytorch.paths import explore
from companionforge_rewrite.pytorch.readings import Readings
from companionforge_rewrite.pytorch.signature import Call, Tensors
from companionforge_rewrite.pytorch.tracing import Tracer
from companionforge_rewrite.pytorch.twin import Twin
from companionforge_rewrite.report import Report
from companionforge_rewrite.runtime import register_kernels

OPSETS = range(18, 24)
_EXAMPLE, _FEWER = "the example", "fewer voxels"


def export(
    module: torch.nn.Module,
    args: Any,
    path: str | os.PathLike[str],
    kwargs: Mapping[str, Any] | None = None,
    *,
    fuse: bool = False,
    dynamic_axes: Axes | None = None,
    output_names: Sequence[str] | None = None,
    check_args: Sequence[Any] = (),
    tolerance: float | None = None,
    opset: int = 20,
) -> Report | None:
    """Write `module(*args, **kwargs)`, in eval mode, as an ONNX model of standard ops.

    With `fuse`, the sparse layers are fused as well, and the report of that is returned.

    `dynamic_axes`, such as `{"feats": {0: "voxels"}}`, defaults to the axes that count voxels.
    The file must give the module's results on `args`, on each of `check_args`, and on `args`
    with fewer voxels if none of those has another count. If not, this raises `ExportError` and
    leaves `path` as it was.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"export takes a torch.nn.Module, not {type(module).__name__}")
    if opset not in OPSETS:
        raise ExportError(f"opset must be from {OPSETS[0]} to {OPSETS[-1]}, not {opset}")
    if fuse:
        register_kernels(ort.SessionOptions())  # the check needs them, so fail before the work
    call = Call(module, args, kwargs or {})
    examples = _examples(call, [Call(module, other, kwargs or {}) for other in check_args])
    twin = Twin(module, call)
    axes = voxel_axes([*examples.values()], twin.attempt) if dynamic_axes is None else dynamic_axes
    check_axes(call.inputs, axes)
    open_axes = [*itertools.chain(*by_name(axes).values())]
    if axes and all(len({x[name].shape for x in examples.values()}) == 1 for name in axes):
        examples[_FEWER] = with_fewer_rows(call.inputs, open_axes)

    sizes, readings, wanted = OpenSizes(), [], {}
    for label, inputs in examples.items():
        readings.append(Readings([*inputs.values()]))
        with _failing_on(label):
            wanted[label] = twin.rehearse(inputs, sizes, readings[-1])
            if twin.has_spconv:  # the stand-ins have refused what would crash it
                wanted[label] = twin.reference(inputs)
    no_rows = with_fewer_rows(call.inputs, open_axes, thirds=0)
    on_no_rows = Readings([*no_rows.values()])
    empty = on_no_rows if twin.attempt(no_rows, sizes, on_no_rows) else None
    results = list(wanted[_EXAMPLE])
    names = list(output_names or results)
    if len({*names} - {*call.inputs}) != len(names) or len(names) != len(results):
        raise ExportError(f"output_names takes a new name for each of {results}")
    if tolerance is None:
        dtypes = {x.dtype for x in (*module.parameters(), *call.inputs.values())}
        tolerance = TOLERANCES["float16" if torch.float16 in dtypes else "float32"]

    with spconv.traceable_tensors(), twin.in_eval_mode():
        tracer = Tracer(twin.to_trace, call, axes, results, sizes, readings, empty, opset)
        paths = explore(tracer.path)
    model = join(paths, names)
    report = optimize(model) if fuse else None
    if twin.has_spconv:
        spconv.refuse_unequal_repeats(model)
    crossings = []

    def check(draft: Path) -> None:
        checker = checking.Checker(draft, twin.reference, tolerance, is_fused=fuse)
        for label, inputs in examples.items():
            if differences := checker.check(label, inputs, wanted[label]):
                crossings.append(f"on {label}, {' and '.join(differences)}")

    files.save(model, Path(path), external=False, check=check)
    evidence = f"same outputs as the module on {' and '.join(examples)}"
    if crossings:
        evidence = f"rounding takes values across a threshold, so that {'; '.join(crossings)}"
        warnings.warn(f"the file differs from the module: {evidence}", stacklevel=2)
    return report and report.checked(evidence)


def _examples(call: Call, others: Sequence[Call]) -> dict[str, Tensors]:
    """The inputs to check on, by label."""
    examples = {_EXAMPLE: call.inputs}
    for number, other in enumerate(others):
        label = f"check_args[{number}]"
        if other.inputs.keys() != call.inputs.keys():
            raise ExportError(f"{label} must have the tensors {list(call.inputs)}")
        if other.settings != call.settings:
            raise ExportError(f"{label} has {other.settings}, but the model fixes {call.settings}")
        examples[label] = other.inputs
    return examples


@contextlib.contextmanager
def _failing_on(label: str) -> Iterator[None]:
    try:
        yield
    except ExportError:
        raise
    except Exception as error:  # the module's own code may raise anything
        advice = ". Give check_args, with another voxel count" if label == _FEWER else ""
        raise ExportError(
            f"the module fails on {label}: {type(error).__name__}: {error}{advice}"
        ) from error
