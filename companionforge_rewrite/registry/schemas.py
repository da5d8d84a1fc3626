"""The declarations as ONNX schemas, for onnx's own checker and shape inference."""

import atexit
import functools
from collections.abc import Iterable, Sequence

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema
from onnx.shape_inference import InferenceContext, InferenceError

from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.registry.spec import (
    FLOATS,
    INTEGERS,
    PLUGIN_ATTRIBUTES,
    Op,
    Operand,
    TensorType,
)


def register_schemas(ops: Iterable[Op]) -> None:
    for op in ops:
        onnx.defs.register_schema(_schema(op))
        # onnx's registry outlives the interpreter, and must not hold Python functions by then.
        atexit.register(onnx.defs.deregister_schema, op.name, op.since_version, op.domain)


def _schema(op: Op) -> OpSchema:
    declared = {attribute.name: attribute for form in op.forms for attribute in form.attributes}
    strings = {"form": "Selects the signature."} | dict.fromkeys(
        PLUGIN_ATTRIBUTES, "How TensorRT finds a plugin."
    )
    takes_features = op.forms[0].inputs[0].dtypes == FLOATS
    schema = OpSchema(
        op.name,
        op.domain,
        op.since_version,
        op.doc,
        inputs=_parameters([form.inputs for form in op.forms]),
        outputs=_parameters([form.outputs for form in op.forms]),
        type_constraints=[
            *([("T", _type_names(FLOATS), "The features' type.")] if takes_features else []),
            ("I", _type_names((*INTEGERS, *FLOATS)), "An index type, or T."),
        ],
        attributes=[
            *(OpSchema.Attribute(n, OpSchema.AttrType.STRING, doc) for n, doc in strings.items()),
            *(
                OpSchema.Attribute(
                    name, getattr(OpSchema.AttrType, a.type.name), a.doc, required=False
                )
                for name, a in declared.items()
            ),
        ],
    )
    schema.set_type_and_shape_inference_function(functools.partial(_infer, op, ["form", *declared]))
    return schema


def _type_names(dtypes: Iterable[ir.DataType]) -> list[str]:
    return [f"tensor({dtype.name.lower()})" for dtype in dtypes]


def _parameters(signatures: Sequence[Sequence[Operand]]) -> list[OpSchema.FormalParameter]:
    """The floats, which all forms start with, then one variadic parameter for the rest."""
    shared = [o for o in signatures[0] if o.dtypes == FLOATS and not o.when]
    parameters = [OpSchema.FormalParameter(operand.name, "T", operand.doc) for operand in shared]
    if any(len(signature) > len(shared) for signature in signatures):
        parameters.append(
            OpSchema.FormalParameter(
                "indices",
                "I",
                "As the form says.",
                param_option=OpSchema.FormalParameterOption.Variadic,
                is_homogeneous=False,
                min_arity=min(sum(not o.when for o in each) for each in signatures) - len(shared),
            )
        )
    return parameters


def _infer(op: Op, names: Sequence[str], context: InferenceContext) -> None:
    protos = (context.get_attribute(name) for name in names)
    given = {p.name: ir.serde.deserialize_attribute(p).value for p in protos if p is not None}
    inputs = [_tensor_type(context.get_input_type(i)) for i in range(context.get_num_inputs())]
    try:
        form, attributes = op.select(given)
        outputs = form.infer(attributes, inputs)
    except ContractError as error:
        raise InferenceError(str(error)) from None
    for index, (dtype, shape) in enumerate(outputs):
        if dtype is not None:
            context.set_output_type(index, onnx.helper.make_tensor_type_proto(dtype, shape))


def _tensor_type(proto: onnx.TypeProto | None) -> TensorType:
    if proto is None or not proto.tensor_type.elem_type:
        return TensorType(None, None)
    tensor = proto.tensor_type
    dims = [
        d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in tensor.shape.dim
    ]
    return TensorType(ir.DataType(tensor.elem_type), dims if tensor.HasField("shape") else None)
