"""What TensorRT's ONNX parser takes, by its operator table for 10.15 and its source for 10.1.

The table leaves out dtypes that the source accepts, such as bool for NonZero, so a dtype counts
against an op only where the source refuses it.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from companionforge_rewrite import registry
from companionforge_rewrite.inspection.findings import Finding, Support, count_plugins
from companionforge_rewrite.inspection.ranges import Range, Ranges
from companionforge_rewrite.inspection.survey import Survey

VERSION = "10.15"
OPSETS = range(9, 25)
TOP_K_LIMIT = 3840


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# It has the other standard ops of those opsets.
_LACKING = _words(
    """AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im
    Compress ConcatFromSequence ConvInteger DFT Det DynamicQuantizeLinear ImageDecoder MatMulInteger
    MaxRoiPool MaxUnpool MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional
    OptionalGetElement OptionalHasElement QLinearConv QLinearMatMul RegexFullMatch SequenceAt
    SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap
    SoftmaxCrossEntropyLoss SplitToSequence StringConcat StringNormalizer StringSplit Swish
    TfIdfVectorizer Unique"""
)
_NOT_STANDARD = _words(
    """ImageScaler ParametricSoftplus ScaledTanh TRT_FP8QuantizeLinear TRT_FP8DequantizeLinear
    TRT_INT4QuantizeLinear TRT_INT4DequantizeLinear"""
)
_PLAIN_TYPES = _words("FLOAT FLOAT16 BFLOAT16 DOUBLE INT32 INT64 BOOL")
_NARROW_TYPES = _words("INT8 INT4 UINT8 FLOAT8E4M3FN FLOAT4E2M1 FLOAT8E8M0")
_TAKE_UINT8 = _words("Cast CastLike Constant Identity Shape Size")
_NO_INTEGERS = _words("Erf Gemm Hardmax MatMul PRelu")
_NO_BOOL = _words("DepthToSpace GridSample Resize SpaceToDepth Upsample")
_PLUGIN_INPUTS = (_PLAIN_TYPES | _NARROW_TYPES) - {"BOOL", "UINT8"}
_PLUGIN_TENSORS = _words("FLOAT FLOAT16 BFLOAT16 DOUBLE INT8 INT16 INT32 STRING")

_REDUCTIONS = [
    f"Reduce{kind}" for kind in _words("L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare")
]
_CONSTANT_INPUTS = {
    **{op: {1: "axes"} for op in (*_REDUCTIONS, "Squeeze", "Unsqueeze")},
    "CumSum": {1: "axis"},
    "Dropout": {2: "training_mode"},
    "OneHot": {1: "depth"},
    "STFT": {1: "frame_step", 2: "window"},
}
# The values that an attribute may have, where it is given.
_CHOICES: dict[str, dict[str, tuple[object, ...]]] = {
    "Attention": {"qk_matmul_output_mode": (0,), "softcap": (0,)},
    "BatchNormalization": {"training_mode": (0,)},
    "Constant": {"sparse_value": (), "value_string": (), "value_strings": ()},
    "LSTM": {"input_forget": (0,), "layout": (0,)},
    "LpNormalization": {"p": (1, 2)},
    "LpPool": {"p": (1, 2)},
    "Resize": {
        "antialias": (0,),
        "keep_aspect_ratio_policy": ("stretch",),
        "coordinate_transformation_mode": (
            "align_corners",
            "asymmetric",
            "half_pixel",
            "pytorch_half_pixel",
            "tf_half_pixel_for_nn",
        ),
    },
    "ScatterND": {"reduction": ("none",)},
    "TensorScatter": {"axis": (-2, 2)},
    "TopK": {"sorted": (1,)},
}
_MOST_INPUTS = {"Attention": 4}
_ONE_OUTPUT = _words("Attention LayerNormalization MaxPool")
_RANKS = {"Attention": (4,), "DeformConv": (3, 4), "GridSample": (4,), "TensorScatter": (4,)}
_OWN_PLUGINS = {"DeformConv": "ModulatedDeformConv2d", "RoiAlign": "ROIAlign_TRT"}


def check(survey: Survey, ranges: Ranges) -> Support:
    unsupported = [Finding.of(None, reason) for reason in _model_faults(survey)]
    doubts, plugins = [], []
    for node in survey.nodes:
        if node.op_type in _LACKING or not (node.domain or _is_built_in(node.op_type)):
            faults = ["there is no such op"]
        elif _is_built_in(node.op_type):
            faults = [*_dtype_faults(node), *_op_faults(survey, node)]
            if node.domain and not node.op_type.startswith("TRT_"):
                doubts.append(Finding.of(node, "it is read as the standard op of that name"))
            if node.op_type == "TopK" and (k := _top_k(node, ranges)).high >= TOP_K_LIMIT:
                limit = f"K must be below {TOP_K_LIMIT}"
                if k.low >= TOP_K_LIMIT:
                    faults.append(f"{limit}, and is {'at least ' * (k.low < k.high)}{k.low}")
                else:
                    reach = "is not known" if math.isinf(k.high) else f"may reach {k.high}"
                    doubts.append(Finding.of(node, f"{limit}, and {reach}"))
            if name := _own_plugin(node):
                plugins.append((name, "", "", "TensorRT's plugin library"))
        else:
            faults = list(_plugin_faults(node))
            is_ours = node.domain == registry.DOMAIN
            plugins.append(
                (
                    node.op_type,
                    node.attributes.get_string("plugin_namespace") or "",
                    node.attributes.get_string("plugin_version") or "1",
                    "not part of this toolkit" if is_ours else "the model's author",
                )
            )
        unsupported += [Finding.of(node, reason) for reason in faults]
    return Support("tensorrt", VERSION, tuple(unsupported), tuple(doubts), count_plugins(plugins))


def _is_built_in(op_type: str) -> bool:
    """The parser goes by the name of an op, whatever its domain."""
    return op_type in _NOT_STANDARD or onnx.defs.has(op_type, OPSETS[-1], "")


def _model_faults(survey: Survey) -> Iterator[str]:
    if (opset := survey.opsets.get("", OPSETS[0])) not in OPSETS:
        yield f"the model has opset {opset}, outside {OPSETS[0]} to {OPSETS[-1]}"
    functions = survey.original.functions.values()
    for name, count in Counter(function.name for function in functions).items():
        if count > 1:
            yield f"{count} functions are named {name!r}, and it tells them apart by name alone"
        if _is_built_in(name):
            yield f"the function {name!r} would be read as the standard op of that name"


def _dtypes(*values: ir.Value | None) -> set[str]:
    return {value.dtype.name for value in values if value and value.dtype}


def _dtype_faults(node: ir.Node) -> Iterator[str]:
    dtypes = _dtypes(*node.inputs, *node.outputs)
    for name in sorted(dtypes - _PLAIN_TYPES - _NARROW_TYPES):
        yield f"there is no {name.lower()} type"
    refused = set() if node.op_type in _TAKE_UINT8 or "Quant" in node.op_type else {"UINT8"}
    refused |= {"INT32", "INT64"} if node.op_type in _NO_INTEGERS else set()
    refused |= {"BOOL"} if node.op_type in _NO_BOOL else set()
    for name in sorted(dtypes & refused):
        yield f"the op does not take {name.lower()}"


def _op_faults(survey: Survey, node: ir.Node) -> Iterator[str]:
    op, attributes = node.op_type, node.attributes
    for name, choices in _CHOICES.get(op, {}).items():
        if name in attributes and (value := attributes[name].value) not in choices:
            yield f"{name}={value!r} is not supported" if choices else f"{name} is not supported"
    for slot, name in _CONSTANT_INPUTS.get(op, {}).items():
        given = node.inputs[slot] if slot < len(node.inputs) else None
        if given and given not in survey.constants and not survey.facts.is_static(given):
            yield f"{name} must be a constant"
    if any(node.inputs[_MOST_INPUTS.get(op, len(node.inputs)) :]):
        yield f"only the first {_MOST_INPUTS[op]} inputs are supported"
    if op in _ONE_OUTPUT and any(value.name for value in node.outputs[1:]):
        yield "only the first output is supported"
    if op in _RANKS:
        for value in node.inputs[: 4 if op == "Attention" else 1]:
            if value and value.shape is not None and len(value.shape) not in _RANKS[op]:
                yield f"an input of rank {len(value.shape)} is not supported"
                break
    if op.endswith("Pool") and set(attributes.get_ints("dilations") or ()) - {1}:
        yield "dilations are not supported"
    if op == "Einsum" and re.search("[A-Z]", attributes.get_string("equation") or ""):
        yield "the equation may not have capital letters"
    if op in ("QuantizeLinear", "DequantizeLinear") and (points := node.inputs[2:]):
        zero_point = survey.facts.constant(points[0]) if points[0] else None
        if zero_point is not None and zero_point.astype(float).any():
            yield "the zero point must be 0"


def _top_k(node: ir.Node, ranges: Ranges) -> Range:
    if len(node.inputs) > 1 and node.inputs[1]:
        return ranges.element(node.inputs[1])
    return Range.exactly(node.attributes.get_int("k") or 0)


def _own_plugin(node: ir.Node) -> str | None:
    """The plugin of TensorRT's own that the parser makes of a standard op."""
    if node.op_type == "ScatterElements":
        return None if node.attributes.get_string("reduction", "none") == "none" else node.op_type
    return _OWN_PLUGINS.get(node.op_type)


def _plugin_faults(node: ir.Node) -> Iterator[str]:
    for name in sorted(_dtypes(*node.inputs) - _PLUGIN_INPUTS):
        yield f"a plugin takes no {name.lower()} input"
    for name, attribute in node.attributes.items():
        match attribute.type:
            case ir.AttributeType.INT | ir.AttributeType.INTS:
                numbers = attribute.value if attribute.type.name == "INTS" else [attribute.value]
                if not all(number in registry.INT32_RANGE for number in numbers):
                    yield f"the attribute {name} does not fit int32, as a plugin's must"
            case ir.AttributeType.TENSOR if attribute.value.dtype.name not in _PLUGIN_TENSORS:
                yield f"a plugin takes no {attribute.value.dtype.name.lower()} tensor, as {name} is"
            case ir.AttributeType.GRAPH | ir.AttributeType.GRAPHS:
                yield f"a plugin takes no graph, as {name} is"
