"""The one save. The weights get a name of their own first, and one rename then gives the model."""

from __future__ import annotations

import filecmp
import itertools
import os
from collections.abc import Callable, Hashable
from pathlib import Path

import onnx_ir as ir

from companionforge_rewrite.errors import ModelError
from companionforge_rewrite.files import formats
from companionforge_rewrite.files.converting import to_proto
from companionforge_rewrite.files.staging import flush, publish, staged
from companionforge_rewrite.files.stand_ins import SparseTensor
from companionforge_rewrite.files.tensors import all_tensors, in_memory, replace_tensors

# Protobuf holds 2 GB, and the graph itself needs some of that.
MAX_EMBEDDED_BYTES = 1900 * 2**20
MIN_EXTERNAL_BYTES = 1024
# Runtimes map large weights, which takes a page boundary, and read the rest as vectors.
_LARGE_BYTES, _PAGE_BYTES, _VECTOR_BYTES = 2**20, 4096, 64


def _external_bytes(tensor: ir.TensorProtocol) -> int:
    """What it would take in a data file, or 0 if it cannot go there."""
    stays = tensor.dtype == ir.DataType.STRING or isinstance(tensor, SparseTensor)
    return 0 if stays else tensor.nbytes


def is_too_large_to_embed(model: ir.Model) -> bool:
    return sum(map(_external_bytes, all_tensors(model))) > MAX_EMBEDDED_BYTES


def save(
    model: ir.Model, path: Path, *, external: bool, check: Callable[[Path], None] | None = None
) -> None:
    """Write a model that stands alone in its folder. Its tensors are unusable afterwards.

    `check` is given a draft in a scratch folder, and keeps it from being saved by raising.
    """
    is_large = is_too_large_to_embed(model)
    weights: dict[int, ir.TensorProtocol] = {}

    def sort(tensor: ir.TensorProtocol, is_operand: bool) -> ir.TensorProtocol:
        was_external = isinstance(tensor, ir.ExternalTensor)
        may_leave = is_large or external if is_operand else external and was_external
        if may_leave and _external_bytes(tensor) >= MIN_EXTERNAL_BYTES:
            return weights.setdefault(id(tensor), tensor)
        return in_memory(tensor) if was_external else tensor

    with staged(path) as draft:
        replace_tensors(model, sort)
        data = _write_weights(model, weights, draft, path.parent) if weights else None
        formats.write(to_proto(model), draft)
        if check:
            check(draft)
        if data is not None:
            flush(draft)  # so that a full disk shows before any file is added
            if not os.path.lexists(home := path.with_name(data.name)):
                publish(data, home)
            elif not _holds_the_same(home, data):
                raise ModelError(f"cannot write {home}: something else wrote it meanwhile")


def _holds_the_same(home: Path, data: Path) -> bool:
    is_plain = home.is_file() and not home.is_symlink() and home.stat().st_nlink == 1
    return is_plain and filecmp.cmp(home, data, shallow=False)


def _write_weights(
    model: ir.Model, weights: dict[int, ir.TensorProtocol], draft: Path, folder: Path
) -> Path:
    """Write the data file beside `draft`, under the name that it is to have in `folder`.

    That name is unused, or holds the same bytes, since any model may depend on an existing file.
    """
    data = draft.with_name(f"{draft.name}.data")
    offsets: dict[Hashable, int] = {}
    with data.open("wb") as file:
        for tensor in weights.values():
            if (source := _source_of(tensor)) not in offsets:
                step = _PAGE_BYTES if tensor.nbytes >= _LARGE_BYTES else _VECTOR_BYTES
                file.write(bytes(-file.tell() % step))
                offsets[source] = file.tell()
                tensor.tofile(file)  # type: ignore[attr-defined]
        end = file.tell()
    if data.stat().st_size != end:  # numpy writes through a buffer of its own
        raise OSError("the weights were written only in part: is the disk full?")
    names = (f"{draft.name}.{n}.data" if n else data.name for n in itertools.count())
    name = next(
        name
        for name in names
        if not os.path.lexists(folder / name) or _holds_the_same(folder / name, data)
    )

    def written(tensor: ir.TensorProtocol, _: bool) -> ir.TensorProtocol:
        if id(tensor) not in weights:
            return tensor
        return ir.ExternalTensor(
            name,
            offsets[_source_of(tensor)],
            tensor.nbytes,
            tensor.dtype,
            shape=ir.Shape(tensor.shape.numpy()),
            name=tensor.name or "",
            doc_string=tensor.doc_string,
            metadata_props=dict(tensor.metadata_props),
        )

    replace_tensors(model, written)
    return data.rename(data.with_name(name))


def _source_of(tensor: ir.TensorProtocol) -> Hashable:
    """Tied weights share their bytes, and go on doing so."""
    if isinstance(tensor, ir.ExternalTensor):
        return tensor.path, tensor.offset or 0, tensor.nbytes
    return id(tensor)
