"""Types, attributes and tensors as text. Unequal things never get equal text.

Snapshots store this text, so it may not change: a new spelling needs a new snapshot version.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from companionforge_rewrite.diffing.outline import STANDARD_DOMAIN
from companionforge_rewrite.diffing.tensors import bits_of
from companionforge_rewrite.files import SparseTensor, blocks, map_of
from companionforge_rewrite.limits import MAX_DENSIFIED

MAX_LISTED_VALUES = 8
MAX_ATTRIBUTE_LENGTH = 400
NO_DEFAULT = "no default"  # of a function's attribute

_WORD = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*")
_TENSOR = re.compile(
    r"(?P<type>(?P<dtype>[a-z0-9]+)\[(?P<shape>[0-9]+(?:,[0-9]+)*)?\])"
    r"(?: sha256:[0-9a-f]{32}|(?P<values>(?: [-+.0-9aefin]+)*))"
)


def digest(chunks: Iterable[bytes]) -> str:
    sha = hashlib.sha256()
    for chunk in chunks:
        sha.update(chunk)
    return f"sha256:{sha.hexdigest()[:32]}"


def _quoted(text: str | bytes) -> str:
    data = text.encode() if isinstance(text, str) else text
    escaped = data.replace(b"\\", b"\\\\").replace(b"'", b"\\'")
    return f"'{escaped.decode(errors='backslashreplace')}'"


def _word(text: str) -> str:
    return text if _WORD.fullmatch(text) else _quoted(text)


def domain_text(domain: str) -> str:
    return _word(domain or STANDARD_DOMAIN)


def op_text(domain: str, name: str, overload: str) -> str:
    prefix = "" if domain in ("", STANDARD_DOMAIN) else f"{_word(domain)}::"
    return prefix + _word(name) + (f":{_word(overload)}" if overload else "")


def type_text(kind: ir.TypeProtocol | None, shape: ir.Shape | None, *, names: bool = True) -> str:
    """As `float[n,3,?]`. With no brackets, the rank is unknown."""
    if kind is not None and (entries := map_of(kind)):
        keys, values = entries
        return f"map({keys.name.lower()},{type_text(values.type, values.shape, names=names)})"
    if kind is not None and not isinstance(kind.elem_type, ir.DataType):
        container = type(kind).__name__.removesuffix("Type").lower()
        return f"{container}({type_text(kind.elem_type, shape, names=names)})"
    text = "?" if kind is None or kind.dtype is None else kind.dtype.name.lower()
    if shape is not None:
        dims = (
            str(dim) if isinstance(dim, int) else _word(dim.value) if names and dim.value else "?"
            for dim in shape
        )
        text += f"[{','.join(dims)}]"
    return f"sparse({text})" if isinstance(kind, ir.SparseTensorType) else text


def _float32_text(number: float) -> str:
    """The fewest digits that tell it from any other float32."""
    return repr(float(np.format_float_scientific(np.float32(number))))


def tensor_text(tensor: ir.TensorProtocol) -> str:
    """As `int64[2] -1 16`, or as `float[8,3] sha256:...` if the values are many or not numbers."""
    head = f"{tensor.dtype.name.lower()}[{','.join(map(str, tensor.shape.numpy()))}]"
    if isinstance(tensor, SparseTensor) and tensor.size > MAX_DENSIFIED:
        return f"{head} {digest(f'{tensor_text(half)};'.encode() for half in tensor.halves())}"
    if tensor.size <= MAX_LISTED_VALUES and (words := _words(tensor)) is not None:
        return " ".join([head, *words])
    return f"{head} {digest(_bytes_of(tensor))}"


def _words(tensor: ir.TensorProtocol) -> list[str] | None:
    if tensor.dtype == ir.DataType.STRING or tensor.dtype.name.startswith("COMPLEX"):
        return None
    values = next(blocks(tensor), np.empty(0))
    if not tensor.dtype.is_floating_point():
        return [str(int(value)) for value in values.tolist()]
    spell = repr if tensor.dtype == ir.DataType.DOUBLE else _float32_text
    with np.errstate(invalid="ignore"):
        words = [spell(value) for value in values.astype(np.float64).tolist()]
    if "nan" in words and _parse(words, tensor.dtype).tobytes() != values.tobytes():
        return None  # a NaN with bits of its own
    return words


def _bytes_of(tensor: ir.TensorProtocol) -> Iterator[bytes]:
    for block in blocks(tensor):
        if tensor.dtype == ir.DataType.STRING:
            yield from (len(item).to_bytes(8, "little") + item for item in block.tolist())
        else:
            yield bits_of(block, tensor.dtype).tobytes()


def _parse(words: list[str], dtype: ir.DataType) -> np.ndarray:
    number = float if dtype.is_floating_point() else int
    with np.errstate(all="ignore"):
        return np.array([number(word) for word in words], dtype.numpy())


def tensor_from(text: str) -> ir.TensorProtocol | None:
    """The tensor whose values `text` lists, or None for a hash. Raises ValueError on nonsense."""
    match = _TENSOR.fullmatch(text)
    if match is None:
        raise ValueError(text)
    if match["values"] is None:
        return None
    try:
        dtype = ir.DataType[match["dtype"].upper()]
        values = _parse(match["values"].split(), dtype).reshape(shape_in(text))
        return ir.Tensor(values, dtype)
    except (KeyError, TypeError, OverflowError) as error:
        raise ValueError(text) from error


def type_in(tensor: str) -> str:
    return tensor.partition(" ")[0]


def shape_in(tensor: str) -> list[int]:
    return [int(dim) for dim in type_in(tensor).partition("[")[2][:-1].split(",") if dim]


def attribute_text(attribute: ir.Attr) -> str:
    if attribute.is_ref():
        return f"@{_word(attribute.ref_attr_name or '')}"
    if attribute.value is None:
        return NO_DEFAULT
    kind = attribute.type.name
    if not kind.endswith("S"):
        text = _item_text(kind, attribute.value)
    elif attribute.value:
        text = f"[{','.join(_item_text(kind[:-1], item) for item in attribute.value)}]"
    else:
        text = f"no {kind.lower()}"
    return (
        text if len(text) <= MAX_ATTRIBUTE_LENGTH else f"{kind.lower()} {digest([text.encode()])}"
    )


def _item_text(kind: str, item: Any) -> str:
    match kind:
        case "INT":
            return str(int(item))
        case "FLOAT":
            return _float32_text(item)
        case "STRING":
            return _quoted(item)
        case "TENSOR":
            return tensor_text(item)
        case "TYPE_PROTO":
            return f"type {type_text(item.type, item.shape)}"
        case "GRAPH":
            return "graph"  # its nodes are in the outline
    raise ValueError(f"an attribute of type {kind} cannot be compared")
