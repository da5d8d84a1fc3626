"""Asking the installed onnxruntime, by opening a model of one node for each kind of node.

Its table of kernels alone would not do. It also expands ops into their function bodies, runs
float16 through casts, and has kernels that refuse some attributes.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

import onnx
import onnx_ir as ir
import onnxruntime
from onnxruntime.capi import _pybind_state as state

from companionforge_rewrite import registry
from companionforge_rewrite.analysis.operators.inferred import standalone
from companionforge_rewrite.graphs import subgraphs
from companionforge_rewrite.inspection.findings import Finding, Support, count_plugins
from companionforge_rewrite.inspection.survey import Survey, is_standard

PROVIDER = "CPUExecutionProvider"
PROBE_IR_VERSION = 10
_OUR_KERNELS = "create_session or register_kernels"


def check(survey: Survey) -> Support:
    unsupported, doubts, plugins = [], [], []
    prober = _Prober(survey.opsets)
    if reason := prober.refusal_of_versions(survey.model.ir_version, {}):
        unsupported.append(Finding.of(None, reason))
    for domain, version in survey.opsets.items():
        if reason := prober.refusal_of_versions(PROBE_IR_VERSION, {domain: version}):
            unsupported.append(Finding.of(None, reason))
            prober.refused.add(domain)
    for node in survey.nodes:
        if node.domain == registry.DOMAIN:
            plugins.append(
                (node.op_type, node.domain, str(prober.opsets[node.domain]), _OUR_KERNELS)
            )
        elif node.domain in prober.refused or is_standard(node, "Constant"):
            continue
        elif not prober.has_op(node):
            unsupported.append(Finding.of(node, prober.absence(node)))
        elif any(True for _ in subgraphs(node)):
            continue  # control flow takes any type, and its nodes have their own turn
        elif untyped := [value.name for value in node.inputs if value and not value.type]:
            doubts.append(
                Finding.of(node, f"not checked, as the type of {untyped[0]!r} is unknown")
            )
        elif reason := prober.refusal(node):
            unsupported.append(Finding.of(node, reason))
    version = onnxruntime.__version__
    return Support(
        "onnxruntime", version, tuple(unsupported), tuple(doubts), count_plugins(plugins)
    )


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

    def refusal_of_versions(self, ir_version: int, opsets: Mapping[str, int]) -> str | None:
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
        types = [(value.type, value.shape) if value else None for value in node.inputs]
        ranks = [t and (str(t[0]), None if t[1] is None else len(t[1])) for t in types]
        key = (proto.SerializeToString(), *ranks)
        if key not in self._answers:
            self._answers[key] = self._ask(node, proto)
        if isinstance(answer := self._answers[key], str):
            return answer
        for value, name in zip((v for v in node.outputs if v.name), answer, strict=True):
            value.type = value.type or _parse_type(name)
        return None

    def _ask(self, node: ir.Node, proto: onnx.NodeProto) -> str | list[str]:
        inputs = [
            ir.serde.serialize_value(
                ir.Value(name=name, type=v.type, shape=v.shape and ir.Shape([None] * len(v.shape)))
            )
            for name, v in zip(proto.input, node.inputs, strict=True)
            if v
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in proto.output if name]
        graph = onnx.helper.make_graph([proto], "probe", inputs, outputs)
        opsets = {d: version for d, version in self.opsets.items() if d not in self.refused}
        answer = self._open(graph, PROBE_IR_VERSION, opsets)
        if isinstance(answer, str) and (
            missing := re.search(r"find an implementation for (\w+)\((\d+)\)", answer)
        ):
            return _no_kernel(node, missing[1], int(missing[2]))
        return answer

    def _open(
        self, graph: onnx.GraphProto, ir_version: int, opsets: Mapping[str, int]
    ) -> str | list[str]:
        """The types of the outputs, or else onnxruntime's error without its place in the source."""
        imports = [onnx.helper.make_opsetid(*pair) for pair in opsets.items()]
        model = onnx.helper.make_model(graph, ir_version=ir_version, opset_imports=imports)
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
    dtypes = ", ".join(dict.fromkeys(_name(value) for value in node.inputs if value))
    if op_type != node.op_type:
        return f"for {dtypes} it expands to a {op_type} that has no kernel"
    kernels = [
        kernel
        for kernel in state.get_all_opkernel_def()
        if (kernel.provider, kernel.domain, kernel.op_name) == (PROVIDER, node.domain, op_type)
    ]
    current = [k for k in kernels if k.version_range[0] <= version <= k.version_range[1]]
    if not current:
        return f"no kernel for version {version} of the op"
    offered: dict[str, set[str]] = {}
    for kernel in current:
        for parameter, names in kernel.type_constraints.items():
            offered.setdefault(parameter, set()).update(map(_bare, names))
    choices = (f"{name}: {', '.join(sorted(each))}" for name, each in sorted(offered.items()))
    return f"no kernel for {dtypes} ({'; '.join(choices)})"


def _name(value: ir.Value) -> str:
    return value.dtype.name.lower() if value.dtype else "?"


def _bare(type_name: str) -> str:
    return re.sub(r"tensor\((\w+)\)", r"\1", type_name)


def _parse_type(name: str) -> ir.TypeProtocol | None:
    """A type as onnxruntime writes it, such as `seq(tensor(float))`."""
    kind, _, inner = name.removesuffix(")").partition("(")
    if kind == "tensor":
        dtype = ir.DataType.__members__.get(inner.upper())
        return ir.TensorType(dtype) if dtype else None
    if kind not in ("seq", "optional") or (element := _parse_type(inner)) is None:
        return None
    return ir.SequenceType(element) if kind == "seq" else ir.OptionalType(element)
