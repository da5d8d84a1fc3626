"""`export`: trace a module, check the file, and only then keep it."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort
import torch

from companionforge_rewrite import files
from companionforge_rewrite.api import optimize
from companionforge_rewrite.comparison import TOLERANCES
from companionforge_rewrite.errors import ExportError
from companionforge_rewrite.pytorch import checking
from companionforge_rewrite.pytorch.branches import Branches
from companionforge_rewrite.pytorch.open_sizes import OpenSizes
from companionforge_rewrite.pytorch.signature import (
    Axes,
    Call,
    Tensors,
    check_axes,
    cloned,
    voxel_axes,
    with_fewer_rows,
)
from companionforge_rewrite.pytorch.spconv_layers import stand_in_for_spconv, traceable_tensors
from companionforge_rewrite.pytorch.tracing import trace, translate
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
    axes = voxel_axes(call.inputs) if dynamic_axes is None else dynamic_axes
    check_axes(call.inputs, axes)
    examples = _examples(call, [Call(module, other, kwargs or {}) for other in check_args], axes)
    twin = _copy(module)

    def eager(inputs: Tensors) -> Tensors:
        with torch.no_grad(), _not_training(module):
            # A fresh copy, as forward may keep something of its input.
            return call.run(copy.deepcopy(twin), cloned(inputs))

    with OpenSizes() as sizes:
        wanted = {label: _reference(eager, label, inputs) for label, inputs in examples.items()}
    names = list(output_names or wanted[_EXAMPLE])
    if len({*names} - {*call.inputs}) != len(names) or len(names) != len(wanted[_EXAMPLE]):
        raise ExportError(f"output_names takes a new name for each of {list(wanted[_EXAMPLE])}")
    if tolerance is None:
        dtypes = {x.dtype for x in (*module.parameters(), *call.inputs.values())}
        tolerance = TOLERANCES["float16" if torch.float16 in dtypes else "float32"]
    branches = Branches()
    with traceable_tensors(), _not_training(module):
        program = trace(lambda: copy.deepcopy(twin), call, sizes, branches, axes)
    branches.check(program, [list(inputs.values()) for inputs in examples.values()])
    model = translate(program, call, axes, names, opset)
    report = optimize(model) if fuse else None

    def check(draft: Path) -> None:
        checker = checking.Checker(draft, eager, tolerance, is_fused=fuse)
        for label, inputs in examples.items():
            checker.check(label, inputs, wanted[label])

    files.save(model, Path(path), external=False, check=check)
    return report and report.checked(f"same outputs as the module on {' and '.join(examples)}")


def _examples(call: Call, others: Sequence[Call], axes: Axes) -> dict[str, Tensors]:
    """The inputs to check on, by label. One has other sizes than were traced."""
    examples = {_EXAMPLE: call.inputs}
    for number, other in enumerate(others):
        label = f"check_args[{number}]"
        if other.inputs.keys() != call.inputs.keys():
            raise ExportError(f"{label} must have the tensors {list(call.inputs)}")
        if other.settings != call.settings:
            raise ExportError(f"{label} has {other.settings}, but the model fixes {call.settings}")
        examples[label] = other.inputs
    if axes and all(len({x[name].shape for x in examples.values()}) == 1 for name in axes):
        examples[_FEWER] = with_fewer_rows(call.inputs, axes)
    return examples


@contextlib.contextmanager
def _not_training(module: torch.nn.Module) -> Iterator[None]:
    """A lambda in a copy still calls the original's layers, whose statistics must not move."""
    training = [part for part in module.modules() if part.training]
    try:
        for part in training:
            part.training = False
        yield
    finally:
        for part in training:
            part.training = True


def _copy(module: torch.nn.Module) -> torch.nn.Module:
    """A copy in eval mode, with our layers in place of spconv's."""
    memo: dict[int, Any] = {}
    for part in module.modules():
        # What a run with gradients has left behind cannot be copied as it is.
        tensors = (value for value in vars(part).values() if isinstance(value, torch.Tensor))
        memo |= {id(tensor): tensor.detach().clone() for tensor in tensors}
    try:
        twin = copy.deepcopy(module, memo)
    except Exception as error:  # an attribute's own code may raise anything
        raise ExportError(f"export needs a deepcopy of the module, which fails: {error}") from error
    twin.eval()
    stand_in_for_spconv(twin)
    return twin


def _reference(eager: checking.Eager, label: str, inputs: Tensors) -> Tensors:
    try:
        return eager(inputs)
    except ExportError:
        raise
    except Exception as error:  # the module's own code may raise anything
        advice = ". Give check_args, with another voxel count" if label == _FEWER else ""
        raise ExportError(
            f"the module fails on {label}: {type(error).__name__}: {error}{advice}"
        ) from error
