"""The one load, and where a model's external data may lie."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import cast

import onnx_ir as ir
from onnx.external_data_helper import uses_external_data

from companionforge_rewrite.errors import ModelError
from companionforge_rewrite.files import formats
from companionforge_rewrite.files.converting import from_parts
from companionforge_rewrite.files.parts import Parts
from companionforge_rewrite.files.tensors import StoredTensor, external_tensors, replace_tensors

_FOLDER = "data folder"


def load(path: Path, check: Callable[[ir.Model], None] | None = None) -> ir.Model:
    """Read a model. External weights are checked, and mapped only while they are needed.

    `check` is given the model before its weights are looked for.
    """
    locate = functools.cache(functools.partial(_locate, path))
    with _naming_errors(path):
        parts = Parts(formats.read(path))
        for half in filter(uses_external_data, parts.sparse_halves()):
            tensor = cast(ir.ExternalTensor, ir.serde.deserialize_tensor(half))
            home = locate(str(tensor.location))
            half.raw_data = _found_at(home, home.parent, tensor).tobytes()
            half.ClearField("data_location")
            half.ClearField("external_data")
        model = from_parts(parts)
    if check:
        check(model)
    with _naming_errors(path):
        homes = {locate(str(tensor.location)) for tensor in external_tensors(model)}
        # Locations will lead from here through no link, as onnx-ir and onnxruntime require.
        folder = Path(os.path.commonpath({path.parent.resolve(), *(h.parent for h in homes)}))

        def found(tensor: ir.TensorProtocol, _: bool) -> ir.TensorProtocol:
            if isinstance(tensor, ir.ExternalTensor):
                return _found_at(locate(str(tensor.location)), folder, tensor)
            return tensor

        if homes:
            replace_tensors(model, found)
    model.meta[_FOLDER] = folder
    return model


def data_folder(model: ir.Model) -> str:
    """What the locations of a loaded model's external tensors are relative to."""
    return str(model.meta[_FOLDER])


def check_apart(target: Path, *inputs: Path) -> None:
    """Refuse to write over any of `inputs`, or over their weights."""
    for path in inputs:
        if path.resolve() == target.resolve():
            raise ModelError(f"cannot write {target}: that would overwrite {path}")
    check_target(target, *inputs)


def check_target(target: Path, *sources: Path) -> None:
    """Refuse to write over a file that holds the weights of any of `sources`, by any name."""
    for source in filter(Path.is_file, sources if target.is_file() else ()):
        try:
            tensors = Parts(formats.read(source)).tensors()
        except (ModelError, OSError):
            continue  # it is a snapshot, or its load will say what is wrong
        entries = (entry for tensor in tensors for entry in tensor.external_data)
        for location in {entry.value for entry in entries if entry.key == "location"}:
            home = source.parent / location
            if home.exists() and home.samefile(target):
                raise ModelError(f"cannot write {target}: it holds the weights of {source}")


@contextlib.contextmanager
def _naming_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error
    except (ValueError, TypeError) as error:
        raise ModelError(f"{path}: it is malformed: {error}") from error


def _locate(model: Path, location: str) -> Path:
    """The real path of a data file.

    In a Hugging Face cache, the model and its data are links to files that lie side by side.
    """
    folder = model.parent.resolve()
    home = Path(os.path.realpath(folder / location))
    written = PureWindowsPath(os.path.normpath(location))  # takes either kind of slash
    is_beside = home.is_relative_to(folder) or home.parent == model.resolve().parent
    if written.anchor or written.parts[:1] == ("..",) or not is_beside:
        raise ModelError(f"its weights at {location!r} lie outside the model's folder")
    if not home.is_file():
        raise ModelError(f"its weights are missing: there is no file {location!r} beside it")
    if formats.is_lfs_pointer(home):
        raise ModelError(f"{location} is a Git LFS pointer, not the weights: run `git lfs pull`")
    if home.stat().st_nlink > 1:
        raise ModelError(f"{location} is a hard link, which may lead outside the folder: copy it")
    return home


def _found_at(home: Path, folder: Path, tensor: ir.ExternalTensor) -> StoredTensor:
    name, needed = tensor.name, tensor.nbytes
    length = needed if tensor.length is None else tensor.length
    if length < needed or home.stat().st_size < (tensor.offset or 0) + needed:
        raise ModelError(f"{tensor.location} is too short to hold the weight {name!r}")
    if length > needed:
        raise ModelError(f"it is malformed: the weight {name!r} is longer than its shape")
    return StoredTensor(
        home.relative_to(folder).as_posix(),
        tensor.offset,
        needed,
        tensor.dtype,
        shape=tensor.shape,
        name=name,
        doc_string=tensor.doc_string,
        metadata_props=tensor.metadata_props,
        base_dir=folder,
    )
