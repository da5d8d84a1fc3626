"""Comparing models and snapshots from Python."""

from __future__ import annotations

import codecs
import math
import os
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from companionforge_rewrite import files
from companionforge_rewrite.diffing import snapshots
from companionforge_rewrite.diffing.changes import Leniency, find_changes
from companionforge_rewrite.diffing.defaults import drop_defaults
from companionforge_rewrite.diffing.ordering import canonical_order
from companionforge_rewrite.diffing.outline import Outline
from companionforge_rewrite.diffing.reading import outline_of
from companionforge_rewrite.diffing.result import Diff
from companionforge_rewrite.diffing.tensors import Tolerance
from companionforge_rewrite.diffing.weights import mark_weights
from companionforge_rewrite.errors import CompanionforgeError, ModelError, SnapshotError

File = str | os.PathLike[str]
Source = File | ir.Model | onnx.ModelProto


def diff(
    before: Source,
    after: Source,
    *,
    ignore_weights: bool = False,
    atol: float | None = None,
    rtol: float | None = None,
) -> Diff:
    """Compare two models by structure. Each is a model, or the path of a model or a snapshot.

    Weights must be equal bit for bit, unless `ignore_weights` is set, or a tolerance lets each
    value move by `atol + rtol * abs(before)`.
    """
    tolerance = None
    if atol is not None or rtol is not None:
        tolerance = Tolerance(atol or 0.0, rtol or 0.0)
        if not (0 <= tolerance.absolute < math.inf and 0 <= tolerance.relative < math.inf):
            raise CompanionforgeError("a tolerance must be a finite number, and not negative")
    outlines = _read(before), _read(after)
    changes = find_changes(*outlines, Leniency(ignore_weights, tolerance))
    return Diff(_name(before, "before"), _name(after, "after"), tuple(changes), outlines)


def snapshot(model: Source, target: File | None = None) -> str:
    """Return a description that `diff` takes in place of the model, and write it to `target`."""
    path = None if target is None else Path(target)
    if path is not None:
        if path.suffix != ".json":  # so that no slip can make it overwrite a model or its weights
            raise SnapshotError(f"a snapshot's name must end in .json, unlike {path}")
        if isinstance(model, str | os.PathLike):
            files.check_apart(path, Path(model))
    text = snapshots.dumps(_read(model))
    if path is not None:
        with files.staged(path) as draft:
            draft.write_bytes(text.encode())
    return text


def assert_same_graph(
    model: Source,
    baseline: File,
    *,
    update: bool = False,
    fail_on: str | Sequence[str] = "any",
    ignore_weights: bool = False,
    atol: float | None = None,
    rtol: float | None = None,
) -> None:
    """Raise AssertionError if `model` differs from `baseline`. With `update`, write it anew."""
    __tracebackhide__ = True
    advice = "run pytest with --update-graphs, or pass update=True"
    if update:
        Path(baseline).parent.mkdir(parents=True, exist_ok=True)
        snapshot(model, baseline)
        return
    if not Path(baseline).exists():
        raise AssertionError(f"there is no baseline {baseline}: to write it, {advice}")
    result = diff(baseline, model, ignore_weights=ignore_weights, atol=atol, rtol=rtol)
    if result.fails(*([fail_on] if isinstance(fail_on, str) else fail_on)):
        raise AssertionError(f"{result}\nTo accept this, {advice}.")


def _name(source: Source, otherwise: str) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else otherwise


def _read(source: Source) -> Outline:
    loaded = _load(Path(source)) if isinstance(source, str | os.PathLike) else source
    try:
        if isinstance(loaded, onnx.ModelProto):
            loaded = files.from_proto(loaded)
            if files.external_tensors(loaded):
                raise ModelError("its external weights are not loaded: give its path instead")
        if not isinstance(loaded, ir.Model | Outline):
            raise TypeError(f"expected a model or a path, not {type(loaded).__name__}")
        outline = outline_of(loaded) if isinstance(loaded, ir.Model) else loaded
        # Also for a snapshot, which an earlier release may have written by other lights.
        drop_defaults(outline)
        mark_weights(outline.nodes)
        return Outline(outline.versions, canonical_order(outline.nodes))
    except ModelError as error:
        raise ModelError(f"{_name(source, 'the model')}: {error}") from error


def _load(path: Path) -> ir.Model | Outline:
    try:
        if _is_json(path):
            content = snapshots.parse_json(path.read_bytes())
            if not (isinstance(content, dict) and "graph" in content):  # ONNX's own JSON
                return snapshots.outline_from(content)
    except OSError as error:
        raise SnapshotError(f"cannot read {path}: {error.strerror}") from error
    except SnapshotError as error:
        raise SnapshotError(f"{path} is not a usable snapshot: {error}") from error
    return files.load(path)


def _is_json(path: Path) -> bool:
    if path.suffix.lower() == ".json":
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4).removeprefix(codecs.BOM_UTF8).startswith(b"{")
