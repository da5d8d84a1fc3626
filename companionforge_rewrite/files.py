"""The one load and the one save. A failure at any point leaves every existing file as it was."""

from __future__ import annotations

import filecmp
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
import onnx_ir as ir

from companionforge_rewrite.errors import ModelError
from companionforge_rewrite.graphs import all_nodes

# Protobuf holds 2 GB, and the graph itself needs some of that.
MAX_EMBEDDED_BYTES = 1900 * 2**20
MIN_EXTERNAL_BYTES = 1024


def load(path: Path) -> ir.Model:
    """Read a model. External weights are checked, and mapped only when they are needed."""
    try:
        model = from_proto(onnx.load(path, load_external_data=False))
        for tensor in external_tensors(model):
            # With a relative folder, onnx-ir would follow a location that leads out of it.
            tensor.base_dir = path.absolute().parent
            _check_data(tensor)
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error
    except Exception as error:  # each of onnx's formats has a parser with errors of its own
        raise ModelError(f"{path} is not a readable ONNX model: {error}") from error
    return model


def _check_data(tensor: ir.ExternalTensor) -> None:
    if os.path.getsize(tensor.path) < (tensor.offset or 0) + tensor.nbytes:
        raise ModelError(f"{tensor.location} is too short to hold the weight {tensor.name!r}")
    tensor.numpy()  # refuses a location outside the model's folder
    tensor.release()


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Convert a model, unless onnx-ir would drop part of it."""
    if not proto.HasField("graph"):
        raise ModelError("it is empty: there is no graph")
    if proto.training_info:
        raise ModelError("it has training information, which this release cannot keep")
    graphs = [proto.graph]
    for graph in graphs:
        if graph.sparse_initializer:
            raise ModelError("it has sparse initializers, which this release cannot keep")
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    try:
        return ir.from_proto(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(f"it is malformed: {cause}") from error


def _initializers(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.initializers.values()


def _tensor_attributes(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Attr]]:
    for node in all_nodes(model):
        for attribute in list(node.attributes.values()):
            if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                yield node, attribute


def all_tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    found = [value.const_value for value in _initializers(model) if value.const_value is not None]
    return found + [attribute.value for _, attribute in _tensor_attributes(model)]


def external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    return [tensor for tensor in all_tensors(model) if isinstance(tensor, ir.ExternalTensor)]


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a scratch file beside `path`, which replaces `path` if the block succeeds."""
    try:
        if path.exists() and not path.is_file():
            raise ModelError(f"cannot write {path}: it is not a regular file")
        with tempfile.TemporaryDirectory(prefix=".cf-rewrite-", dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            yield draft
            _flush(draft)
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
    except OSError as error:
        raise ModelError(f"cannot write {path}: {error.strerror}") from error


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def save(
    model: ir.Model, path: Path, *, external: bool, check: Callable[[Path], None] | None = None
) -> None:
    """Write a model that stands alone in its folder. Its tensors are unusable afterwards.

    `check` is given a draft in a scratch folder, and keeps it from being saved by raising.
    """
    size = sum(
        value.const_value.nbytes for value in _initializers(model) if value.const_value is not None
    )
    with staged(path) as draft:
        for node, attribute in _tensor_attributes(model):
            node.attributes[attribute.name] = ir.AttrTensor(
                attribute.name, _in_memory(attribute.value), doc_string=attribute.doc_string
            )
        weights = []
        for value in _initializers(model):
            tensor = value.const_value
            assert tensor is not None
            is_large = tensor.dtype != ir.DataType.STRING and tensor.nbytes >= MIN_EXTERNAL_BYTES
            if is_large and (external or size > MAX_EMBEDDED_BYTES):
                weights.append(value)
            else:
                value.const_value = _in_memory(tensor)
        data = draft.with_name(f"{draft.name}.data")
        home = _write_weights(weights, data) if weights else None
        onnx.save(ir.to_proto(model), draft)
        data = data.rename(data.with_name(home.name)) if home else data
        if check:
            check(draft)
        if home is not None and not home.exists():
            _flush(data)
            data.rename(home)


def _in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if isinstance(tensor, ir.ExternalTensor):
        return ir.external_data.convert_tensors_from_external([tensor])[0]
    return tensor


def _write_weights(weights: list[ir.Value], draft: Path) -> Path:
    """Write the data file, and point the weights at the name that it is to have.

    That name is unused, or holds the same bytes, since any model may depend on an existing file.
    """
    tensors = [value.const_value for value in weights if value.const_value is not None]
    written = ir.external_data.convert_tensors_to_external(tensors, draft.parent, draft.name)
    names = (
        f"{draft.stem}.{number}.data" if number else draft.name for number in itertools.count()
    )
    home = next(
        path
        for path in (draft.parent.with_name(name) for name in names)
        if not os.path.lexists(path)
        or (path.is_file() and not path.is_symlink() and filecmp.cmp(path, draft, shallow=False))
    )
    for value, source, place in zip(weights, tensors, written, strict=True):
        value.const_value = ir.ExternalTensor(
            home.name,
            place.offset,
            place.length,
            source.dtype,
            shape=place.shape,
            name=value.name or "",
            doc_string=source.doc_string,
            metadata_props=dict(source.metadata_props),
        )
    return home
