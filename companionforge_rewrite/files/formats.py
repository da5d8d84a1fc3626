"""ONNX's binary and text formats, and the files that are mistaken for them."""

from __future__ import annotations

import codecs
import re
import warnings
from pathlib import Path

import onnx
import onnx_ir as ir

from companionforge_rewrite import limits
from companionforge_rewrite.errors import ModelError
from companionforge_rewrite.files.converting import from_proto, to_proto
from companionforge_rewrite.files.tensors import in_memory, replace_tensors

_HEAD_BYTES = 256
_MAX_FILE_BYTES = 2**31
_LFS_POINTER = b"version https://git-lfs"
_CHECKPOINT = "a PyTorch checkpoint, not an ONNX model: export it first"
_IMPOSTORS = {
    _LFS_POINTER: "a Git LFS pointer, not the model itself: run `git lfs pull`",
    rb"PK\x03\x04.*\.pkl": _CHECKPOINT,
    rb"PK\x03\x04": "a zip archive, not an ONNX model",
    rb"\x80[\x02-\x05]": f"a pickle or {_CHECKPOINT}",
    rb'.{4}\0{4}\{"': "a safetensors checkpoint, not an ONNX model: export it first",
    rb".{4}ORTM": "in onnxruntime's own format, not ONNX",
    rb"(?i)\s*<(!doctype html|html)": "a web page, not an ONNX model: download it again",
}


def _format_of(path: Path) -> str:
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix) or "protobuf"


def is_binary(path: Path) -> bool:
    return _format_of(path) == "protobuf"


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER


def read(path: Path) -> onnx.ModelProto:
    """Parse a model in the format that its extension names."""
    with path.open("rb") as file:
        head = file.peek(_HEAD_BYTES)[:_HEAD_BYTES]
        for signature, what in _IMPOSTORS.items():
            if re.match(signature, head, re.DOTALL):
                raise ModelError(f"it is {what}")
        if not head:
            raise ModelError("it is empty")
        if path.stat().st_size > _MAX_FILE_BYTES and is_binary(path):
            raise ModelError("it is over 2 GB, which no ONNX file can be: is it a model's weights?")
        return parse(file.read(), _format_of(path))


def parse(content: bytes, kind: str = "protobuf") -> onnx.ModelProto:
    if kind != "protobuf":
        content = content.removeprefix(codecs.BOM_UTF8)
    if kind == "onnxtxt":
        _check_brackets(content)
    try:
        with warnings.catch_warnings(action="ignore"):  # that the syntax is experimental
            return onnx.load_model_from_string(content, kind)
    except Exception as error:  # each format has a parser with errors of its own
        if re.search("MaxDepth|too deep|recursion depth", str(error)):
            raise ModelError(limits.TOO_DEEP) from error
        raise ModelError(
            f"it is truncated, damaged or not an ONNX model: {str(error)[:300]}"
        ) from error


def _check_brackets(text: bytes) -> None:
    """The parser of ONNX's own syntax recurses in C++, where too deep a file ends the process."""
    depth = 0
    for token in re.finditer(rb'"(?:[^"\\]|\\.)*+"|#.*|([({])|([)}])', text):
        depth += bool(token[1]) - bool(token[2])
        if depth > 3 * limits.MAX_NESTING:
            raise ModelError(limits.TOO_DEEP)


def write(proto: onnx.ModelProto, path: Path) -> None:
    kind = _format_of(path)
    content = onnx.serialization.registry.get(kind).serialize_proto(proto)
    if kind == "onnxtxt" and not _reads_back(content, proto):
        raise ModelError(
            f"cannot write {path.name}: that syntax has no place for some of this model, such as "
            "its nodes' doc strings and metadata. Use .onnx, .textproto or .json"
        )
    path.write_bytes(content)


def _reads_back(text: bytes, proto: onnx.ModelProto) -> bool:
    try:
        return _normalised(parse(text, "onnxtxt")) == _normalised(proto)
    except ModelError:
        return False


def _normalised(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The same for equal models, whichever fields hold their numbers or are set to nothing."""
    model = from_proto(proto)

    def as_raw(tensor: ir.TensorProtocol, _: bool) -> ir.TensorProtocol:
        return in_memory(tensor) if type(tensor) is ir.serde.TensorProtoTensor else tensor

    replace_tensors(model, as_raw)
    return to_proto(model)
