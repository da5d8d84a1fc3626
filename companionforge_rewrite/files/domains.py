"""The standard domain's two names. The toolkit knows it by the empty one alone."""

from __future__ import annotations

import onnx_ir as ir

from companionforge_rewrite.files.parts import Parts
from companionforge_rewrite.graphs import bodies

ALIAS = "ai.onnx"


def drop_alias(model: ir.Model) -> None:
    """Rename the imports, as onnx-ir does the nodes. Of two, the last holds, as in onnxruntime."""
    for imports in (graph.opset_imports for graph in bodies(model)):
        if ALIAS in imports:
            renamed = {"" if name == ALIAS else name: version for name, version in imports.items()}
            imports.clear()
            imports.update(renamed)


def has_inner_alias(parts: Parts) -> bool:
    """onnxruntime takes the alias among a model's imports, but not in a function or a subgraph."""
    functions = parts.proto.functions
    holders = [*(f.opset_import for f in functions), *(b.node for b in (*functions, *parts.graphs))]
    return any(entry.domain == ALIAS for each in holders for entry in each)
