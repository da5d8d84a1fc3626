"""What an op declaration is made of, and the checks that follow from one."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import onnx_ir as ir

from companionforge_rewrite.errors import ContractError

DOMAIN = "com.companionforge"
VERSION = 1
PLUGIN_NAMESPACE = "companionforge"
PLUGIN_ATTRIBUTES = {"plugin_namespace": PLUGIN_NAMESPACE, "plugin_version": "1"}

FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
INT64 = (ir.DataType.INT64,)

# TensorRT's parser takes no wider attribute.
INT32_RANGE = range(-(2**31), 2**31)

Dim = int | str | None
Attributes = Mapping[str, Any]
Sizes = Mapping[str, int]


class TensorType(NamedTuple):
    """As much as is known of a tensor."""

    dtype: ir.DataType | None
    shape: Sequence[Dim] | None


class Extent(NamedTuple):
    """An output axis that depends on data. `most` bounds it, given the sizes of the inputs."""

    axis: str
    most: Callable[[Attributes, Sizes], int]


@dataclass(frozen=True)
class Operand:
    """An input or output. Axes of one name have one size, and all floats have one dtype."""

    name: str
    dtypes: tuple[ir.DataType, ...]
    axes: tuple[str, ...]
    doc: str
    counts: Extent | None = None
    when: str = ""  # an attribute. Where that is 0 or `none`, the node lacks this operand


def switch(name: str, doc: str) -> Attribute:
    return Attribute(name, ir.AttributeType.INT, doc, default=0, minimum=0, maximum=1)


def size_of(
    axis: str, bound: str, most: Callable[[Attributes, Sizes], int] | None = None
) -> Operand:
    """The trailing output that TensorRT needs for an extent that depends on data.

    Unless `most` is given, `bound` is a product of numbers and input axes, as in "6 times rows".
    """

    def product(_: Attributes, sizes: Sizes) -> int:
        return math.prod(int(f) if f.isdecimal() else sizes[f] for f in bound.split(" times "))

    doc = f"`{axis}`, which is at most {bound}."
    return Operand(f"{axis}_count", (ir.DataType.INT32,), (), doc, Extent(axis, most or product))


@dataclass(frozen=True)
class Attribute:
    """An attribute. One with no default is None when omitted, unless it is required."""

    name: str
    type: ir.AttributeType
    doc: str
    default: Any = None
    required: bool = False
    choices: tuple[str, ...] = ()
    length: int | None = None
    minimum: int = INT32_RANGE.start
    maximum: int = INT32_RANGE[-1]

    def parse(self, value: Any) -> Any:
        """Return `value` as plain Python data, or say what is wrong with it."""
        if self.type == ir.AttributeType.STRING:
            if not isinstance(value, str) or value not in self.choices:
                raise self._error(f"one of {', '.join(self.choices)}", value)
            return value
        if self.type == ir.AttributeType.FLOAT:
            if not isinstance(value, Real):
                raise self._error("a number", value)
            return float(value)
        if self.type == ir.AttributeType.INT:
            return self._integer(value)
        if not hasattr(value, "__len__") or self.length not in (None, len(value)):
            raise self._error(f"a list of {self.length or 'some'} integers", value)
        return tuple(self._integer(item) for item in value)

    def _integer(self, value: Any) -> int:
        if not isinstance(value, Integral) or not self.minimum <= int(value) <= self.maximum:
            raise self._error(f"integers from {self.minimum} to {self.maximum}", value)
        return int(value)

    def _error(self, wanted: str, value: Any) -> ContractError:
        return ContractError(f"attribute {self.name} takes {wanted}, not {value!r}")


@dataclass(frozen=True)
class Form:
    """A signature of an op. `checks` see the attributes and the sizes that are known."""

    name: str
    doc: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    attributes: tuple[Attribute, ...]
    checks: tuple[Callable[[Attributes, Sizes], None], ...] = ()
    derive: Callable[[Attributes, Sizes], Sizes] | None = None  # the sizes of output axes

    def parse_attributes(self, given: Attributes) -> dict[str, Any]:
        """Check a node's attributes, and return the form's own with defaults filled in."""
        known = {"form", *PLUGIN_ATTRIBUTES, *(attribute.name for attribute in self.attributes)}
        if unknown := sorted(given.keys() - known):
            raise ContractError(f"the {self.name} form has no attribute {unknown[0]!r}")
        parsed = {}
        for attribute in self.attributes:
            value = given.get(attribute.name)
            if value is None and attribute.required:
                raise ContractError(f"the {self.name} form needs the attribute {attribute.name}")
            parsed[attribute.name] = attribute.default if value is None else attribute.parse(value)
        return parsed

    def infer(self, attributes: Attributes, inputs: Sequence[TensorType]) -> list[TensorType]:
        """Check the inputs against the signature, and return the types of the outputs."""
        if len(inputs) != len(self.inputs):
            names = ", ".join(operand.name for operand in self.inputs)
            raise ContractError(f"the {self.name} form takes ({names}), not {len(inputs)} inputs")
        float_type = self._check_dtypes(inputs)
        dims = self._bind_axes(inputs)
        sizes = {axis: dim for axis, dim in dims.items() if isinstance(dim, int)}
        for check in self.checks:
            check(attributes, sizes)
        if self.derive:
            dims.update(self.derive(attributes, sizes))
        return [
            TensorType(
                float_type if operand.dtypes == FLOATS else operand.dtypes[0],
                tuple(dims.get(axis) for axis in operand.axes),
            )
            for operand in self.outputs
        ]

    def _check_dtypes(self, inputs: Sequence[TensorType]) -> ir.DataType | None:
        float_type = None
        for operand, (dtype, _) in zip(self.inputs, inputs, strict=True):
            if dtype is None:
                continue
            allowed = (float_type,) if float_type and operand.dtypes == FLOATS else operand.dtypes
            if dtype not in allowed:
                wanted = " or ".join(option.name for option in allowed)
                raise ContractError(f"{operand.name} is {dtype.name}, not {wanted}")
            if operand.dtypes == FLOATS:
                float_type = dtype
        return float_type

    def _bind_axes(self, inputs: Sequence[TensorType]) -> dict[str, Dim]:
        dims: dict[str, Dim] = {}
        owners: dict[str, str] = {}
        for operand, (_, shape) in zip(self.inputs, inputs, strict=True):
            if shape is None:
                continue
            if len(shape) != len(operand.axes):
                axes = ", ".join(operand.axes)
                raise ContractError(f"{operand.name} has rank {len(shape)}, not the shape [{axes}]")
            for axis, dim in zip(operand.axes, shape, strict=True):
                bound = dims.get(axis)
                if not isinstance(bound, int):
                    if bound is None or isinstance(dim, int):
                        dims[axis], owners[axis] = dim, operand.name
                elif isinstance(dim, int) and dim != bound:
                    raise ContractError(
                        f"{operand.name} has {dim} {axis}, but {owners[axis]} has {bound}"
                    )
        return dims


@dataclass(frozen=True)
class Op:
    """One version of one op."""

    name: str
    since_version: int
    doc: str
    forms: tuple[Form, ...]
    domain: str = DOMAIN

    def select(self, given: Attributes) -> tuple[Form, dict[str, Any]]:
        """A node's form with just the operands that it has, and its attributes with defaults."""
        form = self.form(given.get("form"))
        attributes = form.parse_attributes(given)
        inputs, outputs = (
            tuple(o for o in operands if not o.when or attributes[o.when] not in (0, "none"))
            for operands in (form.inputs, form.outputs)
        )
        return replace(form, inputs=inputs, outputs=outputs), attributes

    def form(self, name: object) -> Form:
        for form in self.forms:
            if form.name == name:
                return form
        names = ", ".join(form.name for form in self.forms)
        raise ContractError(f"attribute form takes one of {names}, not {name!r}")
