"""Seeded random nodes of each operator, with operands at and past their edges."""

import random

import numpy as np
import onnx
import onnx_ir as ir
from building import Graph

DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64"),
]
FAR = [2**63 - 1, 2**31 - 1, 2**31, -(2**63), -(2**63) + 1, -(2**31)]
GENERATORS = {}


def draws(*op_types):
    def register(generator):
        GENERATORS.update(dict.fromkeys(op_types, generator))
        return generator

    return register


class Draw(Graph):
    """A graph whose operands are constants, or inputs with fixed or open sizes, by its `mode`."""

    def __init__(self, op_type, seed, opsets):
        self.random = random.Random(f"{op_type}{seed}")
        self.pick, self.between = self.random.choice, self.random.randint
        self.opset = self.pick([v for v in opsets if onnx.defs.has(op_type, v)] or opsets)
        super().__init__(self.opset)
        self.op_type, self.feed = op_type, {}
        self.mode = ("constant", "fixed", "open", "open")[seed % 4]

    def op(self, *inputs, **attributes):
        """A node of the type that is drawn, with those attributes that its opset has."""
        known = onnx.defs.get_schema(self.op_type, self.opset).attributes.keys() | {"outputs"}
        given = {name: a for name, a in attributes.items() if a is not None and name in known}
        inputs = list(inputs)
        while inputs[-1] is None:
            inputs.pop()
        return getattr(self, self.op_type)(*inputs, **given)

    def maybe(self, *choices):
        return self.pick([None, *choices])

    def dtype(self, slot=0):
        schema = onnx.defs.get_schema(self.op_type, self.opset)
        allowed = schema.inputs[slot].types
        names = (ir.DataType.from_numpy(np.dtype(name)).name.lower() for name in DTYPES)
        dtypes = [d for d, name in zip(DTYPES, names, strict=True) if f"tensor({name})" in allowed]
        return self.pick(dtypes + [d for d in dtypes if d in ("int32", "int64", "float32")] * 2)

    def size(self):
        return self.pick([0, 1, 1, 2, 2, 3, 3, 4, 5])

    def shape(self, least=0, most=3):
        return [self.size() for _ in range(self.between(least, most))]

    def stretchable(self, shape):
        return [self.pick([n, n, 1]) for n in shape[self.between(0, len(shape)) // 2 :]]

    def axis(self, rank):
        return self.between(-rank, rank - 1)

    def axes(self, rank, least=0):
        axes = self.random.sample(range(rank), self.between(least, rank))
        return [axis - self.pick([0, rank]) for axis in axes]

    def numbers(self, shape, dtype, extremes=True):
        dtype, count = np.dtype(dtype), int(np.prod(shape))
        if dtype.kind == "f":
            pool = [n / 4 for n in range(-12, 13)] + [0.1, 100.3]
        else:
            pool = [*range(-7 if dtype.kind == "i" else 0, 2 if dtype.kind == "b" else 8)]
        if dtype.kind in "iu" and extremes and self.between(0, 2) == 0:
            ends = np.iinfo(dtype)
            pool += [ends.max, ends.max - 1, ends.max // 3, ends.min + 1, ends.min] * 2
        return np.array(self.random.choices(pool, k=count), dtype).reshape(shape)

    def given(self, array):
        if self.mode == "constant":
            return self.constant(array)
        name = f"x{len(self.feed)}"
        self.feed[name] = array
        is_open = (self.mode == "open" and self.between(0, 3) for _ in array.shape)
        dims = [None if free else n for free, n in zip(is_open, array.shape, strict=True)]
        return self.input(name, ir.DataType.from_numpy(array.dtype), dims)

    def tensor(self, shape, dtype=None, extremes=True):
        return self.given(self.numbers(shape, dtype or self.dtype(), extremes))

    def either(self, array, dtype=np.int64):
        """Mostly a constant, as shapes and indices are."""
        array = np.array(array, dtype)
        return self.given(array) if self.between(0, 3) == 0 else self.constant(array)

    def lengths(self, sizes):
        """A shape that may be another tensor's."""
        if min(sizes, default=-1) >= 0 and self.between(0, 2) == 0:
            return self.Shape(self.tensor(sizes, "float32"))
        return self.either(sizes)

    def indices(self, shape, size, dtype=None):
        items = [self.between(-size, max(size - 1, 0)) for _ in range(int(np.prod(shape)))]
        return np.array(items, dtype or self.pick(["int32", "int64"])).reshape(shape)

    def listed(self, name, items):
        """The inputs and attributes for a list that some opsets take as one, some as the other."""
        if name in onnx.defs.get_schema(self.op_type, self.opset).attributes:
            return [], {name: items or None}
        return [None if items is None else self.either(items)], {}


@draws("Abs", "Neg", "Sign", "Relu", "Floor", "Log", "Not", "Identity", "Size", "NonZero")
@draws("Erf", "Exp", "Gelu", "LeakyRelu", "Sigmoid", "Sqrt", "Tanh")
@draws("Ceil", "Round", "Reciprocal", "Sin", "Cos", "IsNaN", "BitwiseNot")
def _(d):
    d.op(d.tensor(d.shape()))


@draws("Add", "Sub", "Mul", "And", "Or", "Xor", "BitwiseOr", "BitwiseXor")
@draws("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
def _(d):
    shape, dtype = d.shape(), d.dtype()
    first = d.tensor(d.stretchable(shape), dtype)
    if dtype == "float32" and d.between(0, 1):  # a mask or a count, as a float
        first = d.Cast(d.tensor(shape, d.pick(["bool", "int32"]), False), to=1)
        d.op(first, d.pick([0.0, 1.0, 0.5]))
    d.op(first, d.tensor(d.stretchable(shape), dtype))


@draws("Max", "Min", "Sum")
def _(d):
    shape, dtype = d.shape(), d.dtype()
    d.op(*(d.tensor(d.stretchable(shape), dtype) for _ in range(d.between(1, 3))))


def _divisor(d, shape, dtype):
    array = d.numbers(d.stretchable(shape), dtype)
    array = np.where((array == 0) | (array == -1), 3, array).astype(dtype)  # these trap
    return d.either(d.pick([array, np.maximum(array, 1), 4]), dtype)


@draws("Div", "Mod")
def _(d):
    shape, dtype = d.shape(), d.dtype()
    fmod = 1 if dtype.startswith("float") else d.maybe(0, 1)
    d.op(d.tensor(d.stretchable(shape), dtype), _divisor(d, shape, dtype), fmod=fmod)


@draws("FloorDiv")
def _(d):
    shape, dtype = d.shape(), d.pick(["int32", "int64"])
    x, by, zero, one = d.tensor(shape, dtype), _divisor(d, shape, dtype), *np.array([0, 1], dtype)
    test = d.pick([d.Less, d.Less, d.LessOrEqual, d.Greater])
    flag = d.And(test(x, zero), d.Cast(d.Mod(x, by, fmod=d.between(0, 1)), to=9))
    truncated = d.Div(x, by)
    d.Sub(truncated, d.Cast(flag, to=x.dtype))
    d.Where(flag, d.Sub(truncated, one), truncated)


@draws("Pow")
def _(d):
    shape = d.shape()
    exponent = d.numbers(d.stretchable(shape), d.dtype(1), False)
    d.op(d.tensor(shape), d.given(np.array(exponent * d.pick([1, 1, 9]))))


@draws("BitShift", "BitwiseAnd")
def _(d):
    dtype = d.dtype()
    amount = d.either(d.pick([0, 1, 3, 6, 7, 8, 31, 32, 63, 64, 127]), dtype)
    d.op(d.tensor(d.shape(), dtype), amount, direction=d.pick(["LEFT", "RIGHT"]))


@draws("Where")
def _(d):
    shape, dtype = d.shape(), d.dtype(1)
    d.op(*(d.tensor(d.stretchable(shape), kind) for kind in ("bool", dtype, dtype)))


@draws("Clip")
def _(d):
    dtype = d.dtype()
    d.op(d.tensor(d.shape(), dtype), *(d.maybe(d.tensor([], dtype)) for _ in range(2)))


@draws("Cast", "CastLike")
def _(d):
    target = np.dtype(d.pick(DTYPES))
    x = d.numbers(d.shape(), d.dtype())
    if x.dtype.kind == "f" and target.kind == "u":
        x = np.array(abs(x))  # out of range, the result is undefined
    like = d.tensor([1], target) if d.op_type == "CastLike" else None
    d.op(d.given(x), like, to=ir.DataType.from_numpy(target))


@draws("Dropout")
def _(d):
    ratio = d.maybe(np.float32(0))
    d.op(d.tensor(d.shape()), ratio, d.maybe(d.either(d.between(0, 1), bool)), outputs=2)


@draws("If")
def _(d):
    values = [[d.tensor(d.shape(), "float32") for _ in range(2)] for _ in range(2)]
    then, otherwise = (Graph(d.opset) for _ in values)
    for branch, results in zip((then, otherwise), values, strict=True):
        branch.returning(*map(d.pick([branch.Identity, branch.Identity, branch.Neg]), results))
    is_empty = d.Equal(d.rows(d.tensor(d.shape(1), "float32")), 0)
    condition = d.pick([is_empty, d.either(d.between(0, 1), bool)])
    d.op(condition, then_branch=then.graph, else_branch=otherwise.graph, outputs=2)


@draws("Softmax", "ArgMax", "ArgMin")
def _(d):
    shape = d.shape(1)
    axis, last = d.maybe(d.axis(len(shape))), d.maybe(1)
    d.op(d.tensor(shape), axis=axis, keepdims=d.maybe(0), select_last_index=last)


@draws("CumSum")
def _(d):
    shape = d.shape(1)
    axis, x = d.either(d.axis(len(shape))), d.tensor(shape)
    if d.between(0, 1):  # the changes between sorted keys
        keys, axis = d.tensor([d.size()], "int64"), 0
        ordered, _ = d.TopK(keys, d.Shape(keys), largest=0, outputs=2)
        is_new = d.Not(d.Equal(d.Slice(ordered, [1], [2**62]), d.Slice(ordered, [0], [-1])))
        first = d.pick([[1], d.Expand(0, d.Shape(d.Slice(keys, [0], [1])))])
        x = d.Concat(first, d.Cast(is_new, to=7), axis=0)
    d.op(x, axis, exclusive=d.maybe(0, 0, 1), reverse=d.maybe(0, 0, 1))


@draws("Gather")
def _(d):
    shape = d.shape(1)
    axis = d.maybe(d.axis(len(shape)))
    indices = d.indices(d.shape(0, 2), shape[axis or 0])
    d.op(d.tensor(shape), d.pick([d.given, d.constant])(indices), axis=axis)


@draws("GatherElements")
def _(d):
    shape = d.shape(1)
    axis = d.maybe(d.axis(len(shape)))
    picked = [d.pick([n, n, n // 2]) for n in shape]
    picked[axis or 0] = d.size()
    d.op(d.tensor(shape), d.given(d.indices(picked, shape[axis or 0])), axis=axis)


@draws("GatherND")
def _(d):
    shape = d.shape(1, 4)
    batch = d.between(0, len(shape) - 1)
    leading = shape[:batch] + d.shape(0, 2)
    sizes = shape[batch : d.between(batch + 1, len(shape))]
    indices = np.stack([d.indices(leading, size, "int64") for size in sizes], -1)
    d.op(d.tensor(shape), d.given(indices), batch_dims=batch or None)


@draws("Compress")
def _(d):
    shape = d.shape(1)
    axis = d.maybe(d.axis(len(shape)))
    length = int(np.prod(shape)) if axis is None else shape[axis]
    keep = d.tensor([max(length + d.pick([0, 0, -1, min(*shape, 1)]), 0)], "bool")
    d.op(d.tensor(shape), keep, axis=axis)


@draws("SequenceAt")
def _(d):
    shape = [size or 1 for size in d.shape(1)]
    axis = d.maybe(0, d.axis(len(shape)))
    size = shape[axis or 0]
    split = d.pick([None, 1, 1, 2, [1] * size, [size]])
    attributes = {"keepdims": d.between(0, 1)} | ({} if axis is None else {"axis": axis})
    splits = [] if split is None else [d.either(split)]
    pieces = d.SplitToSequence(d.tensor(shape, "float32"), *splits, **attributes)
    count = 1 if split == [size] else -(-size // 2) if split == 2 else size
    d.op(pieces, d.either(d.between(-count, count - 1), d.pick(["int32", "int64"])))


@draws("Reshape")
def _(d):
    shape = d.shape(0, 4)
    target = d.random.sample(shape, len(shape)) if d.between(0, 1) else list(shape)
    if len(target) > 1 and d.between(0, 1):
        target[-2:] = [target[-2] * target[-1]]
    target.insert(d.between(0, len(target)), 1) if d.between(0, 2) == 0 else None
    target = [
        0 if n in shape[a : a + 1] and d.between(0, 2) == 0 else n for a, n in enumerate(target)
    ]
    if target and d.between(0, 1):
        target[d.axis(len(target))] = -1
    # A length that is 0 only at run time is read as 0, where the tensor is empty anyway.
    allow = d.maybe(0, 1) if d.opset >= 14 else None
    given = d.either(target) if 0 in shape and not allow else d.lengths(target)
    d.op(d.tensor(shape), given, allowzero=allow)


@draws("Flatten")
def _(d):
    shape = d.shape(1)
    d.op(d.tensor(shape), axis=d.maybe(len(shape), d.axis(len(shape))))


@draws("Squeeze")
def _(d):
    shape = [d.pick([1, size]) for size in d.shape()]
    axes = [axis for axis in d.axes(len(shape)) if shape[axis] == 1]
    d.op(d.tensor(shape), d.maybe(d.either(axes), d.either(axes)))


@draws("Unsqueeze")
def _(d):
    shape, count = d.shape(), d.between(0, 2)
    d.op(d.tensor(shape), d.either(d.axes(len(shape) + count, count)[:count]))


@draws("Transpose")
def _(d):
    shape = d.shape(1, 4)
    d.op(d.tensor(shape), perm=d.maybe(d.random.sample(range(len(shape)), len(shape))))


@draws("Expand")
def _(d):
    shape = d.shape()
    if d.between(0, 3) == 0:  # to the count of a mask, as masked assignment does
        mask = d.tensor(d.shape(1, 2), "bool")
        count = d.ReduceSum(d.Reshape(d.Cast(mask, to=7), [-1]))
        d.op(d.Gather(d.NonZero(mask), 0), count)
    d.op(d.tensor(d.stretchable(shape)), d.lengths(d.stretchable(shape)))


@draws("Tile")
def _(d):
    shape = d.shape(0, 2)
    d.op(d.tensor(shape), d.lengths([d.between(0, 3) for _ in shape]))


@draws("Slice")
def _(d):
    shape = d.shape(1)
    axes = d.maybe(d.axes(len(shape), 1))
    count = len(axes or range(d.between(1, len(shape))))
    ends = [
        [d.pick([d.between(-7, 7)] * 2 + [0, -1, d.pick(FAR)]) for _ in range(count)] for _ in "se"
    ]
    steps = d.maybe(*[[d.pick([1, 1, 2, -1, -1, -2, d.pick(FAR)]) for _ in range(count)]] * 3)
    given = [None if items is None else np.array(items) for items in (axes, steps)]
    d.op(d.tensor(shape), *map(d.lengths if max(map(max, ends)) < 9 else d.either, ends), *given)


@draws("Split")
def _(d):
    shape = d.shape(1)
    axis, lengths = d.maybe(d.axis(len(shape))), [d.size() for _ in range(d.between(2, 3))]
    shape[axis or 0] = sum(lengths)
    split = d.maybe(d.lengths(lengths))
    count = None if split else len(lengths)
    d.op(d.tensor(shape), split, axis=axis, num_outputs=count, outputs=len(lengths))


@draws("Concat")
def _(d):
    shape, dtype = d.shape(1), d.dtype()
    axis = d.axis(len(shape))
    parts = []
    for _ in range(d.between(1, 3)):
        shape[axis] = d.size()
        parts.append(d.tensor(shape, dtype))
    if d.between(0, 2) == 0:  # one row, if there is any
        parts.insert(0, d.Slice(parts[0], [0], [1], [axis]))
    d.op(*parts, axis=axis)


@draws("Pad")
def _(d):
    shape, dtype = d.shape(1), d.dtype()
    axes = d.maybe(d.axes(len(shape), 1)) if d.opset >= 18 else None
    pads = d.lengths([d.pick([0, 0, 1, 2, -1]) for _ in range(2 * len(axes or shape))])
    fill = d.maybe(d.tensor(d.pick([[], [1]]), dtype))
    mode = d.maybe("constant", "constant", "edge", "reflect")
    d.op(d.tensor(shape, dtype), pads, fill, axes, mode=mode)


@draws("Resize")
def _(d):
    shape = [size or 10 for size in d.shape(1, 2)]
    factors = [d.pick([1, 1, 2, 2, 4, 3, 0.7, 1.5]) for _ in shape]
    sizes = d.maybe([max(int(n * factor), 1) for n, factor in zip(shape, factors, strict=True)])
    d.op(
        d.tensor(shape, "float32"),
        None,
        None if sizes else np.float32(factors),
        sizes and d.lengths(sizes),
        coordinate_transformation_mode=d.maybe(*["asymmetric"] * 5),
        nearest_mode=d.maybe(*["floor"] * 5),
        keep_aspect_ratio_policy=d.maybe("stretch", "stretch", "not_larger") if sizes else None,
    )


@draws("Shape")
def _(d):
    d.op(d.tensor(d.shape()), start=d.maybe(d.between(-5, 5)), end=d.maybe(d.between(-5, 5)))


@draws("ConstantOfShape")
def _(d):
    d.op(d.lengths(d.shape()), value=d.maybe(ir.tensor(d.numbers([1], d.pick(DTYPES)))))


@draws("Range")
def _(d):
    dtype = d.dtype()
    ends = [d.between(-6, 6), d.between(-6, 9), d.pick([1, 1, 2, 3, -1, -2])]
    if dtype.startswith("float"):
        ends = [end / 10 for end in ends]
    elif dtype == "int64" and d.between(0, 3) == 0:
        ends = [ends[0] + 2**55, ends[1] + 2**55, ends[2]]
    start, stop, step = (d.either(end, dtype) for end in ends)
    d.op(
        start, d.rows(d.tensor(d.shape(1))) if dtype == "int64" and 0 < ends[0] < 4 else stop, step
    )


@draws("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceMean")
def _(d):
    shape = d.shape()
    inputs, attributes = d.listed("axes", d.maybe(*[d.axes(len(shape))] * 3))
    attributes |= {"keepdims": d.maybe(0, 1), "noop_with_empty_axes": d.maybe(0, 1)}
    d.op(d.tensor(shape), *inputs, **attributes)


@draws("MatMul")
def _(d):
    batch, (rows, inner, columns), dtype = d.shape(0, 2), d.shape(3), d.dtype()
    left = d.pick([[inner], *[[*d.stretchable(batch), rows, inner]] * 3])
    right = d.pick([[inner], *[[*d.stretchable(batch), inner, columns]] * 3])
    d.op(d.tensor(left, dtype), d.tensor(right, dtype))


@draws("Gemm")
def _(d):
    (rows, inner, columns), a, b = d.shape(3), d.maybe(0, 1), d.maybe(0, 1)
    shapes = [rows, inner][:: -1 if a else 1], [inner, columns][:: -1 if b else 1]
    bias = d.maybe(d.tensor(d.stretchable([rows, columns]), "float32"))
    factors = {"alpha": d.maybe(1.0, 1.0, 2.0), "beta": d.maybe(0.0, 1.0, 2.0)}
    d.op(*(d.tensor(shape, "float32") for shape in shapes), bias, transA=a, transB=b, **factors)


@draws("Einsum")
def _(d):
    sizes, batch, dtype = {c: d.size() or 1 for c in "abZ"}, d.maybe([], [2], [3, 2]), d.dtype()
    # No size is 0, on which onnxruntime dies.
    terms = ["".join(d.random.choices("abZ", k=d.between(1, 2))) for _ in range(d.between(1, 3))]
    shapes = []
    for term in terms:
        own = {c: d.pick([size] * 5 + [1]) for c, size in sizes.items()}
        shapes.append([d.pick([n, n, 1]) for n in batch or ()] + [own[c] for c in term])
    letters, dots = sorted({*"".join(terms)}), "" if batch is None else "..."
    kept = "".join(d.random.sample(letters, d.between(0, len(letters))))
    equation = ", ".join(dots + term for term in terms) + d.pick(["", f"->{dots}{kept}"])
    d.op(*(d.tensor(shape, dtype) for shape in shapes), equation=equation)


@draws("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool")
def _(d):
    rank, channels, out = d.between(1, 2), d.between(1, 2), d.between(1, 2)
    kernel, strides, dilations, before, after = (
        [d.between(1, 3) for _ in range(rank)] for _ in range(5)
    )
    reach = [(size - 1) * step for size, step in zip(kernel, dilations, strict=True)]
    x = d.tensor(
        [d.between(d.op_type != "Conv", 2), channels, *(n + d.between(1, 4) for n in reach)],
        "float32",
    )
    padding = d.maybe(None, None, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    pads = None if padding not in (None, "NOTSET") else d.maybe([n - 1 for n in before + after])
    if d.op_type == "MaxPool" and pads:  # the reference takes them in another order than the spec
        pads = [pads[0]] * len(pads)
    weights = []
    if d.op_type.startswith("Conv"):
        sides = [out, channels] if d.op_type == "Conv" else [channels, out]
        weights = [d.tensor(sides + kernel, "float32"), d.maybe(d.tensor([out], "float32"))]
    d.op(
        x,
        *weights,
        kernel_shape=d.maybe(kernel) if weights else kernel,
        strides=d.maybe(strides),
        dilations=d.maybe(dilations),
        pads=pads,
        auto_pad=padding,
        ceil_mode=d.maybe(1),
    )


def _reduction(d):
    return d.maybe("none", "add", "add", "mul", *["max", "min"] * (d.opset >= 18))


def _places(d, count, size, repeats):
    """Even steps, or any. Without a reduction, a repeated place is undefined."""
    places = (
        d.random.choices(range(size), k=count) if repeats else d.random.sample(range(size), count)
    )
    return d.pick([places, places, sorted(places), list(range(min(count, size))) + places[size:]])


@draws("ScatterND")
def _(d):
    shape, reduction = [size or 1 for size in d.shape(1)], _reduction(d) if d.opset >= 16 else None
    depth, dtype = d.between(1, len(shape)), d.dtype()
    cells, repeats = int(np.prod(shape[:depth])), reduction not in (None, "none")
    leading = d.shape(0, 2)
    leading = leading if repeats or np.prod(leading) <= cells else [cells]
    places = np.array(_places(d, int(np.prod(leading)), cells, repeats), int)
    indices = np.stack(np.unravel_index(places, shape[:depth]), -1).reshape(*leading, depth)
    indices -= d.pick([0, 0, 1]) * np.array(shape[:depth])
    x, updates = (d.tensor(s, dtype, False) for s in (shape, leading + shape[depth:]))
    d.op(x, d.pick([d.given, d.constant])(indices), updates, reduction=reduction)


@draws("ScatterElements")
def _(d):
    shape, reduction = [size or 1 for size in d.shape(1)], _reduction(d) if d.opset >= 16 else None
    axis, dtype, repeats = d.maybe(d.axis(len(shape))), d.dtype(), reduction not in (None, "none")
    size, part = shape[axis or 0], [d.pick([n, n, n // 2]) for n in shape]
    count = part[axis or 0] = d.size() if repeats else d.between(0, size)
    line = [1] * len(shape)
    line[axis or 0] = count
    places = np.array(_places(d, count, size, repeats), int).reshape(line) - d.pick([0, 0, size])
    indices = d.pick([d.given, d.constant])(np.broadcast_to(places, part).copy())
    if d.between(0, 1):
        indices = d.Expand(d.given(places), part)
    x, updates = d.tensor(shape, dtype, False), d.tensor(part, dtype, False)
    if d.between(0, 2) == 0:
        updates = d.Expand(d.tensor(d.stretchable(part), dtype, False), d.Shape(indices))
    d.op(x, indices, updates, axis=axis, reduction=reduction)


@draws("Unique")
def _(d):
    shape = d.shape(1, 2)
    if len(shape) > 1:  # onnxruntime dies on empty slices
        shape = [size or 1 for size in shape]
    x = d.tensor(shape, d.pick(["int64", "int64", "int8", "float32"]))
    d.op(x, axis=d.maybe(d.axis(len(shape))), sorted=d.maybe(0, 1), outputs=4)


@draws("TopK")
def _(d):
    shape = d.pick([d.shape(1), [d.size()]])
    x, axis = d.tensor(shape), d.maybe(d.axis(len(shape)))
    count = d.either([d.between(0, shape[-1 if axis is None else axis])])
    count = d.Shape(x) if len(shape) == 1 and d.between(0, 2) else count
    _, order = d.op(x, count, axis=axis, largest=d.maybe(0, 1), outputs=2)
    d.op(order, count, axis=axis, largest=d.maybe(0, 0), outputs=2)


@draws("OneHot")
def _(d):
    shape = d.shape(0, 2)
    indices = d.given(d.indices(shape, 5, "int64"))
    d.op(indices, d.between(1, 4), d.tensor([2], "float32"), axis=d.maybe(d.axis(len(shape) + 1)))


@draws("Trilu")
def _(d):
    d.op(d.tensor(d.shape(2)), d.maybe(d.either(d.between(-3, 3))), upper=d.maybe(0))


@draws("EyeLike")
def _(d):
    d.op(d.tensor(d.shape(2, 2)), k=d.maybe(-1, 1), dtype=d.maybe(1, 7))


@draws("DequantizeLinear")
def _(d):
    shape, dtype = d.shape(2), d.pick(["int8", "uint8"])
    axis = d.axis(len(shape))
    sizes = d.pick([[], [shape[axis]]])
    operands = d.tensor(shape, dtype), d.tensor(sizes, "float32"), d.maybe(d.tensor(sizes, dtype))
    d.op(*operands, axis=axis)


@draws("Attention")
def _(d):
    batch, shared, rows, keys = (d.between(1, 3) for _ in range(4))
    heads, is_flat = shared * d.between(1, 2), d.between(0, 1)
    sides = (heads, rows, 2), (shared, keys, 2), (shared, keys, 3)
    shapes = [[batch, n, h * c] if is_flat else [batch, h, n, c] for h, n, c in sides]
    masked = [*d.stretchable([batch, heads]), rows, d.pick([keys, keys, keys, max(keys - 1, 1)])]
    d.op(
        *(d.given(d.numbers(shape, "float32") % 2) for shape in shapes),
        d.maybe(d.tensor(masked, "bool"), d.tensor(masked, "float32")),
        q_num_heads=heads if is_flat else None,
        kv_num_heads=shared if is_flat else None,
        scale=d.maybe(0.5, 0.5, 0.0),
        is_causal=d.maybe(0, 0, 1),
    )
