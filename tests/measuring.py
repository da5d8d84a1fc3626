"""What onnxruntime really does with a model, to hold `inspect` against."""

import onnx
import onnxruntime as ort

import companionforge_rewrite as cf

VIEWS = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
FILLS = {"ConstantOfShape", "Expand", "Range", "Tile"}


def _options():
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return options


def opens(model):
    try:
        ort.InferenceSession(model.SerializeToString(), _options(), enable_fallback=False)
    except Exception:
        return False
    return True


def dims_of(model, feed):
    return {
        dim.dim_param: size
        for value in model.graph.input
        if value.name in feed
        for dim, size in zip(value.type.tensor_type.shape.dim, feed[value.name].shape, strict=True)
        if dim.dim_param
    }


def tensors_of(model, feed):
    """Every value of the main graph in one run."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    names = [name for node in model.graph.node for name in node.output if name]
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = _options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    feed = {value.name: feed[value.name] for value in model.graph.input if value.name in feed}
    return feed | dict(zip(names, cf.create_session(exposed, options).run(None, feed), strict=True))


def _reads(node):
    inner = [n for attribute in node.attribute for n in attribute.g.node]
    return [name for name in node.input if name] + [name for n in inner for name in _reads(n)]


def measure(model, feed):
    """The peak bytes of a run's live tensors, and each size that `inspect` leaves open."""
    tensors, graph = tensors_of(model, feed), model.graph
    constants = {tensor.name for tensor in graph.initializer}
    buffer, needed_until = {}, {}
    for step, node in enumerate(graph.node):
        needed_until |= {buffer.get(name, name): step for name in _reads(node)}
        if constants.issuperset(_reads(node)) and node.op_type not in FILLS:
            constants.update(node.output)
        elif node.op_type in VIEWS:
            buffer[node.output[0]] = buffer.get(node.input[0], node.input[0])
    ends = [value.name for value in (*graph.input, *graph.output)]
    needed_until |= {buffer.get(name, name): len(graph.node) for name in ends}
    live, peak = {value.name for value in graph.input} - constants, 0
    for step, node in enumerate(graph.node):
        live |= set(node.output) - constants - buffer.keys() - {""}
        parts = (t if isinstance(t, list) else [t] for t in map(tensors.get, live))
        peak = max(peak, sum(array.nbytes for part in parts for array in part))
        live = {name for name in live if needed_until.get(name, step) > step}
    sizes = cf.inspect(model, dims_of(model, feed)).memory.sizes
    return peak, {s.name: tensors[s.tensor].shape[s.axis] for s in sizes if s.tensor in tensors}
