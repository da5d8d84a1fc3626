"""Exporting many expressions as one module, and comparing each with eager PyTorch."""

import math
import warnings

import onnx_ir as ir
import onnxruntime as ort
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import nn

from companionforge_rewrite.pytorch import export


def scene(rows, seed=0):
    """The names that expressions use, but for `n`, which is the number of rows."""
    random = torch.Generator().manual_seed(seed)

    def integers(low, high, *shape):
        return torch.randint(low, high, (rows, *shape), generator=random)

    x, y = torch.randn(2, rows, 4, generator=random)
    return {
        "x": x,
        "y": y,
        "k": integers(-(2**20), 2**20, 4),  # keys
        "c": integers(-9, 9, 4).int(),  # coords
        "i": integers(0, 8),  # groups
        "m": integers(0, 2).bool(),
    }


def _drawn(values, like, seed):
    picks = torch.randint(len(values), like.shape, generator=torch.Generator().manual_seed(seed))
    return torch.tensor(values, dtype=like.dtype)[picks]


def boundaries():
    """Points rounded to a scanner's resolution, and a mask that keeps nothing."""
    given = scene(1000, 1)
    x, y = ((given[name] * 30).round() / 20 for name in "xy")
    return given | {"x": x, "y": y, "m": torch.zeros(1000, dtype=torch.bool)}


def extremes():
    given = scene(200, 2)
    floats = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-9, -1e-9, 8.0, 1000.0, -0.5, 2.5]
    keys = [2**63 - 1, 1 - 2**63, 2**53 + 1, -(2**53) - 1, 2**31, 2**32 + 1, -(2**31) - 1, 3**39]
    return given | {
        "x": torch.where(given["y"] > 0.8, _drawn(floats, given["x"], 0), given["x"]),
        "y": torch.where(given["x"] > 0.0, _drawn(floats, given["y"], 1), given["y"]),
        "k": _drawn(keys, given["k"], 2) - given["k"].sign() * (given["k"] % 2),
        "c": _drawn([2**31 - 1, 1 - 2**31, 2**24 + 1, 46341, -1, 0, 7], given["c"], 3),
        "m": torch.ones(200, dtype=torch.bool),
    }


def scenes():
    sizes = {f"{rows} rows": scene(rows, rows) for rows in (0, 1, 2, 90, 170, 3000)}
    return sizes | {"boundaries": boundaries(), "extremes": extremes()}


class Expressions(nn.Module):
    """Each line is Python that gives one tensor."""

    def __init__(self, lines):
        super().__init__()
        self.lines = lines

    def forward(self, x, y, k, c, i, m):
        names = {"x": x, "y": y, "k": k, "c": c, "i": i, "m": m, "n": x.shape[0]}
        return tuple(eval(line, globals(), names) for line in self.lines)


F, inf = nn.functional, math.inf


def put(target, index, values):
    """`target[index] = values`, as an expression: `put(x, at[:, 0], 1)`."""
    target = target.clone()
    target[index] = values
    return target


class _At:
    def __getitem__(self, index):
        return index


at = _At()


def _results(path, kept, inputs):
    """Run the file for some of its outputs only, as it may fail where PyTorch does."""
    model = ir.load(path)
    outputs = list(model.graph.outputs)
    model.graph.outputs.clear()
    model.graph.outputs.extend(outputs[slot] for slot in kept)
    RemoveUnusedNodesPass()(model)
    options = ort.SessionOptions()
    options.log_severity_level = 4
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    return session.run(None, {name: value.numpy() for name, value in inputs.items()})


def _difference(actual, wanted, tolerance):
    slack = tolerance * wanted.is_floating_point() * (100 if wanted.dtype == torch.half else 1)
    finite = wanted[wanted.isfinite()].double().abs()
    scale = finite.mean().item() if len(finite) else 0
    try:
        torch.testing.assert_close(actual, wanted, rtol=slack, atol=slack * scale, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return None


def eager(line, inputs):
    """What PyTorch gives, or None where it raises."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return Expressions([line])(**inputs)[0]
    except (ArithmeticError, IndexError, RuntimeError, ValueError):
        return None


def differences(lines, path, inputs_by_label, tolerance, oracle=eager):
    """A sentence for each expression and input on which the export differs from the oracle."""
    with warnings.catch_warnings(action="ignore"):
        axes = {name: {0: "rows"} for name in scene(0)}
        export(Expressions(lines), tuple(scene(47).values()), path, dynamic_axes=axes)
    for label, inputs in inputs_by_label.items():
        wanted = [oracle(line, inputs) for line in lines]
        kept = [slot for slot, result in enumerate(wanted) if result is not None]
        for slot, actual in zip(kept, kept and _results(path, kept, inputs), strict=True):
            if found := _difference(torch.from_numpy(actual), wanted[slot], tolerance):
                yield f"{lines[slot]} on {label}: {found}"
