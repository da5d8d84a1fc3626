"""What a model holds, as data."""

from __future__ import annotations

import dataclasses
import json
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

import onnx
import onnx_ir as ir

from companionforge_rewrite import files, registry
from companionforge_rewrite.analysis.terms import term_scope
from companionforge_rewrite.errors import InputError
from companionforge_rewrite.graphs import all_nodes
from companionforge_rewrite.inspection import memory, races, tensorrt_target, text
from companionforge_rewrite.inspection.extents import Extents
from companionforge_rewrite.inspection.findings import Support
from companionforge_rewrite.inspection.ranges import HUGE
from companionforge_rewrite.inspection.survey import Survey, dim_name, node_name, op_name
from companionforge_rewrite.report import Race
from companionforge_rewrite.terminal import listed

SCHEMA_VERSION = 1
TARGETS = ("onnxruntime", "tensorrt")


@dataclass(frozen=True)
class Port:
    """An input or output, as the model declares it."""

    name: str
    type: str | None
    shape: tuple[int | str | None, ...] | None
    has_default: bool

    @classmethod
    def of(cls, value: ir.Value) -> Port:
        dims = (d if isinstance(d, int) and d >= 0 else dim_name(d) for d in value.shape or ())
        return cls(
            value.name or "",
            _type_name(value.type) if value.type else None,
            None if value.shape is None else tuple(dims),
            value.is_graph_input() and value.is_initializer(),
        )


@dataclass(frozen=True)
class FusedLayer:
    node: str
    op: str
    form: str
    limits: tuple[str, ...]


@dataclass(frozen=True)
class Weights:
    """Initializers and tensor attributes, such as those of Constant nodes."""

    tensors: int
    elements: int
    bytes: int
    external_bytes: int
    bytes_by_dtype: dict[str, int]


@dataclass(frozen=True)
class Inspection:
    """`memory` is None while some sizes of the inputs are `unbound`."""

    ir_version: int
    producer: str
    opsets: dict[str, int]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: int
    functions: int
    op_counts: dict[str, int]
    layers: tuple[FusedLayer, ...]
    weights: Weights
    dims: dict[str, int]
    unbound: tuple[str, ...]
    memory: memory.Memory | None
    target: Support | None
    races: tuple[Race, ...]

    def to_json(self) -> str:
        return json.dumps({"version": SCHEMA_VERSION, **dataclasses.asdict(self)}, indent=2) + "\n"

    def to_text(self, *, full: bool = False) -> str:
        """Long lists are cut short unless `full` is set."""
        return text.render(self, full)

    def __str__(self) -> str:
        return self.to_text()


def inspect(
    model: str | os.PathLike[str] | ir.Model | onnx.ModelProto,
    dims: Mapping[str, int] | None = None,
    target: str | None = None,
) -> Inspection:
    """Describe a model without changing it, running it or reading its weights.

    `dims` gives the dynamic sizes their values, and `target` is a runtime to check it against.
    """
    if target not in (None, *TARGETS):
        raise InputError(f"target takes one of {', '.join(TARGETS)}, not {target!r}")
    for name, size in (dims or {}).items():
        if not isinstance(size, Integral) or not 0 <= int(size) < HUGE:
            raise InputError(f"the size {name!r} must be a whole number from 0, not {size!r}")
    dims = {name: int(size) for name, size in (dims or {}).items()}
    if isinstance(model, onnx.ModelProto):
        model = files.from_proto(model)
    elif not isinstance(model, ir.Model):
        model = files.load(Path(model))
    with term_scope():
        survey = Survey(model, dims)
        extents = Extents(survey)
        _check_names(dims, survey, extents)
        unbound = tuple(name for name in survey.input_dims if name not in dims)
        counts = Counter(map(op_name, all_nodes(model)))
        return Inspection(
            ir_version=model.ir_version,
            producer=f"{model.producer_name or ''} {model.producer_version or ''}".strip(),
            opsets={d or "ai.onnx": version for d, version in model.opset_imports.items()},
            inputs=tuple(map(Port.of, model.graph.inputs)),
            outputs=tuple(map(Port.of, model.graph.outputs)),
            nodes=counts.total(),
            functions=len(model.functions),
            op_counts=dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))),
            layers=tuple(_layer(node) for node in survey.nodes if node.domain == registry.DOMAIN),
            weights=_weights(model),
            dims=dims,
            unbound=unbound,
            memory=None if unbound else memory.estimate(survey, extents),
            target=_support(survey, extents, target) if target else None,
            races=races.find(survey),
        )


def _check_names(dims: Mapping[str, int], survey: Survey, extents: Extents) -> None:
    if unknown := [name for name in dims if name not in extents.names]:
        names = [*survey.input_dims, *(size.name for size in extents.found)]
        known = listed(names, text.MAX_LISTED) or "none that varies"
        raise InputError(f"the model has no size named {unknown[0]!r}: it has {known}")


def _support(survey: Survey, extents: Extents, target: str) -> Support:
    if target == "tensorrt":
        return tensorrt_target.check(survey, extents.ranges)
    from companionforge_rewrite.inspection import onnxruntime_target  # loads onnxruntime

    return onnxruntime_target.check(survey)


def _type_name(kind: ir.TypeProtocol) -> str:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        wrapper = "sequence" if isinstance(kind, ir.SequenceType) else "optional"
        return f"{wrapper}({_type_name(kind.elem_type)})"
    if entries := files.map_of(kind):
        keys, values = entries
        return f"map({keys.name.lower()}, {_type_name(values.type) if values.type else '?'})"
    return kind.dtype.name.lower() if kind.dtype else "?"


def _layer(node: ir.Node) -> FusedLayer:
    form, _ = registry.form_of(node)
    return FusedLayer(node_name(node), node.op_type, form.name, tuple(registry.limits_of(node)))


def _weights(model: ir.Model) -> Weights:
    tensors = files.all_tensors(model)
    by_dtype: Counter[str] = Counter()
    for tensor in tensors:
        by_dtype[tensor.dtype.name.lower()] += _size_of(tensor)
    return Weights(
        len(tensors),
        sum(tensor.size for tensor in tensors),
        by_dtype.total(),
        sum(tensor.nbytes for tensor in tensors if isinstance(tensor, ir.ExternalTensor)),
        dict(by_dtype.most_common()),
    )


def _size_of(tensor: ir.TensorProtocol) -> int:
    if isinstance(tensor, files.SparseTensor):
        return sum(half.nbytes for half in tensor.halves())
    is_text = tensor.dtype == ir.DataType.STRING
    return sum(map(len, tensor.numpy().flat)) if is_text else tensor.nbytes
