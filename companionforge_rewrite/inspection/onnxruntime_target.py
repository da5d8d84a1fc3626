"""Asking the installed onnxruntime, by opening a model of one node for each kind of node.

Its table of kernels alone would not do. It also expands ops into their function bodies, runs
float16 through casts, and has kernels that refuse some attributes.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
from onnxruntime.capi import _pybind_state as state

from companionforge_rewrite import files, registry
from companionforge_rewrite.analysis.operators.inferred import standalone
from companionforge_rewrite.graphs import subgraphs
from companionforge_rewrite.inspection.findings import Finding, Support, count_plugins
from companionforge_rewrite.inspection.survey import Survey, is_standard

PROVIDER = "CPUExecutionProvider"
PROBE_IR_VERSION = 10
_KERNELS = "create_session or register_kernels"


def check(survey: Survey) -> Support:
    prober = _Prober(survey.opsets)
    unsupported = [Finding.of(None, reason) for reason in prober.version_faults(survey.model)]
    doubts, plugins = [], []
    for node in _in_turn(survey.graph):
        if node.domain == registry.DOMAIN:
            op = registry.lookup(node.domain, node.op_type, survey.opsets[node.domain])
            plugins.append((op.name, op.domain, str(op.since_version), _KERNELS))
        elif node.domain in prober.refused or is_standard(node, "Constant"):
            continue
        elif not prober.has_op(node):
            unsupported.append(Finding.of(node, prober.absence(node)))
        elif any(True for _ in subgraphs(node)):
            continue  # control flow takes any type, and its nodes have had their own turn
        elif not all(value.type for value in node.inputs if value):
            doubts.append(Finding.of(node, "not checked, as the type of an input is unknown"))
        elif reason := prober.refusal(node):
            # The whole model may tell its inference more than one node does.
            is_sure = "ShapeInferenceError" not in reason or _has_sizes(node)
            (unsupported if is_sure else doubts).append(Finding.of(node, reason))
    found = (tuple(unsupported), tuple(doubts), count_plugins(plugins))
    return Support("onnxruntime", onnxruntime.__version__, *found)


def _in_turn(graph: ir.Graph) -> Iterator[ir.Node]:
    """The nodes at any depth. Types that the probes have found pass into and out of bodies."""
    for node in graph:
        for body in subgraphs(node):
            if is_standard(node, "Loop"):
                _pass_types(node.inputs[2:], body.inputs[2:])
            yield from _in_turn(body)
            if is_standard(node, "If", "Loop", "Scan"):
                _pass_types(body.outputs[node.op_type == "Loop" :], node.outputs)
        yield node


def _pass_types(sources: Sequence[ir.Value | None], values: Sequence[ir.Value]) -> None:
    for source, value in zip(sources, values, strict=False):
        if source and not value.type:
            value.type = source.type


def _has_sizes(node: ir.Node) -> bool:
    return all(v.shape is not None and v.shape.is_static() for v in node.inputs if v)


class _Prober:
    def __init__(self, opsets: Mapping[str, int]) -> None:
        self.opsets = opsets
        self.refused: set[str] = set()  # the domains whose version is too new
        self._options = onnxruntime.SessionOptions()
        self._options.intra_op_num_threads = 1
        self._options.log_severity_level = 4
        self._options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._answers: dict[object, str | list[str]] = {}
        self._since: dict[tuple[str, str], int] = {}
        for schema in state.get_all_operator_schema():
            key = (schema.domain, schema.name)
            self._since[key] = min(schema.since_version, self._since.get(key, schema.since_version))

    def has_op(self, node: ir.Node) -> bool:
        since = self._since.get((node.domain, node.op_type))
        return since is not None and since <= self.opsets.get(node.domain, 0)

    def absence(self, node: ir.Node) -> str:
        if node.domain not in self.opsets:
            return "the model does not import its domain"
        if since := self._since.get((node.domain, node.op_type)):
            return f"it needs opset {since}, and the model has {self.opsets[node.domain]}"
        return "there is no such op" + ", unless a custom op library adds it" * bool(node.domain)

    def version_faults(self, model: ir.Model) -> Iterator[str]:
        if reason := self._refusal_of_versions(model.ir_version, {}):
            yield reason
        for domain, version in self.opsets.items():
            if reason := self._refusal_of_versions(PROBE_IR_VERSION, {domain: version}):
                self.refused.add(domain)
                newest = re.search(r"till opset (\d+)", reason)
                cause = f"the newest that it takes is {newest[1]}" if newest else reason
                yield f"the model has opset {version} of {domain or 'ai.onnx'}: {cause}"

    def _refusal_of_versions(self, ir_version: int, opsets: Mapping[str, int]) -> str | None:
        value = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [])
        graph = onnx.helper.make_graph([], "probe", [value], [value])
        answer = self._open(graph, ir_version, {"": 13, **opsets})
        return answer if isinstance(answer, str) else None

    def refusal(self, node: ir.Node) -> str | None:
        """Why it cannot run a node. If it can, outputs of unknown type take the types it gives."""
        proto = standalone(node)
        for slot, value in enumerate(node.outputs):
            if not value.name:
                proto.output[slot] = ""
        # Most nodes pass on their ranks alone, which many share. Some expansions need sizes.
        answer = self._ask(node, proto, sized=False)
        if isinstance(answer, str):
            answer = self._ask(node, proto, sized=True)
        if isinstance(answer, str):
            return answer
        for value, name in zip((v for v in node.outputs if v.name), answer, strict=True):
            value.type = value.type or _parse_type(name)
        return None

    def _ask(self, node: ir.Node, proto: onnx.NodeProto, *, sized: bool) -> str | list[str]:
        given = {name: value for name, value in zip(proto.input, node.inputs, strict=True) if value}
        shapes = [
            None
            if value.shape is None
            else tuple(dim if sized and isinstance(dim, int) else None for dim in value.shape)
            for value in given.values()
        ]
        key = (proto.SerializeToString(), *(str(value.type) for value in given.values()), *shapes)
        if key not in self._answers:
            inputs = [
                ir.serde.serialize_value(ir.val(name, type=value.type, shape=shape))
                for (name, value), shape in zip(given.items(), shapes, strict=True)
            ]
            self._answers[key] = self._open_node(node, proto, inputs)
        return self._answers[key]

    def _open_node(
        self, node: ir.Node, proto: onnx.NodeProto, inputs: list[onnx.ValueInfoProto]
    ) -> str | list[str]:
        outputs = [onnx.ValueInfoProto(name=name) for name in proto.output if name]
        graph = onnx.helper.make_graph([proto], "probe", inputs, outputs)
        opsets = {d: version for d, version in self.opsets.items() if d not in self.refused}
        answer = self._open(graph, PROBE_IR_VERSION, opsets)
        if isinstance(answer, str) and (
            missing := re.search(r"find (?:an implementation|kernel) for (\w+)\((\d+)\)", answer)
        ):
            return _no_kernel(node, missing[1], int(missing[2]))
        return answer

    def _open(
        self, graph: onnx.GraphProto, ir_version: int, opsets: Mapping[str, int]
    ) -> str | list[str]:
        """The types of the outputs, or else onnxruntime's error without its place in the source."""
        imports = [onnx.helper.make_opsetid(*pair) for pair in opsets.items()]
        model = onnx.helper.make_model(graph, ir_version=ir_version, opset_imports=imports)
        files.restore(model)
        try:
            session = onnxruntime.InferenceSession(
                model.SerializeToString(), self._options, [PROVIDER], enable_fallback=False
            )
        except Exception as error:  # its errors have no base class of their own
            return _plain(str(error))
        return [output.type for output in session.get_outputs()]


def _plain(message: str) -> str:
    message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(message.split()))
    return re.sub(
        r"^.*\.(?:cc|h):\d+ .*?\)(?: const)?(?: \[with .*?\])? (?=[^(]|\(\w+ )", "", message
    )


def _no_kernel(node: ir.Node, op_type: str, version: int) -> str:
    given, made = (
        ", ".join(dict.fromkeys(v.dtype.name.lower() for v in values if v and v.dtype))
        for values in (node.inputs, node.outputs)
    )
    if op_type != node.op_type:
        return f"it expands to {op_type}, which has no kernel for {given}"
    kernels = [k for k in _kernels().get((node.domain, op_type), ()) if _serves(k, version)]
    if not kernels:
        return f"no kernel for version {version} of the op"
    reason = f"no kernel for {given}" + f" to {made}" * (made not in given)
    if any(kernel.type_constraints.keys() != {"T"} for kernel in kernels):
        return reason
    offered = {name for kernel in kernels for name in kernel.type_constraints["T"]}
    return re.sub(r"tensor\((\w+)\)", r"\1", f"{reason}: it takes {', '.join(sorted(offered))}")


@functools.cache
def _kernels() -> dict[tuple[str, str], list[Any]]:
    found: dict[tuple[str, str], list[Any]] = {}
    for kernel in state.get_all_opkernel_def():
        if kernel.provider == PROVIDER:
            found.setdefault((kernel.domain, kernel.op_name), []).append(kernel)
    return found


def _serves(kernel: Any, version: int) -> bool:
    """A kernel with no last version is for its first alone."""
    first, last = kernel.version_range
    return bool(first == version or first < version <= last < registry.INT32_RANGE[-1])


def _parse_type(name: str) -> ir.TypeProtocol | None:
    """A type as onnxruntime writes it, such as `seq(tensor(float))`."""
    kind, _, inner = name.removesuffix(")").partition("(")
    if kind == "tensor":
        dtype = ir.DataType.__members__.get(inner.upper())
        return ir.TensorType(dtype) if dtype else None
    if kind not in ("seq", "optional") or (element := _parse_type(inner)) is None:
        return None
    return ir.SequenceType(element) if kind == "seq" else ir.OptionalType(element)
