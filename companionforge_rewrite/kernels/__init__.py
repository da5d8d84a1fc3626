"""The kernels. `forms` has what each form means and refuses, and `cpu` and `triton` do the work."""

from typing import Any

import numpy as np
import numpy.typing as npt

from companionforge_rewrite import registry
from companionforge_rewrite.kernels.node import Node

__all__ = ["Node", "run"]


def run(
    op_type: str, form: str, *inputs: npt.ArrayLike, **attributes: Any
) -> list[npt.NDArray[Any]]:
    """Run an op on numpy arrays, on this thread, and return its outputs."""
    from companionforge_rewrite.kernels import cpu  # loads Numba

    node = Node(cpu, registry.lookup(registry.DOMAIN, op_type), {"form": form, **attributes})
    # Numba would compile again for any other kind of array.
    arrays = [np.require(array, requirements=["C", "ALIGNED", "WRITEABLE"]) for array in inputs]
    return node.outputs(arrays, np.empty, cpu.THIS_THREAD)
