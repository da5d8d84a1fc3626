"""One walk of a ModelProto, which stops at the limits before any costly work is done."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import onnx
from onnx import AttributeProto

from companionforge_rewrite import limits

_PLAIN = {
    AttributeProto.INT,
    AttributeProto.INTS,
    AttributeProto.FLOAT,
    AttributeProto.FLOATS,
    AttributeProto.STRING,
    AttributeProto.STRINGS,
}


class Parts:
    """A model's graphs, and the attributes that hold more than numbers or text, at any depth."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self.proto, self.graphs = proto, [proto.graph]
        self.attributes: list[AttributeProto] = []
        self.defined_twice: str | None = None  # onnx-ir keeps only the last of such a pair
        self._nodes = 0
        self._note_repeat("function", [(f.name, f.domain, f.overload) for f in proto.functions])
        self._add_body(proto.graph, 0)
        for function in proto.functions:
            self._add_attributes(function.attribute_proto, 0)
            self._add_body(function, 0)

    def _add_body(self, body: onnx.GraphProto | onnx.FunctionProto, depth: int) -> None:
        self._nodes += len(body.node)
        limits.check_extent(self._nodes, depth)
        if isinstance(body, onnx.GraphProto):
            tensors = (*body.initializer, *(sparse.values for sparse in body.sparse_initializer))
            self._note_repeat("initializer", [(tensor.name,) for tensor in tensors])
        for node in body.node:
            if attributes := node.attribute:
                self._add_attributes(attributes, depth)

    def _note_repeat(self, noun: str, keys: list[tuple[str, ...]]) -> None:
        if len(set(keys)) < len(keys):
            ((key, _),) = Counter(keys).most_common(1)
            self.defined_twice = f"the {noun} {key[0]!r}"

    def _add_attributes(self, attributes: Sequence[AttributeProto], depth: int) -> None:
        if len(attributes) > 1:
            self._note_repeat("attribute", [(attribute.name,) for attribute in attributes])
        for attribute in attributes:
            if attribute.type not in _PLAIN:
                self.attributes.append(attribute)
                for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    self.graphs.append(graph)
                    self._add_body(graph, depth + 1)

    def dense_tensors(self) -> Iterator[onnx.TensorProto]:
        for graph in self.graphs:
            yield from graph.initializer
        for attribute in self.attributes:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors

    def sparse_tensors(self) -> Iterator[onnx.SparseTensorProto]:
        for graph in self.graphs:
            yield from graph.sparse_initializer
        for attribute in self.attributes:
            is_single = attribute.HasField("sparse_tensor")
            yield from [attribute.sparse_tensor] if is_single else attribute.sparse_tensors

    def sparse_halves(self) -> Iterator[onnx.TensorProto]:
        for sparse in self.sparse_tensors():
            yield sparse.values
            if sparse.HasField("indices"):
                yield sparse.indices

    def tensors(self) -> Iterator[onnx.TensorProto]:
        return itertools.chain(self.dense_tensors(), self.sparse_halves())

    def other_types(self) -> Iterator[onnx.TypeProto]:
        """The declared types that are not tensors, from inside any sequences and optionals."""
        lists = [x for graph in self.graphs for x in (graph.input, graph.output, graph.value_info)]
        lists += [function.value_info for function in self.proto.functions]
        given = (
            t for a in self.attributes for t in ([a.tp] if a.HasField("tp") else a.type_protos)
        )
        for kind in itertools.chain((info.type for infos in lists for info in infos), given):
            while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
                kind = getattr(kind, field).elem_type
            if field != "tensor_type":
                yield kind
