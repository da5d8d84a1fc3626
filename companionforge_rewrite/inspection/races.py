"""The scatters that give wrong numbers in a stock onnxruntime on more than one thread."""

from __future__ import annotations

import onnx_ir as ir

from companionforge_rewrite import scatters
from companionforge_rewrite.analysis.repeats import may_repeat
from companionforge_rewrite.analysis.terms import term_scope
from companionforge_rewrite.graphs import all_nodes, needed_nodes
from companionforge_rewrite.inspection.survey import Survey, function_of, node_name
from companionforge_rewrite.report import Race


def find(survey: Survey) -> tuple[Race, ...]:
    needed = needed_nodes(survey.graph)
    return tuple(
        Race.of(node_name(node), function_of(node), node)
        for node in filter(scatters.reduces, survey.nodes)
        if node in needed and (indices := node.inputs[1]) and may_repeat(survey.facts, indices)
    )


def left_in(model: ir.Model) -> tuple[Race, ...]:
    """As `find`, but most models are spared the survey."""
    if not any(map(scatters.reduces, all_nodes(model))):
        return ()
    with term_scope():
        return find(Survey(model, {}))
