"""Fuse sparse 3D layers in ONNX graphs, and run them in onnxruntime."""

from companionforge_rewrite import helpers, ops

__all__ = ["helpers", "ops"]
