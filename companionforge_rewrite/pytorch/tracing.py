"""Tracing one path through a module into a standard-op model, with its sizes left open."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir
import onnxscript
import torch
from torch._guards import detect_fake_mode
from torch.fx.experimental import _config

from companionforge_rewrite.errors import ExportError
from companionforge_rewrite.pytorch import callers
from companionforge_rewrite.pytorch.axes import Axes, by_name
from companionforge_rewrite.pytorch.decisions import Decisions
from companionforge_rewrite.pytorch.guards import general_paths, watching
from companionforge_rewrite.pytorch.open_sizes import OpenSizes
from companionforge_rewrite.pytorch.paths import DeadEndError, Path
from companionforge_rewrite.pytorch.readings import Readings
from companionforge_rewrite.pytorch.signature import Call, Tensors
from companionforge_rewrite.pytorch.symbols import Expr, sizes_from_zero
from companionforge_rewrite.pytorch.tidying import tidy
from companionforge_rewrite.pytorch.translations import TRANSLATIONS
from companionforge_rewrite.pytorch.translations.operands import length_of

_TRANSLATIONS = TRANSLATIONS | {torch.ops.companionforge.size.default: length_of}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and prints whole graphs when it fails."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


class _Flat(torch.nn.Module):
    """Takes a list of tensors. Gives the outputs, the conditions and then the assumptions."""

    def __init__(
        self,
        module: torch.nn.Module,
        call: Call,
        axes: Axes,
        results: list[str],
        decisions: Decisions,
    ) -> None:
        super().__init__()
        self.module, self._call, self._axes, self._decisions = module, call, axes, decisions
        self._results = results

    def forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        named, decisions = dict(zip(self._call.inputs, inputs, strict=True)), self._decisions
        with decisions.steering(inputs):
            for (first, axis), *others in by_name(self._axes).values():
                for other, its_axis in others:
                    sizes = named[first].shape[axis], named[other].shape[its_axis]
                    words = f"axis {axis} of {first} is as long as axis {its_axis} of {other}"
                    decisions.assumptions.tie(*sizes, words)
            outputs = self._call.run(self.module, named)
            copies = [x.clone() for x in outputs.values()]  # each needs a value of its own to name
        if list(outputs) != self._results:
            raise ExportError(f"forward returns {list(outputs)}, and not {self._results}")
        return [*copies, *decisions.conditions, *decisions.assumptions.required.values()]


@dataclass(frozen=True)
class Tracer:
    """Traces a `copy()` of the module, whose results have the names `results` in Python."""

    copy: Callable[[], torch.nn.Module]
    call: Call
    axes: Axes
    results: list[str]
    sizes: OpenSizes
    examples: Sequence[Readings]
    empty: Readings | None
    opset: int

    def path(self, forced: Sequence[bool], lengths: Mapping[int, int]) -> Path:
        """The path on which the first decisions come out as `forced`, as they do on `lengths`."""
        inputs = self._resized(lengths)
        try:
            return self._path(forced, inputs, ("int", "float", "len"))
        except DeadEndError as error:
            # It may need the real `float` or `int`, as a dtype.
            for builtins in () if forced and error.is_raised else (("int", "len"), ("len",)):
                with contextlib.suppress(ExportError):
                    return self._path(forced, inputs, builtins)
            raise

    def _resized(self, lengths: Mapping[int, int]) -> Tensors:
        """Inputs to trace on. The tracer reads no values, but it does hold operators to sizes."""
        inputs = self.call.inputs
        every = [(name, axis) for name, x in inputs.items() for axis in range(x.ndim)]
        shapes = {name: list(x.shape) for name, x in inputs.items()}
        for group in by_name(self.axes).values():
            for name, axis in group:
                own = shapes[name][axis]
                changed = (n for slot, n in lengths.items() if every[slot] in group and n != own)
                shapes[name][axis] = next(changed, own)
        return {name: x.new_empty(shapes[name]) for name, x in inputs.items()}

    def _path(self, forced: Sequence[bool], inputs: Tensors, builtins: Sequence[str]) -> Path:
        decisions = Decisions(self.examples, self.empty, forced)
        try:
            with _quiet():
                program = self._trace(decisions, inputs, builtins, is_example=not forced)
                model = self._translate(program)
        except ExportError as error:
            raise DeadEndError(str(error), decisions.taken) from error
        except Exception as error:  # the module's own code may raise anything
            message = f"PyTorch cannot export the module: {_cause(error)}"
            raise DeadEndError(message, decisions.taken, _is_raised_by_module(error)) from error
        values = iter(model.graph.outputs)
        outputs = [next(values) for _ in self.results]
        conditions = [next(values) for _ in decisions.taken]
        assumed = dict(zip(decisions.assumptions.required, values, strict=True))
        return Path(model, outputs, decisions.taken, conditions, assumed)

    def _trace(
        self, decisions: Decisions, inputs: Tensors, builtins: Sequence[str], *, is_example: bool
    ) -> torch.export.ExportedProgram:
        # Only a side path, such as that for no rows, may fix a size.
        kind = torch.export.Dim.DYNAMIC if is_example else torch.export.Dim.AUTO
        dynamic = [dict.fromkeys(self.axes.get(name, ()), kind) for name in self.call.inputs]
        flat = _Flat(self.copy(), self.call, self.axes, self.results, decisions).eval()
        with (
            torch.no_grad(),
            self.sizes.tracing(builtins),
            sizes_from_zero(),
            general_paths(),
            _config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        ):
            return torch.export.export(
                flat,
                (list(inputs.values()),),
                dynamic_shapes=(dynamic,),
                strict=False,
                prefer_deferred_runtime_asserts_over_guards=True,
            )

    def _translate(self, program: torch.export.ExportedProgram) -> ir.Model:
        inputs, axes = self.call.inputs, self.axes
        with general_paths(), watching(_refuse_choice):
            exported = torch.onnx.export(
                program,
                input_names=list(inputs),
                dynamic_shapes=([dict(axes.get(name, {})) for name in inputs],),
                opset_version=self.opset,
                custom_translation_table=_TRANSLATIONS,
                optimize=False,  # the optimiser changes numbers
                verbose=False,
            )
        assert exported is not None
        model = exported.model
        if _fixes_a_size(program):  # its checks must not be folded by what they are to check
            for value in (value for node in model.graph.all_nodes() for value in node.outputs):
                value.shape = value.shape and ir.Shape([None] * len(value.shape))
        for value, (name, tensor) in zip(model.graph.inputs, inputs.items(), strict=True):
            own = axes.get(name, {})
            value.shape = ir.Shape([own.get(axis, n) for axis, n in enumerate(tensor.shape)])
        tidy(model)
        return model


def _refuse_choice(test: Expr, is_chosen: bool) -> None:
    """The trace is over, so no check of it can be added."""
    if is_chosen:
        place = callers.place_of_node()
        raise NotImplementedError(f"the operator at {place} exports for one size only: {test}")


def _fixes_a_size(program: torch.export.ExportedProgram) -> bool:
    mode = detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
    env = mode.shape_env if mode else None
    return env is not None and any(size.is_number for size in env.replacements.values())


def _is_raised_by_module(error: BaseException) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return not callers.is_library(frame) and error.__cause__ is None


def _cause(error: BaseException) -> str:
    """The first paragraph of the innermost error, and the line of the module that led to it."""
    while error.__cause__:
        error = error.__cause__
    text = f"{type(error).__name__}: {str(error).strip()}".partition("\n\n")[0]
    if "data-dependent" in text:
        text += " Keep numbers that come from data out of `math`, NumPy and loops over rows."
    libraries = [os.path.dirname(str(m.__file__)) + os.sep for m in (torch, onnxscript, ir)]
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((*libraries, os.path.dirname(__file__), "<"))
    ]
    return f"{text}\n{traceback.format_list(frames[-1:])[0]}".rstrip() if frames else text
