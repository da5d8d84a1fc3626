"""Formulas without their names, so that a proof for one layer serves all that are built alike."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import onnx_ir as ir

from companionforge_rewrite.analysis import terms as t


def outline(*parts: Any) -> Hashable:
    """Equal for two nests of formulas only if renaming turns one into the other.

    Variables, sizes, tables and the values that are not constant may be renamed. A table's own keys
    are no part of it.
    """
    numbers: dict[Any, tuple[str, int]] = {}
    met: list[Any] = []

    def numbered(part: Any) -> Hashable:
        if isinstance(part, tuple | list):
            return tuple(map(numbered, part))
        is_data = isinstance(part, ir.Value) and part.const_value is None
        if not (is_data or isinstance(part, t.Term | t.Table | t.Selection)):
            return part  # type: ignore[no-any-return]
        if part not in numbers:
            numbers[part] = "#", len(met)
            met.append(part)
        return numbers[part]

    lines = [numbered(parts)]
    for part in met:
        if isinstance(part, t.Term):
            unnamed = part.args[isinstance(part, t.Var | t.Size) :]
            lines.append((type(part), part.low, part.high, numbered((part.limit(), unnamed))))
    return tuple(lines)
