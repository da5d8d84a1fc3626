"""Model-local functions. Shapes and weights are known only at a call, so fusing means inlining."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from companionforge_rewrite.engine.editing import Names
from companionforge_rewrite.errors import ModelError
from companionforge_rewrite.limits import check_calls

_TAG = "companionforge.inlined_from."


def inline(
    model: ir.Model,
    is_wanted: Callable[[ir.Function], bool] = lambda _: True,
    prefix: Callable[[ir.Function], str] = lambda _: "",
) -> None:
    """`prefix` is asked at each call, for the names of the nodes and values that replace it."""
    check_calls(model)
    names = Names(model, with_functions=False)
    stems: dict[ir.Node | ir.Value, str] = {}

    def prepare(function: ir.Function) -> bool:
        """Left to find free names itself, the inliner takes quadratic time."""
        if not is_wanted(function):
            return False
        # ONNX lets a function import another version only if its ops are the same in both.
        function.opset_imports.update(model.opset_imports)
        start = prefix(function)
        for node in function.all_nodes():
            parts: list[ir.Node | ir.Value] = [node, *(v for v in node.outputs if v.name)]
            for part in parts:
                part.name = names.fresh(start + stems.setdefault(part, part.name or node.op_type))
        return True

    try:
        InlinePass(prepare)(model)
    except (ir.passes.PassError, ir.passes.InvariantError, ValueError) as error:
        raise ModelError(f"its functions cannot be inlined: {error.__cause__ or error}") from None


def inline_where_useful(model: ir.Model, fuse: Callable[[ir.Model], object]) -> None:
    """Inline the functions that would lose a node to `fuse`, found by a trial on a clone."""
    if not model.functions:
        return
    trial = model.clone()
    tags = {f"{_TAG}{number}": name for number, name in enumerate(trial.functions)}
    for tag, name in tags.items():
        for node in trial.functions[name].all_nodes():
            node.metadata_props[tag] = ""  # a call hands its tags on to the nodes that replace it
    inline(trial)
    before = list(trial.graph.all_nodes())
    fuse(trial)
    lost = {tags.get(key) for node in before if node.graph is None for key in node.metadata_props}
    if lost - {None}:
        inline(model, lambda function: function.identifier() in lost)
