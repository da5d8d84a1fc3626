"""Random nodes of every form, made from the registry's signatures, with good and bad inputs."""

import collections
import ctypes
import gc
import math
import mmap
import re

import numpy as np
import oracles
from kernels.outcomes import RefusedError, outcome
from kernels.samples import FLOATS
from numba.core.runtime import _nrt_python

from companionforge_rewrite import registry
from companionforge_rewrite.errors import ContractError, InputError
from companionforge_rewrite.kernels import Node, cpu
from companionforge_rewrite.registry.children import child_count

ROW_AXES = ("rows", "out_rows", "pairs")
TOLERANCES = dict(zip(FLOATS, [1e-4, 2**-10, 2**-7], strict=True))
_libc = ctypes.CDLL(None)


def fenced(shape, dtype):
    """An array of junk that ends where memory does: to touch the next byte is to crash."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    end = size + -size % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    memory[:end] = 0x55
    assert not _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + end), mmap.PAGESIZE, 0)
    return memory[end - size : end].view(dtype).reshape(shape)


class Case:
    """`integers` are the dtypes to choose from. Each mix of them is compiled anew."""

    def __init__(self, op_type, form, seed, integers):
        self.rng, self.op = np.random.default_rng(seed), registry.lookup(registry.DOMAIN, op_type)
        self.given = self._attributes(self.op.form(form))
        self.form, self.attributes = self.op.select({"form": form, **self.given})
        self.sizes, floats = self._sizes(), self.pick(*FLOATS)
        if "own_taps" in self.given and self.sizes["taps"] and self.pick(False, False, True):
            self.given["own_taps"] = self.attributes["own_taps"] = [self.sizes["taps"] // 2]
            if self.form.name == "keyed":
                self.sizes["out_rows"] = self.sizes["rows"]
        self.inputs = {}
        for operand in self.form.inputs:
            shape = [self.sizes[axis] for axis in operand.axes]
            if operand.dtypes == registry.FLOATS:
                array = self.rng.standard_normal(shape).astype(floats)
            else:
                dtype = self.pick(*integers) if len(operand.dtypes) > 1 else np.int64
                array = np.array(self._integers(operand.name, shape), dtype)
            self.inputs[operand.name] = array
        self.is_padded, damages = self.pick(False, False, True), self.pick(0, 0, 1, 1, 2)
        self.is_spoilt = damages > 0
        if self.is_padded:
            self._pad()
        for _ in range(damages):
            self._spoil(self.pick(*self.form.inputs))

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def _list(self, low, high, count=3):
        """Small integers, and now and then one at the end of what an attribute can hold."""
        values = self.rng.integers(low, high + 1, count).tolist()
        if self.rng.random() < 0.1:
            values[self.rng.integers(count)] = self.pick(2**31 - 1, -(2**31) if low < 0 else 2**30)
        return values

    def _attributes(self, form):
        rng, pick, batch_column = self.rng, self.pick, int(self.rng.integers(-1, 4))
        columns, factor = 3 + (batch_column >= 0), rng.integers(1, 4, 3).tolist()
        values = {
            "batch_column": batch_column,
            "batch_limits": pick(None, None, [-1, 3]),
            "children": pick(None, self._list(-2, 2, pick(3, 15))),
            "dilation": self._list(1, 2),
            "empty": pick(0.0, -math.inf),
            "factor": self._list(1, 3),
            "keep_neighbours": pick(0, 1),
            "keep_windows": pick(0, 1),
            "kernel": rng.integers(1, 4, 3).tolist(),
            "mask_value": pick(None, -1e9),
            "max_rows": pick(None, None, 40),
            "max_window": pick(None, None, 9),
            "own_taps": None,
            "padding": pick(None, self._list(-1, 3)),
            "rings": self._list(-1, 1, 12 * pick(1, 3)),
            "scale": pick(None, 0.0, -0.5),
            "shift": self._list(-3, 3),
            "slope": pick(0.25, -2.0),
            "sort_order": pick(None, rng.permutation(columns).tolist()),
            "split_count": 2,
            "splits": rng.integers(0, 4, pick(2, 12)).tolist(),
            "stride": self._list(1, 3),
            "window": self._list(0, 4),
        }
        values["lower"], values["upper"] = pick(*[(None, None)] * 3, ([-30] * 4, [30] * 4))
        for name in ("lower", "upper"):
            values[name] = values[name] and values[name][:columns]
        values |= dict.fromkeys(("least", "key_digits", "checked_columns", "clamp_queries"))
        if "least" in (a.name for a in form.attributes) and pick(False, False, True):
            values |= self._strays(columns)
        if form.name == "subdivided":
            shuffled = rng.permutation(np.argwhere(np.ones(factor))).ravel().tolist()
            values["children"] = pick(None, shuffled)
        if form.name == "subdivided" or (
            self.op.name == "SparseSubdivide" and values["children"] is None
        ):
            values["factor"] = factor
        return {a.name: pick(*a.choices) if a.choices else values[a.name] for a in form.attributes}

    def _strays(self, columns):
        flat = [*(20 ** np.arange(columns)[::-1]).tolist(), self.pick(0, 21)]
        by_column = np.c_[np.eye(columns, dtype=int), [[1, 21]] * columns].ravel().tolist()
        return {
            "lower": [0] * columns,
            "upper": [20] * columns,
            "least": [-20] * columns,
            "key_digits": self.pick(None, [*flat, 0], [*flat, 20**columns + 21], by_column),
            "checked_columns": self.pick(None, list(range(1, columns))),
            "clamp_queries": self.pick(0, 1),
        }

    def _sizes(self):
        pick, attributes = self.pick, self.attributes
        sizes = collections.defaultdict(lambda: pick(0, 1, 1, 2, 2, 3, 3, 3))
        sizes |= {axis: pick(0, 1, 2, 7, 7, 30, 30, 30, 110, 280) for axis in ROW_AXES}
        for axis in ("", "in_", "out_", "head_", "value_"):
            sizes[f"{axis}channels"] = int(self.rng.integers(pick(4, 20, 20, 100)))
        sizes |= {"axes": 3, "cell_corners": 8, "corners": pick(0, 1, 30, 60)}
        sizes |= {"columns": 3 + (attributes.get("batch_column", 0) >= 0), "digits": pick(1, 2, 3)}
        if self.op.name == "SparseConv3D":
            sizes["taps"] = sizes["k0"] * sizes["k1"] * sizes["k2"]
        else:
            sizes["edges"] = len(attributes.get("rings", ())) // 12 or sizes["edges"]
            sizes["taps"] = 4 * sizes["edges"]
        if "children" in attributes:
            sizes["children"] = child_count(attributes)
        if self.form.name == "subdivided":
            parents = sizes["rows"] // 4 + pick(0, 1)
            sizes["out_rows"] = parents * sizes["children"]
            sizes["rows"] = parents if attributes["reads"] == "parents" else sizes["out_rows"]
        return sizes

    def _distinct(self, rows, columns):
        """Cells that fill much of a cube, and its side."""
        side = math.ceil((1.5 * rows + 1) ** (1 / columns))
        cells = np.unravel_index(self.rng.permutation(side**columns)[:rows], [side] * columns)
        return np.stack(cells, axis=1), side

    def _integers(self, name, shape):
        sizes, form = self.sizes, self.form.name

        def below(length, negative=True):
            return self.rng.integers(-length * negative, max(length, 1), shape)

        match name:
            case "coords" if form == "subdivided":
                parents, _ = self._distinct(shape[0] // sizes["children"], shape[1])
                return children_of(parents - 1, self.attributes)
            case "coords":
                return self._distinct(*shape)[0] - self.pick(0, 2)
            case "keys" if "grid" in (operand.name for operand in self.form.inputs):
                cells, sizes["side"] = self._distinct(*shape)
                return cells - sizes["side"] * (below(8) == 0)
            case "grid":
                return [self.pick(sizes["side"], -1 if shape == [1] else 2**20)] * shape[0]
            case "keys" | "cell_keys" | "corner_keys" if len(shape) == 1:
                return self._distinct(shape[0], 1)[0].ravel()
            case "strides":
                return self.pick([16, 4, 1], [1, 3, 9], below(3))
            case "out_rows":
                return sizes["out_rows"]
            case "targets":
                return below(sizes["out_rows"])
            case "parents" if self.op.name == "SparseDownsample":
                return below(sizes["out_rows"])
            case "neighbours" | "sources" | "parents" | "windows" | "queries":
                return below(sizes["rows"])
            case "taps":
                return below(sizes["taps"])
            case "cases":
                return below(sizes["case_count"])
            case "table":
                return below(sizes["edges"])
            case "flags" | "inside" | "keep" | "touches" | "wanted":
                return below(3, negative=False)
            case "out_shape":
                return below(9, negative=False)
        return below(4)

    def _pad(self):
        """Make the last third of the rows copies of the first, or of the first family."""
        for operand in self.form.inputs:
            array, is_family = self.inputs[operand.name], self.form.name == "subdivided"
            if array.size and operand.axes[:1] in (("rows",), ("corners",), ("out_rows",)):
                count = (
                    self.sizes["out_rows"] // self.sizes["children"] if is_family else len(array)
                )
                rows = array.reshape(count, -1)
                rows[count - count // 3 :] = rows[0]

    def _spoil(self, operand):
        array, damage = self.inputs[operand.name], self.rng.integers(5)
        if not array.size:
            return
        place = self.rng.integers(array.size)
        if damage == 0 and array.ndim and operand.axes[0] in ROW_AXES:
            self.inputs[operand.name] = array[:-1]
        elif operand.dtypes == registry.FLOATS:
            # Taps that are summed first can give an infinity where one at a time give NaN.
            is_summed = self.attributes.get("reads") == "parents"
            array.flat[place] = np.nan if is_summed else self.pick(np.nan, np.inf, -np.inf)
        elif damage == 1 and array.ndim:
            array[place % len(array)] = array[0]
        elif damage == 2 and array.ndim:
            # To an end of the integers, or across it. Related inputs move together.
            step = np.iinfo(array.dtype).max - self.pick(-1, 1, 5, 11)
            for name in {operand.name, "fine_coords", "queries"} & self.inputs.keys():
                moved = self.inputs[name]
                column = (
                    moved[:, place % moved.shape[1]] if moved.ndim > 1 and moved.size else moved
                )
                column += np.array(step, np.uint64).astype(moved.dtype)
        else:
            limits, rows = np.iinfo(array.dtype), self.sizes["rows"]
            ends = limits.min, limits.max, limits.max // 2 + 1, min(2**32, limits.max)
            array.flat[place] = self.pick(*ends, -1, 0, rows, rows + 1, -rows - 1, -rows - 2)


def children_of(parents, attributes):
    _, voxels = oracles.subdivide(
        parents, **{name: attributes[name] for name in ("factor", "children", "batch_column")}
    )
    return np.array(voxels, np.int64).reshape(-1, parents.shape[1])


def check(op_type, form, seed, integers=(np.int64,)):
    """Hold one case against its oracle, and say whether it was `computed` or `refused`."""
    case = Case(op_type, form, seed, integers)
    try:
        with np.errstate(all="ignore"):
            wanted = outcome(op_type, case.form, case.attributes, list(case.inputs.values()))
    except RefusedError as refusal:
        wanted = refusal
    actual = _run(case)
    if isinstance(wanted, RefusedError):
        assert isinstance(actual, str), f"the kernel took this: {wanted}"
        assert re.match(rf"{op_type} node 'fuzzed': .*({wanted})", actual), f"{actual}; {wanted}"
        return "refused"
    assert not isinstance(actual, str), actual
    extents = {}
    for index, (operand, output) in enumerate(zip(case.form.outputs, actual, strict=True)):
        extents |= zip(operand.axes, output.shape, strict=True)
        if operand.counts:
            assert output == extents[operand.counts.axis]
        else:
            _assert_same(output, wanted[index])
    return "computed"


def _run(case):
    """The outputs, or the refusal's text. No input may change, and no array may stay allocated."""
    inputs = [fenced(array.shape, array.dtype) for array in case.inputs.values()]
    for copy, array in zip(inputs, case.inputs.values(), strict=True):
        copy[...] = array
    _nrt_python.memsys_enable_stats()
    before = _live_arrays()
    try:
        node = Node(cpu, case.op, {"form": case.form.name, **case.given}, "fuzzed")
        result = node.outputs(inputs, fenced, cpu.THIS_THREAD)
    except (ContractError, InputError) as error:
        result = str(error)
    assert [x.tobytes() for x in inputs] == [x.tobytes() for x in case.inputs.values()]
    if _live_arrays() != before:
        gc.collect()  # compiling leaves cycles that hold its arguments
    assert _live_arrays() <= before, "the kernel leaks"
    return result


def _live_arrays():
    return _nrt_python.memsys_get_stats_mi_alloc() - _nrt_python.memsys_get_stats_mi_free()


def _assert_same(actual, wanted):
    if actual.dtype.kind == "i":
        assert len(actual) == len(wanted)
        np.testing.assert_array_equal(actual, np.array(wanted, np.int64).reshape(actual.shape))
        return
    tolerance, actual = TOLERANCES[actual.dtype], actual.astype(np.float64)
    finite = np.isfinite(wanted := np.asarray(wanted, np.float64))
    np.testing.assert_array_equal(np.isfinite(actual), finite, strict=True)
    np.testing.assert_allclose(actual[finite], wanted[finite], tolerance, 1e-3)
