"""Tracing a module into a standard-op model, with sizes that depend on data left open."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import traceback
import warnings
from collections.abc import Callable, Iterator

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as passes
from onnxscript.rewriter import RewriteRuleSet
from onnxscript.rewriter.rules import common
from torch.fx.experimental import _config

from companionforge_rewrite.errors import ExportError
from companionforge_rewrite.pytorch.branches import Branches
from companionforge_rewrite.pytorch.open_sizes import OpenSizes
from companionforge_rewrite.pytorch.signature import Axes, Call, cloned
from companionforge_rewrite.pytorch.translations import TRANSLATIONS, order_scatters

_SCOPES = "pkg.torch.onnx.name_scopes"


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
    def __init__(self, module: torch.nn.Module, call: Call) -> None:
        super().__init__()
        self.module, self._call = module, call

    def forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        outputs = self._call.run(self.module, dict(zip(self._call.inputs, inputs, strict=True)))
        return [x.clone() for x in outputs.values()]  # each needs a value of its own to name


@contextlib.contextmanager
def _as_export_error() -> Iterator[None]:
    try:
        with _quiet():
            yield
    except ExportError:
        raise
    except Exception as error:  # the module's own code may raise anything
        raise ExportError(f"PyTorch cannot export the module: {_cause(error)}") from error


def trace(
    copy: Callable[[], torch.nn.Module],
    call: Call,
    sizes: OpenSizes,
    branches: Branches,
    axes: Axes,
) -> torch.export.ExportedProgram:
    """Trace a `copy()` of the module."""
    dynamic = [dict.fromkeys(axes.get(name, ()), torch.export.Dim.DYNAMIC) for name in call.inputs]

    def attempt(*builtins: str) -> torch.export.ExportedProgram:
        flat = _Flat(copy(), call).eval()
        flat.forward = sizes.tracing(builtins)(branches.recording()(flat.forward))  # type: ignore[method-assign]
        # As torch.onnx.export has it, so that the trace holds for one row too.
        with _as_export_error(), torch.no_grad(), _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            return torch.export.export(
                flat,
                (list(cloned(call.inputs).values()),),
                dynamic_shapes=(dynamic,),
                strict=False,
                prefer_deferred_runtime_asserts_over_guards=True,
            )

    try:
        return attempt("int", "len")
    except ExportError:
        with contextlib.suppress(ExportError):  # the module may need the real `int`, as a dtype
            return attempt("len")
        raise


def translate(
    program: torch.export.ExportedProgram, call: Call, axes: Axes, outputs: list[str], opset: int
) -> ir.Model:
    with _as_export_error():
        exported = torch.onnx.export(
            program,
            input_names=list(call.inputs),
            output_names=outputs,
            dynamic_shapes=([dict(axes.get(name, {})) for name in call.inputs],),
            opset_version=opset,
            custom_translation_table=TRANSLATIONS,
            optimize=False,  # the optimiser changes numbers
            verbose=False,
        )
    assert exported is not None
    _tidy(exported.model)
    return exported.model


def _cause(error: BaseException) -> str:
    """The first paragraph of the innermost error, and the line of the module that led to it."""
    while error.__cause__:
        error = error.__cause__
    text = f"{type(error).__name__}: {str(error).strip()}".partition("\n\n")[0]
    if "inferred a static shape" in text:
        text += " The module fixes the voxel count: keep sizes out of Python's loops and NumPy."
    if "data-dependent" in text:
        text += " Python cannot branch on a tensor's value: take both paths, with torch.where."
    libraries = [os.path.dirname(str(m.__file__)) + os.sep for m in (torch, onnxscript, ir)]
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((*libraries, os.path.dirname(__file__), "<"))
    ]
    return f"{text}\n{traceback.format_list(frames[-1:])[0]}".rstrip() if frames else text


def _may_fold(node: ir.Node) -> bool | None:
    """Refuse the nodes that may make something large. None leaves it to the folder's own limits."""
    return False if node.op_type in ("ConstantOfShape", "Expand", "Pad", "Range", "Tile") else None


def _tidy(model: ir.Model) -> None:
    passes.InlinePass()(model)
    passes.NameFixPass()(model)
    onnxscript.optimizer.fold_constants(model, should_fold=_may_fold)
    RewriteRuleSet([common.collapse_slice_rule, common.no_op_transpose_rule]).apply_to_model(model)
    passes.IdentityEliminationPass()(model)
    order_scatters(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
    for weight in list(model.graph.initializers.values()):
        name = str(weight.name).removeprefix("module.")
        weight.name = weight.name if name in model.graph.initializers else name
    # The rest of the exporter's notes hold source code and the paths of its files.
    model.graph.metadata_props.clear()
    for node in model.graph.all_nodes():
        scopes = node.metadata_props.get(_SCOPES, "")
        node.metadata_props.clear()
        if scopes:
            node.metadata_props[_SCOPES] = scopes.replace("'module.", "'").replace("'module', ", "")
    passes.NameFixPass()(model)
