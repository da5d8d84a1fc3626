"""A model to keep in files, and ways to look at folders and to edit those files."""

from pathlib import Path

import onnx
import spellings as s


def conv_model():
    """Its weight needs a new layout, so the fused model has other data."""
    g, feats, coords = s.start()
    rows = s.masked_rows(g, feats, s.checked_table(g, coords))
    return g.model(g.Add(g.MatMul(g.Flatten(rows), g.weight(27 * 4, 5)), g.weight(5)))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def edit(change, path="in.onnx"):
    model = onnx.load(path, load_external_data=False)
    change(model.graph)
    Path(path).write_bytes(model.SerializeToString())


def set_entry(key, value, path="in.onnx"):
    """Change where the external weights are said to be."""

    def change(graph):
        for entry in (entry for tensor in graph.initializer for entry in tensor.external_data):
            entry.value = str(value) if entry.key == key else entry.value

    edit(change, path)
