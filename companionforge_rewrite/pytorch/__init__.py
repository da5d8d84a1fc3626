"""From PyTorch to ONNX: `export`, and sparse `layers` that export well. See docs/pytorch.md."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "companionforge_rewrite.pytorch needs PyTorch: install the package's `torch` extra",
        name="torch",
    )

from companionforge_rewrite.errors import ExportError
from companionforge_rewrite.pytorch import layers
from companionforge_rewrite.pytorch.exporting import export

__all__ = ["ExportError", "export", "layers"]
