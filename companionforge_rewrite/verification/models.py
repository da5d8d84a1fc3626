"""A model file that can be run whole, or from any of its values to any others."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

import onnx
import onnx_ir as ir

from companionforge_rewrite import files, registry
from companionforge_rewrite.comparison import Array
from companionforge_rewrite.engine.functions import inline
from companionforge_rewrite.errors import ModelError
from companionforge_rewrite.graphs import all_nodes, ancestors, reads, subgraphs
from companionforge_rewrite.runtime import BackendName
from companionforge_rewrite.verification.runners import Runner
from companionforge_rewrite.verification.worker import Arrays, Program

StrPath = str | os.PathLike[str]
AnyRunner = TypeVar("AnyRunner", bound=Runner)


def names(values: Iterable[ir.Value | None]) -> list[str]:
    return list(dict.fromkeys(value.name for value in values if value is not None and value.name))


def constant_of(value: ir.Value | None) -> Array | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def operands_of(node: ir.Node) -> list[str]:
    """What a fused node's signature calls its inputs."""
    return [operand.name for operand in registry.form_of(node)[0].inputs]


def fused_within(node: ir.Node) -> list[ir.Node]:
    """The node if it is fused, or else the fused ones in its If or Loop bodies."""
    inner = (part for graph in subgraphs(node) for part in graph.all_nodes())
    return [part for part in (node, *inner) if part.domain == registry.DOMAIN]


def describe(node: ir.Node) -> str:
    label = f"{node.op_type} node {node.name or names(node.outputs)[0]!r}"
    if node.domain == registry.DOMAIN:
        return f"{label} ({node.attributes.get_string('form')} form)"
    return " with ".join([label, *map(describe, fused_within(node))])


class Region(NamedTuple):
    nodes: list[ir.Node]  # inputs first
    inputs: list[str]  # the given values that they read


class Model(Generic[AnyRunner]):
    """External weights stay on disk: every session maps them from the model's own folder.

    By default it runs `as_written`. onnxruntime's optimiser would change its numbers, as by
    rounding to int8 what meets int8 weights.
    """

    def __init__(
        self, path: StrPath, runner: AnyRunner, backend: BackendName | None, threads: int = 0
    ) -> None:
        self.path, self.runner, self.backend, self._threads = Path(path), runner, backend, threads
        self._as_written, self._is_edited = True, False
        model = files.load(self.path)
        registry.check_model(model)
        self.folder = files.data_folder(model)
        self._index(model)

    def _index(self, model: ir.Model) -> None:
        self.ir, self.graph = model, model.graph
        self.outputs = names(self.graph.outputs)
        self.values = {
            str(value.name): value
            for value in (
                *self.graph.inputs,
                *self.graph.initializers.values(),
                *(output for node in self.graph for output in node.outputs if output.name),
            )
        }
        self.fused_nodes = [n for n in self.graph.all_nodes() if n.domain == registry.DOMAIN]
        found = dict.fromkeys(self.graph.inputs)
        for node in self.graph:
            if any(value in found for value in reads(node)):
                found.update(dict.fromkeys(node.outputs))
        # The values that nodes compute from the inputs, in the order of the graph.
        self.varying = names(value for value in found if value.producer() is not None)

    def using(
        self, backend: BackendName | None, threads: int | None = None, *, as_written: bool = True
    ) -> Self:
        """The same model, run in another way."""
        other = copy.copy(self)
        other.backend, other._as_written = backend, as_written
        other._threads = self._threads if threads is None else threads
        return other

    def edited(self, model: ir.Model) -> Self:
        """A changed clone, run in the same way."""
        other = copy.copy(self)
        other._index(model)
        other._is_edited = True
        return other

    def functions_with_fused_nodes(self) -> set[ir.OperatorIdentifier]:
        """Those that hold one, or call a function that does."""

        @functools.cache
        def holds(name: ir.OperatorIdentifier) -> bool:
            function = self.ir.functions.get(name)
            nodes = () if function is None else function.all_nodes()
            return any(n.domain == registry.DOMAIN or holds(n.op_identifier()) for n in nodes)

        return set(filter(holds, self.ir.functions))

    def inline(self, wanted: Container[ir.OperatorIdentifier]) -> None:
        """Show what is in these functions. The whole model still runs from its file."""
        if any(name in wanted for name in self.ir.functions):
            inline(self.ir, lambda function: function.identifier() in wanted)
            self._index(self.ir)

    def dtypes(self) -> set[ir.DataType | None]:
        """Those that it declares, stores or casts to."""
        nodes = list(all_nodes(self.ir))
        values = (value for node in nodes for value in (*node.inputs, *node.outputs) if value)
        targets = (node.attributes.get("to") for node in nodes if node.op_type == "Cast")
        return {
            *(value.dtype for value in values),
            *(tensor.dtype for tensor in files.all_tensors(self.ir)),
            *(ir.DataType(to.value) for to in targets if to and isinstance(to.value, int)),
        }

    def run(self, feed: Arrays) -> Arrays:
        if self._is_edited:
            return self.compute(self.outputs, feed)
        with self._naming_errors():
            return self.runner.run(self.whole(), feed)

    def compute(self, wanted: Sequence[str], given: Arrays) -> Arrays:
        """Work out `wanted`, taking every other value that is `given` as it is."""
        if not wanted:
            return {}
        with self._naming_errors():
            return self.runner.run(*self.part(wanted, given))

    def whole(self) -> Program:
        # onnxruntime reads none of the text formats.
        if files.is_binary(self.path) and not files.was_mended(self.ir):
            return self._program(str(self.path))
        return self._program(files.to_proto(self.ir).SerializeToString())

    def part(self, wanted: Sequence[str], given: Arrays) -> tuple[Program, Arrays]:
        model, feed = self.extract(wanted, given)
        return self._program(model.SerializeToString()), feed

    def region(self, wanted: Sequence[str], given: Container[str]) -> Region:
        """The nodes between `wanted` and the `given` values behind them."""
        results = [self.values[name] for name in wanted]
        starts = {value for value in results if value.producer() is not None}

        def is_computed(value: ir.Value) -> bool:
            return value.graph is self.graph and (value in starts or value.name not in given)

        nodes = ancestors(results, is_computed)
        made = {value for node in nodes for value in node.outputs}
        read = [value for node in nodes for value in reads(node)] + results
        outside = names(value for value in read if value.graph is self.graph and value not in made)
        return Region(nodes, [name for name in outside if name in given])

    def extract(self, wanted: Sequence[str], given: Arrays) -> tuple[onnx.ModelProto, Arrays]:
        """That region as a model, and its inputs."""
        nodes, inputs = self.region(wanted, given)
        model = self.model_of(map(ir.serde.serialize_node, nodes))
        model.graph.input.extend(declaration(name, given[name]) for name in inputs)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
        read = {*wanted, *names(value for node in nodes for value in reads(node))}
        for name, value in self.graph.initializers.items():
            if name in read and name not in inputs and value.const_value is not None:
                tensor = model.graph.initializer.add()
                ir.serde.serialize_tensor_into(tensor, value.const_value)
                tensor.name = name
        files.restore(model)
        return model, {name: given[name] for name in inputs}

    def model_of(self, nodes: Iterable[onnx.NodeProto]) -> onnx.ModelProto:
        """A model of some nodes, with this one's opsets and functions."""
        return onnx.helper.make_model(
            onnx.GraphProto(name=self.graph.name or "part", node=nodes),
            ir_version=max(self.ir.ir_version, 4),  # before that, initializers had to be inputs
            opset_imports=[onnx.helper.make_opsetid(*x) for x in self.ir.opset_imports.items()],
            functions=[ir.serde.serialize_function(f) for f in self.ir.functions.values()],
        )

    def _program(self, model: str | bytes) -> Program:
        return Program(model, self.folder, self.backend, self._threads, self._as_written)

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            raise ModelError(f"{self.path}: {error}") from None


def declaration(name: str, array: Any) -> onnx.ValueInfoProto:
    """The array's dtype and rank."""
    dtype = ir.DataType.from_numpy(array.dtype)
    return onnx.helper.make_tensor_value_info(name, dtype, [None] * array.ndim)
