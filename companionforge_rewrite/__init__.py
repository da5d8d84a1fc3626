"""Fuse sparse 3D layers in ONNX graphs, and run them in onnxruntime.

The names are listed in `__init__.pyi`. Each is imported on first use, as onnx alone takes most of
a second.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
