"""What every command refuses, and the layouts of external data that it takes."""

import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import spellings as s
from building import assert_same_outputs, voxels
from filing import contents, conv_model, edit, set_entry

import companionforge_rewrite as cf
from companionforge_rewrite import cli, files
from companionforge_rewrite.errors import ModelError

COMMANDS = [
    "optimize in.onnx -o out.onnx",
    "explain in.onnx",
    "verify in.onnx in.onnx",
    "run in.onnx --inputs feed.npz -o out.npz",
    "bench in.onnx in.onnx",
    "inspect in.onnx",
    "diff in.onnx in.onnx",
    "snapshot in.onnx",
]
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4000\n"


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def write(content, name="in.onnx"):
    return lambda: Path(name).write_bytes(content)


def checkpoint():
    with zipfile.ZipFile("in.onnx", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(Marker()))


def link_out():
    Path("in.onnx.data").rename("../secret")
    Path("in.onnx.data").symlink_to("../secret")


def embedded(graph):
    return next(t for t in graph.initializer if t.raw_data and not t.external_data)


def close_a_cycle(graph):
    graph.node[0].input[0] = graph.node[-1].output[0]


FAULTS = {
    "absent": (lambda: Path("in.onnx").unlink(), "cannot read in.onnx"),
    "empty": (write(b""), "it is empty"),
    "truncated": (lambda: os.truncate("in.onnx", 500), "truncated"),
    "pointer": (write(POINTER), "Git LFS pointer"),
    "checkpoint": (checkpoint, "PyTorch checkpoint"),
    "old checkpoint": (write(pickle.dumps(Marker(), 2)), "PyTorch checkpoint"),
    "safetensors": (write((2).to_bytes(8, "little") + b'{"w":{}}'), "safetensors"),
    "web page": (write(b"\n<!DOCTYPE html>"), "web page"),
    "no weights": (lambda: Path("in.onnx.data").unlink(), "no file 'in.onnx.data'"),
    "short weights": (write(b"short", "in.onnx.data"), "too short"),
    "pointer for weights": (write(POINTER, "in.onnx.data"), "Git LFS pointer"),
    "short length": (lambda: set_entry("length", 8), "too short"),
    "negative offset": (lambda: set_entry("offset", -4), "offset"),
    "no data": (lambda: edit(lambda g: embedded(g).ClearField("raw_data")), "is missing"),
    "short data": (lambda: edit(lambda g: embedded(g).dims.append(2)), "is too short"),
    "link out": (link_out, "outside the model's folder"),
    "hard link": (lambda: os.link("in.onnx.data", "../secret"), "hard link"),
    "dangling": (lambda: edit(lambda g: g.node.pop(0)), "which nothing provides"),
    "cycle": (lambda: edit(close_a_cycle), "has a cycle through"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_every_command_names_the_cause_in_one_line_and_changes_nothing(folder, capsys, fault):
    damage, message = FAULTS[fault]
    np.savez("feed.npz", **voxels())
    Path("out.onnx").write_text("precious")
    damage()
    before = contents(folder)
    for command in COMMANDS:
        assert cli.main(command.split()) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line, command
    with pytest.raises(ModelError, match=message):
        cf.create_session("in.onnx")
    assert contents(folder) == before


def test_no_library_adds_a_line_of_its_own(folder):
    edit(lambda graph: graph.node.pop(0))
    command = [sys.executable, "-m", "companionforge_rewrite", "snapshot", "in.onnx"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)


def test_a_file_cut_at_any_byte_is_refused(tmp_path):
    g, feats, _ = s.start()
    whole, path = g.model(g.Add(feats, g.weight(4))).SerializeToString(), tmp_path / "cut.onnx"
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ModelError, match=r"empty|truncated"):
            files.load(path)


@pytest.mark.parametrize("location", ["../w", "sub/../../w", "..\\w", "up/w", "{outer}/w"])
@pytest.mark.parametrize(
    "typed", ["in.onnx", "../work/in.onnx", "{outer}/work/in.onnx", "up/alias/in.onnx"]
)
def test_weights_outside_are_refused_however_the_path_was_typed(folder, location, typed):
    shutil.copy("in.onnx.data", "../w")
    Path("sub").mkdir()
    Path("up").symlink_to("..")
    Path("../alias").symlink_to("work")
    set_entry("location", location.format(outer=folder.parent))
    with pytest.raises(ModelError, match="outside the model's folder"):
        files.load(Path(typed.format(outer=folder.parent)))


@pytest.fixture
def cached(folder):
    """The model as a Hugging Face cache holds it."""
    snapshot = Path("snapshots/main/onnx")
    snapshot.mkdir(parents=True)
    Path("blobs").mkdir()
    for name, blob in (("in.onnx", "blobs/aa"), ("in.onnx.data", "blobs/bb")):
        Path(name).rename(blob)
        (snapshot / name).symlink_to(f"../../../{blob}")
    return snapshot / "in.onnx"


def test_a_hugging_face_snapshot_works_and_its_blobs_stay(cached):
    blobs = contents(Path("blobs"))
    assert_same_outputs(conv_model(), cached, [voxels()])
    assert cf.inspect(cached).weights.external_bytes == 5 * 27 * 4 * 4
    assert cf.optimize_file(cached, "out.onnx", verify=[voxels()]).verified
    with pytest.raises(ModelError, match="holds the weights"):
        cf.optimize_file(cached, "blobs/bb")
    cf.optimize_file(cached, cached)
    assert contents(Path("blobs")) == blobs
    shutil.rmtree("blobs")
    assert not cf.diff(cached, "out.onnx").changes


def test_a_snapshot_gives_no_way_out_of_the_blobs(cached):
    Path("blobs/bb").rename("secret")
    Path("blobs/bb").symlink_to("../secret")
    with pytest.raises(ModelError, match="outside"):
        files.load(cached)


def test_weights_in_a_subfolder_and_nodes_out_of_order_are_taken(folder):
    Path("sub").mkdir()
    Path("in.onnx.data").rename("sub/w")
    set_entry("location", "sub/w")
    edit(lambda graph: graph.node.reverse())
    assert cf.optimize_file("in.onnx", "out.onnx").counts == {"SparseConv3D": 1}
    onnx.checker.check_model("out.onnx")
    assert_same_outputs(conv_model(), "out.onnx", [voxels()])
