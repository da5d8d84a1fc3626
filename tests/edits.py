"""Disguises, which leave a model the same under `diff`, and single edits, which do not."""

import collections
import copy

import numpy as np
import onnx
from onnx import helper, numpy_helper


def graphs_of(model):
    graphs = [model.graph]
    for graph in graphs:
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    return graphs


def _refill(field, items):
    items = [copy.deepcopy(item) for item in items]
    del field[:]
    field.extend(items)


def _shuffle(field, random):
    _refill(field, random.sample(list(field), len(field)))


def disguised(model, random):
    """New names and order, constants stored the other way, defaults written out, new metadata."""
    model = copy.deepcopy(model)
    kept = ["", *(value.name for value in (*model.graph.input, *model.graph.output))]
    names = collections.defaultdict(lambda: f"v{random.getrandbits(60)}", {n: n for n in kept})
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    for graph in reversed(graphs_of(model)):  # inner ones first, as shuffling copies them
        _store_constants_otherwise(graph, random)
        for node in graph.node:
            node.name, node.doc_string = f"n{random.getrandbits(30)}", "new"
            node.input[:] = [names[name] for name in node.input]
            node.output[:] = [names[name] for name in node.output]
            if not node.domain and random.random() < 0.5:
                _write_defaults(node, opset)
        for value in (*graph.input, *graph.output, *graph.initializer):
            value.name = names[value.name]
        del graph.value_info[:]
        _shuffle(graph.node, random)
        _shuffle(graph.initializer, random)
    model.producer_name, model.graph.name, model.model_version = "other", "other", 7
    return model


def _store_constants_otherwise(graph, random):
    nodes, tensors = [], []
    for node in graph.node:
        if (
            node.op_type == "Constant"
            and node.attribute[0].name == "value"
            and random.random() < 0.5
        ):
            tensors.append(node.attribute[0].t)
            tensors[-1].name = node.output[0]
        else:
            nodes.append(node)
    for tensor in graph.initializer:
        if random.random() < 0.5 and all(tensor.name != value.name for value in graph.input):
            nodes.append(helper.make_node("Constant", [], [tensor.name], value=tensor))
        else:
            tensors.append(tensor)
    _refill(graph.initializer, tensors)
    _refill(graph.node, nodes)


def _write_defaults(node, opset):
    given = {attribute.name for attribute in node.attribute}
    for name, declared in onnx.defs.get_schema(node.op_type, opset).attributes.items():
        if name not in given and declared.default_value.type:
            node.attribute.append(declared.default_value)


def _ops(graph):
    return [node for node in graph.node if node.op_type != "Constant"]


def _tensors(graph):
    constants = (node.attribute[0].t for node in graph.node if node.op_type == "Constant")
    return [t for t in (*graph.initializer, *constants) if t.data_type and 0 not in t.dims]


def _producers(graph):
    """The op behind each computed value. Values of unequal ops cannot stand in for each other."""
    return {name: node.op_type for node in _ops(graph) for name in node.output if name}


def _slots(graph):
    known = _producers(graph)
    return [(node, n) for node in _ops(graph) for n, name in enumerate(node.input) if name in known]


def _edit_tensor(graph, random, edit):
    tensor = random.choice(_tensors(graph))
    tensor.CopyFrom(
        numpy_helper.from_array(edit(numpy_helper.to_array(tensor).copy()), tensor.name)
    )


def change_op(graph, random):
    random.choice(_ops(graph)).op_type = "Celu"


def change_attribute(graph, random):
    random.choice([a for n in _ops(graph) for a in n.attribute if a.type == a.INT]).i += 1


def change_one_bit(graph, random):
    def flip(array):
        array.reshape(-1).view(np.uint8)[random.randrange(array.size) * array.itemsize] ^= 1
        return array

    _edit_tensor(graph, random, flip)


def change_dtype(graph, random):
    _edit_tensor(graph, random, lambda array: (array > 0).astype(np.uint16))


def change_shape(graph, random):
    _edit_tensor(graph, random, lambda array: array[None])


def swap_operands(graph, random):
    known = _producers(graph)
    nodes = [node for node in _ops(graph) if len({known.get(x) for x in node.input[:2]}) == 2]
    node = random.choice(nodes)
    node.input[:2] = node.input[1::-1]


def rewire(graph, random):
    known = _producers(graph)
    node, slot = random.choice(_slots(graph))
    earlier = list(known)[: list(known).index(node.input[slot])]
    node.input[slot] = random.choice([x for x in earlier if known[x] != known[node.input[slot]]])


def _insert_before(graph, node, slot, new):
    new.output[:] = [f"{name}_{len(graph.node)}" for name in new.output]
    node.input[slot] = f"{node.input[slot]}_{len(graph.node)}"
    graph.node.insert(list(graph.node).index(node), new)


def insert_node(graph, random):
    node, slot = random.choice(_slots(graph))
    _insert_before(graph, node, slot, helper.make_node("Neg", *[[node.input[slot]]] * 2))


def duplicate_shared_node(graph, random):
    slots = _slots(graph)
    uses = collections.Counter(node.input[slot] for node, slot in slots)
    plain = {n.output[0]: n for n in _ops(graph) if len(n.output) == 1 and n.op_type != "If"}
    shared = [(n, s) for n, s in slots if uses[n.input[s]] > 1 and n.input[s] in plain]
    node, slot = random.choice(shared)
    _insert_before(graph, node, slot, copy.deepcopy(plain[node.input[slot]]))


def remove_node(graph, random):
    read = {name for node in graph.node for name in node.input}
    read -= {value.name for value in graph.output}
    read -= {x for n in graph.node for a in n.attribute for m in a.g.node for x in m.input}
    gone = random.choice(
        [n for n in _ops(graph) if len(n.input) == len(n.output) == 1 and n.output[0] in read]
    )
    for node in graph.node:
        node.input[:] = [gone.input[0] if name == gone.output[0] else name for name in node.input]
    graph.node.remove(gone)


EDITS = (
    change_op,
    change_attribute,
    change_one_bit,
    change_dtype,
    change_shape,
    swap_operands,
    rewire,
    insert_node,
    duplicate_shared_node,
    remove_node,
)


def edited(model, edit, random):
    """A copy with the edit in one of its graphs, or None if that has no place for it."""
    model = copy.deepcopy(model)
    try:
        edit(random.choice([model.graph, random.choice(graphs_of(model))]), random)
    except IndexError:
        return None
    return model


def repeated_blocks(count):
    """Blocks of five nodes that nothing tells apart: two equal branches, and the same weight."""
    nodes = []
    for n in range(count):
        nodes += [
            helper.make_node("MatMul", [f"x{n}", "w"], [f"a{n}"]),
            helper.make_node("MatMul", [f"x{n}", "w"], [f"b{n}"]),
            helper.make_node("Mul", [f"a{n}", f"b{n}"], [f"c{n}"]),
            helper.make_node("Softmax", [f"c{n}"], [f"d{n}"], axis=0),
            helper.make_node("Add", [f"x{n}", f"d{n}"], [f"x{n + 1}"]),
        ]
    first, last = (
        helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, ["n", 4]) for n in (0, count)
    )
    weight = numpy_helper.from_array(np.eye(4, dtype=np.float32), "w")
    graph = helper.make_graph(nodes, "blocks", [first], [last], [weight])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
