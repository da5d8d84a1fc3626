"""Telling the constants that training changes from those that are part of the design."""

from __future__ import annotations

import re

from companionforge_rewrite.diffing.outline import Kind, Node, readers_of

_LEARNED_TYPE = re.compile(r"(b?float\w*|double|complex\d+|u?int[248])\[[0-9]")
_QUANTISED_OP = re.compile(r"(De)?[Qq]uantizeLinear|QLinear\w+|QGemm|(Conv|MatMul)Integer")
# Operands that are lists of floats, and settings all the same.
_SETTINGS = re.compile(r"(Resize|Upsample|OneHot|NonMaxSuppression|Clip|Pad|Range) input [1-9]")


def mark_weights(nodes: list[Node]) -> None:
    for node, readers in readers_of(nodes).items():
        if node.kind is Kind.CONSTANT:
            # Scales, zero points and int32 biases are calibrated anew.
            is_quantised = any(_QUANTISED_OP.fullmatch(reader.title) for _, reader in readers)
            node.is_weight = bool(is_quantised or _LEARNED_TYPE.match(node.op)) and not any(
                _SETTINGS.fullmatch(f"{reader.title} {slot}") for slot, reader in readers
            )
