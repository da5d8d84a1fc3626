"""A model's inputs and outputs on disk: .npz files, and ONNX's test-data folders."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir

from companionforge_rewrite import files
from companionforge_rewrite.errors import InputError
from companionforge_rewrite.verification.models import StrPath, names
from companionforge_rewrite.verification.worker import Arrays

Source = StrPath | Mapping[str, npt.ArrayLike]
Inputs = Source | Iterable[Source]

_SET_PREFIX = "test_data_set_"


class Case(NamedTuple):
    label: str
    feed: Arrays

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.feed.items()}


def required_inputs(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in graph.inputs if not value.is_initializer()]


def read(inputs: Inputs, graph: ir.Graph) -> list[Case]:
    """Read each set of inputs, and check it against the graph's."""
    sources: list[Any] = (
        [inputs] if isinstance(inputs, str | os.PathLike | Mapping) else list(inputs)
    )
    if not sources:
        raise InputError("the list of inputs is empty")
    cases = []
    for number, source in enumerate(sources):
        if isinstance(source, Mapping):
            cases.append(Case(f"inputs[{number}]", {k: np.asarray(v) for k, v in source.items()}))
        else:
            cases += [Case(str(path), _read(path, graph)) for path in _sets_in(Path(source))]
    return [Case(case.label, _checked(case, graph)) for case in cases]


def read_one(source: Source, graph: ir.Graph) -> Case:
    case, *others = read([source], graph)
    if others:
        raise InputError(f"{source} holds {len(others) + 1} sets of inputs: name one of them")
    return case


def _numbered(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: [*map(int, re.findall(r"\d+", path.name)), 0])


def _sets_in(path: Path) -> list[Path]:
    if not path.is_dir() or any(path.glob("input_*.pb")):
        return [path]
    if sets := _numbered(path.glob(f"{_SET_PREFIX}*")) or sorted(path.glob("*.npz")):
        return sets
    raise InputError(f"{path} holds no input_0.pb, no {_SET_PREFIX}0 and no .npz file")


def _read(path: Path, graph: ir.Graph) -> Arrays:
    try:
        return _read_test_data(path, graph) if path.is_dir() else _read_npz(path)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib, numpy and protobuf each have their own
        raise InputError(f"{path} is damaged: {error}") from error


def _read_npz(path: Path) -> Arrays:
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise InputError(f"{path} is not a whole .npz file: write one with numpy.savez")
        arrays = {}
        with zipfile.ZipFile(file) as archive:
            for entry in archive.namelist():
                if not entry.endswith(".npy"):
                    raise InputError(f"{path} is not an .npz file: it holds {entry!r}")
                name = entry.removesuffix(".npy")
                try:
                    arrays[name] = np.lib.format.read_array(archive.open(entry), allow_pickle=False)
                except ValueError as error:
                    raise InputError(f"{path}: cannot read {name!r}: {error}") from error
        return arrays


def _read_test_data(folder: Path, graph: ir.Graph) -> Arrays:
    """A tensor with no name is the input that its file's number says."""
    in_order, arrays = names(required_inputs(graph)), {}
    for number, path in enumerate(_numbered(folder.glob("input_*.pb"))):
        tensor = onnx.load_tensor(path)
        if onnx.external_data_helper.uses_external_data(tensor):
            raise InputError(f"{path} keeps its data in another file")
        name = tensor.name or (in_order[number] if number < len(in_order) else path.name)
        array = onnx.numpy_helper.to_array(tensor)
        arrays[name] = array.astype(str) if array.dtype == object else array
    return arrays


def _checked(case: Case, graph: ir.Graph) -> Arrays:
    declared = {str(value.name): value for value in graph.inputs}
    required = names(required_inputs(graph))
    faults = [f"it has {name!r}, which is no input" for name in case.feed if name not in declared]
    faults += [f"it lacks {name!r}" for name in required if name not in case.feed]
    if faults:
        raise InputError(f"{case.label}: {', and '.join(faults)}. The model takes {required}")
    feed: Arrays = {}
    sizes: dict[str, tuple[int, str]] = {}
    for name, array in case.feed.items():
        try:
            feed[name] = _with_dtype(array, declared[name].dtype)
            _check_shape(name, array, declared[name].shape, sizes)
        except InputError as error:
            raise InputError(f"{case.label}: {name!r} {error}") from None
    return feed


def _with_dtype(array: npt.NDArray[Any], dtype: ir.DataType | None) -> npt.NDArray[Any]:
    if dtype == ir.DataType.BFLOAT16 and array.dtype == "V2":  # as numpy saves it
        return array.view(dtype.numpy())
    if dtype == ir.DataType.STRING and array.dtype.kind in "OU":
        return array.astype(str)
    array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
    if dtype is not None and array.dtype != dtype.numpy():
        wanted = "strings" if dtype == ir.DataType.STRING else dtype.numpy()
        raise InputError(f"is {array.dtype}, but the model takes {wanted}")
    return array


def _check_shape(
    name: str, array: npt.NDArray[Any], shape: ir.Shape | None, sizes: dict[str, tuple[int, str]]
) -> None:
    """`sizes` has each named axis met so far, and the input that set it."""
    if shape is None:
        return
    fixed = (dim == size for dim, size in zip(shape, array.shape, strict=False) if type(dim) is int)
    if len(shape) != array.ndim or not all(fixed):
        wanted = ", ".join(str(dim) for dim in shape)
        raise InputError(f"has the shape {list(array.shape)}, but the model takes [{wanted}]")
    for dim, size in zip(shape, array.shape, strict=True):
        if isinstance(dim, ir.SymbolicDim) and dim.value:
            first, owner = sizes.setdefault(dim.value, (size, name))
            if first != size:
                raise InputError(f"has {size} along the axis {dim}, but {owner!r} has {first}")


def write_npz(path: Path, arrays: Arrays) -> None:
    # numpy.savez takes names as keyword arguments, and so not `file` or `allow_pickle`.
    with files.staged(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


def write_test_data(folder: Path, number: int, inputs: Arrays, outputs: Arrays) -> None:
    folder = folder / f"{_SET_PREFIX}{number}"
    folder.mkdir(parents=True)
    for kind, arrays in (("input", inputs), ("output", outputs)):
        for slot, (name, array) in enumerate(arrays.items()):
            with files.staged(folder / f"{kind}_{slot}.pb") as draft:
                onnx.save_tensor(onnx.numpy_helper.from_array(array, name), draft)
