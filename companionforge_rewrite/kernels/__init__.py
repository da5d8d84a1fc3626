"""The CPU kernels. Importing this loads Numba, and each kernel compiles on its first use."""

from companionforge_rewrite.kernels.node import Node, run

__all__ = ["Node", "run"]
