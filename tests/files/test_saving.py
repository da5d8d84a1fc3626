"""No file is lost or damaged, whatever the names are and wherever a save stops."""

import errno
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from building import TESTDATA, assert_same_outputs, voxels
from filing import contents, conv_model, set_entry

import companionforge_rewrite as cf
from companionforge_rewrite import cli, files
from companionforge_rewrite.errors import ModelError


def test_the_output_stands_alone_and_a_rerun_adds_no_file(folder):
    (folder / "far").mkdir()
    for _ in range(2):
        cf.optimize_file("in.onnx", "far/out.onnx")
    (folder / "in.onnx.data").unlink()
    assert sorted(path.name for path in (folder / "far").iterdir()) == ["out.onnx", "out.onnx.data"]
    assert_same_outputs(conv_model(), "far/out.onnx", [voxels()])


def test_in_place_leaves_the_old_weights_and_a_second_pass_changes_nothing(folder):
    weights = (folder / "in.onnx.data").read_bytes()
    cf.optimize_file("in.onnx", "in.onnx")
    assert (folder / "in.onnx.data").read_bytes() == weights
    assert_same_outputs(conv_model(), "in.onnx", [voxels()])
    once = contents(folder)
    cf.optimize_file("in.onnx", "in.onnx")
    assert contents(folder) == once


@pytest.mark.parametrize("name", ["w.data", "./w.data", "link", "here/w.data", "../work/w.data"])
def test_no_name_of_the_weights_is_written(folder, name):
    Path("in.onnx.data").rename("w.data")
    set_entry("location", "link")
    Path("link").symlink_to("w.data")
    Path("here").symlink_to(".")
    with pytest.raises(ModelError, match="holds the weights"):
        cf.optimize_file("in.onnx", name)
    cf.optimize_file("in.onnx", "w")  # whose own weights would go to w.data
    assert_same_outputs(conv_model(), "in.onnx", [voxels()])
    assert_same_outputs(conv_model(), "w", [voxels()])


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("w.json", "optimize in.onnx --dry-run --report"),
        ("w.json", "snapshot in.onnx -o"),
        ("w.html", "diff in.onnx in.onnx -o"),
        ("w.npz", "run in.onnx --inputs feed.npz -o"),
    ],
)
def test_no_command_writes_over_weights(folder, capsys, name, command):
    np.savez("feed.npz", **voxels())
    Path("in.onnx.data").rename(name)
    set_entry("location", name)
    before = contents(folder)
    assert cli.main([*command.split(), name]) == 2
    assert "holds the weights" in capsys.readouterr().err
    assert contents(folder) == before


def test_weights_that_another_run_wrote_meanwhile_are_neither_used_nor_replaced(folder):
    rival = Path("out.onnx.data")
    with pytest.raises(ModelError, match="meanwhile"):
        files.save(
            files.load(Path("in.onnx")),
            Path("out.onnx"),
            external=True,
            check=lambda _: rival.write_text("theirs"),
        )
    assert (rival.read_text(), Path("out.onnx").exists()) == ("theirs", False)


def changed_model():
    model = files.load(Path("in.onnx"))
    cf.optimize(model)
    return model


def save_watched(model, on_step):
    """Save in place, with a call before each use of the operating system or of a file."""

    def watch(frame, event, function):
        owner = type(getattr(function, "__self__", None)).__module__
        if event == "c_call" and {owner, function.__module__} & {"posix", "io", "_io"}:
            on_step(function.__name__)

    sys.setprofile(watch)
    try:
        files.save(model, Path("in.onnx"), external=True)
    finally:
        sys.setprofile(None)


def whole_model():
    return onnx.load("in.onnx").SerializeToString()


def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(folder):
    """What is on the disk before a step is what a kill there would leave."""
    old, states = whole_model(), []
    save_watched(changed_model(), lambda step: states.append((step, whole_model())))
    assert [state for state, _ in itertools.groupby(x for _, x in states)] == [old, whole_model()]
    steps = [step for step, _ in states if step in ("fsync", "replace")]
    assert steps[-6:] == ["fsync", "replace", "fsync"] * 2  # the weights, then the model


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_fault_at_any_step_leaves_the_old_model_or_the_new(folder, fault):
    before, old, model, steps = contents(folder), whole_model(), changed_model(), []
    save_watched(model.clone(), steps.append)
    new, outcomes = whole_model(), set()
    for failing in (number for number, step in enumerate(steps) if step != "fspath"):
        for path in folder.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for path, content in before.items():
            path.write_bytes(content)

        def step(_, numbers=itertools.count(-failing)):  # noqa: B008
            if next(numbers) == 0:
                raise fault

        try:
            save_watched(model.clone(), step)
        except (ModelError, OSError, KeyboardInterrupt):
            outcomes.add(whole_model())
        else:
            assert whole_model() == new
        assert Path("in.onnx.data").read_bytes() == before[folder / "in.onnx.data"]
    assert outcomes - {new} == {old}


@pytest.mark.parametrize("room", [0, 100, 2000])
@pytest.mark.parametrize("external", [False, True])
def test_a_write_that_really_runs_out_of_room_changes_nothing(folder, room, external):
    before, model = contents(folder), changed_model()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(ModelError, match=r"cannot write in\.onnx"):
            files.save(model, Path("in.onnx"), external=external)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(folder) == before


KILLED = """
import os, signal, sys
from pathlib import Path
import companionforge_rewrite as cf

for number, source in enumerate(sys.argv[1:]):
    cf.optimize_file(source, f"{os.environ['PYTHONHASHSEED']}/{number}.onnx")

def kill_between_the_renames(event, arguments):
    if event == "os.rename" and str(arguments[1]) == "in.onnx":
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_between_the_renames)
cf.optimize_file("in.onnx", "in.onnx")
"""


def test_hash_seeds_a_second_pass_and_a_real_kill_change_no_byte(folder):
    """One test, since starting a process is most of what each would cost."""
    families = [sorted(TESTDATA.glob(f"{name}/*/*.onnx"))[0] for name in ("mesh", "resample")]
    sources, old = ["in.onnx", TESTDATA / "demo/block.onnx", *families], whole_model()
    for seed in "12":
        Path(seed).mkdir()
        command = [sys.executable, "-c", KILLED, *sources]
        status = subprocess.run(command, env={**os.environ, "PYTHONHASHSEED": seed}).returncode
        assert (status, whole_model()) == (-signal.SIGKILL, old)
    first = contents(Path("1"))
    assert first == {Path("1", path.name): x for path, x in contents(Path("2")).items()}
    for path in Path("1").glob("*.onnx"):
        assert not cf.optimize_file(path, path).changed
    assert contents(Path("1")) == first
