"""Small edits of a model: a constant, an axis, a bound, an operand or an op."""

import numpy as np
import onnx
from building import assert_same_outputs, run_original

import companionforge_rewrite as cf

NEAR_OPS = [
    ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"),
    ("Add", "Sub", "Mul"),
    ("And", "Or"),
    ("Max", "Min"),
    ("ReduceMin", "ReduceMax"),
]


def _tensors(graph):
    constants = (a.t for node in graph.node for a in node.attribute if a.HasField("t"))
    return [tensor for tensor in (*graph.initializer, *constants) if 0 not in tensor.dims]


def _pick(random, options):
    return options[random.integers(len(options))] if len(options) else None


def change_constant(graph, random):
    is_weight = lambda t: t.data_type in (1, 10) and np.prod(t.dims) > 1  # noqa: E731
    if (tensor := _pick(random, [t for t in _tensors(graph) if not is_weight(t)])) is None:
        return None
    array = onnx.numpy_helper.to_array(tensor).copy()
    place = random.integers(array.size)
    old = array.flat[place].item()
    steps = [old + 1, old - 1, 0 if old else 2, -old if abs(old) < 2**31 else 1]
    array.flat[place] = np.array(not old if array.dtype == bool else _pick(random, steps)).astype(
        array.dtype
    )
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    return f"constant {tensor.name}[{place}] from {old} to {array.flat[place]}"


def change_attribute(graph, random):
    fixed = ("to", "allowzero", "batch_dims", "sorted")
    options = [
        (n, a)
        for n in graph.node
        for a in n.attribute
        if a.name not in fixed and (a.ints or a.HasField("i"))
    ]
    if not options:
        return None
    node, attribute = _pick(random, options)
    if attribute.ints:
        attribute.ints[:] = random.permutation(attribute.ints).tolist()
    else:
        attribute.i = int(_pick(random, [axis for axis in (-1, 0, 1) if axis != attribute.i]))
    return f"{attribute.name} of {node.output[0]} to {onnx.helper.get_attribute_value(attribute)}"


def change_op(graph, random):
    options = [(node, group) for node in graph.node for group in NEAR_OPS if node.op_type in group]
    if not options:
        return None
    node, group = _pick(random, options)
    node.op_type = _pick(random, [op_type for op_type in group if op_type != node.op_type])
    return f"{node.output[0]} to {node.op_type}"


def change_operand(graph, random):
    """Swap two inputs, or skip the node that made one."""
    producers = {output: node for node in graph.node for output in node.output if node.input}
    node = _pick(random, [node for node in graph.node if node.input])
    slot = int(random.integers(len(node.input)))
    if random.random() < 0.3:
        node.input[slot - 1], node.input[slot] = node.input[slot], node.input[slot - 1]
    elif node.input[slot] in producers:
        node.input[slot] = _pick(random, producers[node.input[slot]].input)
    return f"input {slot} of {node.output[0]} to {node.input[slot]}"


def check_mutant(model, feeds, seed, tolerance=1e-3):
    """Fuse a mutant, and compare it on each input that it runs on. Return what came of it."""
    random = np.random.default_rng(seed)
    mutant, fused = onnx.ModelProto(), onnx.ModelProto()
    mutant.CopyFrom(model)
    del mutant.graph.value_info[:]
    for output in mutant.graph.output:
        output.type.tensor_type.ClearField("shape")
    edit = _pick(
        random, [change_constant, change_constant, change_attribute, change_op, change_operand]
    )
    what = edit(mutant.graph, random)
    fused.CopyFrom(mutant)
    report = cf.optimize(fused)  # even one that is invalid must not crash the pass
    outcome = "invalid"
    for feed in feeds if what and report.layers else ():
        try:
            wanted = run_original(mutant, feed)
        except Exception:
            continue
        if not all(np.isfinite(output).all() for output in wanted):
            continue
        try:
            assert_same_outputs(mutant, fused, [feed], tolerance)
            outcome = "fused"
        except cf.InputError as error:
            outcome = f"refused after {what}: {error}"
        except Exception as error:
            raise AssertionError(f"seed {seed} changed {what}") from error
    return outcome if report.layers else "left"
