"""The one load, and where a model's external data may lie."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import onnx
import onnx_ir as ir
from onnx.external_data_helper import uses_external_data

from companionforge_rewrite.errors import ModelError
from companionforge_rewrite.files import formats
from companionforge_rewrite.files.converting import bytes_needed, from_parts
from companionforge_rewrite.files.parts import Parts
from companionforge_rewrite.files.tensors import replace_tensors, stored

_FOLDER = "data folder"


def load(path: Path) -> ir.Model:
    """Read a model. External weights are checked, and mapped only while they are needed."""
    with _naming_errors(path):
        parts = Parts(formats.read(path))
        locate = functools.cache(functools.partial(_locate, path))
        homes = [(t, locate(_entries(t).get("location", ""))) for t in _external(parts)]
        # Locations now lead through no link, as onnx-ir and onnxruntime require.
        folder = os.path.commonpath({path.parent.resolve(), *(home.parent for _, home in homes)})
        for tensor, home in homes:
            _point_at(tensor, home, folder)
        for half in filter(uses_external_data, parts.sparse_halves()):
            half.raw_data = ir.serde.deserialize_tensor(half, folder).tobytes()
            half.ClearField("data_location")
            half.ClearField("external_data")
        model = from_parts(parts)
    model.meta[_FOLDER] = folder
    if homes:
        replace_tensors(
            model, lambda t, _: stored(t, folder) if isinstance(t, ir.ExternalTensor) else t
        )
    return model


def data_folder(model: ir.Model) -> str:
    """What the locations of a loaded model's external tensors are relative to."""
    return str(model.meta[_FOLDER])


def check_target(target: Path, *sources: Path) -> None:
    """Refuse to write over a file that holds the weights of any of `sources`, by any name."""
    for source in filter(Path.is_file, sources if target.is_file() else ()):
        try:
            tensors = _external(Parts(formats.read(source)))
        except (ModelError, OSError):
            continue  # it is a snapshot, or its load will say what is wrong
        for location in {_entries(tensor).get("location", "") for tensor in tensors}:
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


def _external(parts: Parts) -> Iterator[onnx.TensorProto]:
    return filter(uses_external_data, parts.tensors())


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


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


def _point_at(tensor: onnx.TensorProto, home: Path, folder: str) -> None:
    entries, needed = _entries(tensor), bytes_needed(tensor)
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
    if length < needed or home.stat().st_size < offset + needed:
        raise ModelError(f"{entries['location']} is too short to hold the weight {tensor.name!r}")
    if offset < 0 or length > needed:
        raise ModelError(f"it is malformed: the weight {tensor.name!r} has a bad offset or length")
    for entry in tensor.external_data:
        if entry.key == "location":
            entry.value = home.relative_to(folder).as_posix()
