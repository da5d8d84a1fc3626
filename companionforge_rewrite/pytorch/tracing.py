"""Tracing a module into a standard-op model, with sizes that depend on data left open."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import traceback
import warnings
from collections.abc import Iterable, Iterator

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as passes
from onnxscript.rewriter import RewriteRuleSet
from onnxscript.rewriter.rules import common

from companionforge_rewrite.errors import ExportError
from companionforge_rewrite.pytorch.open_sizes import OpenSizes, check_paths
from companionforge_rewrite.pytorch.signature import Axes, Call, Tensors, cloned
from companionforge_rewrite.pytorch.translations import TRANSLATIONS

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
    def __init__(self, module: torch.nn.Module, call: Call, sizes: OpenSizes) -> None:
        super().__init__()
        self.module, self._call, self._sizes = module, call, sizes

    def forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        with self._sizes.tracing():
            named = dict(zip(self._call.inputs, inputs, strict=True))
            # Each output needs a value of its own to take its name.
            return [x.clone() for x in self._call.run(self.module, named).values()]


def trace(
    module: torch.nn.Module,
    call: Call,
    sizes: OpenSizes,
    axes: Axes,
    examples: Iterable[Tensors],
    outputs: list[str],
    opset: int,
) -> ir.Model:
    inputs = cloned(call.inputs)
    shapes = [dict(axes.get(name, {})) for name in inputs]
    dynamic = [dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in shapes]
    try:
        with (
            _quiet(),
            torch.no_grad(),
            torch.fx.experimental._config.patch(backed_size_oblivious=True),
        ):  # type: ignore[attr-defined]
            program = torch.export.export(
                _Flat(module, call, sizes).eval(),
                (list(inputs.values()),),
                dynamic_shapes=(dynamic,),
                strict=False,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
        check_paths(program, [list(example.values()) for example in examples])
        with _quiet():
            exported = torch.onnx.export(
                program,
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=(shapes,),
                opset_version=opset,
                custom_translation_table=TRANSLATIONS,
                optimize=False,  # the optimiser changes numbers
                verbose=False,
            )
    except ExportError:
        raise
    except Exception as error:  # the module's own code may raise anything
        raise ExportError(f"PyTorch cannot export the module: {_cause(error)}") from error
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
