"""What must hold of an installed package. `.ci/install` runs this outside the checkout."""

import json
import os
import subprocess
import sys
from importlib import metadata, resources
from pathlib import Path

import numpy as np
import onnxruntime as ort

import companionforge_rewrite as cf

CHECKOUT = Path(os.environ["CHECKOUT"])
CASE = CHECKOUT / "testdata/resample/subdivide_expand"
SHIPPED = {path.as_posix() for path in metadata.files("companionforge-rewrite")}


def test_every_source_file_ships_under_our_own_names():
    assert Path(cf.__file__).is_relative_to(sys.prefix)
    packages = {"companionforge_rewrite": "companionforge_rewrite", "rules": "companionforge_rules"}
    for folder, package in packages.items():
        for pattern in ("*.py", "*.pyi", "*.json"):
            for path in (CHECKOUT / folder).rglob(pattern):
                assert f"{package}/{path.relative_to(CHECKOUT / folder).as_posix()}" in SHIPPED
        assert f"{package}/py.typed" in SHIPPED
    tops = {name.split("/")[0] for name in SHIPPED if ".dist-info/" not in name}
    assert tops == {"..", *packages.values()}  # the first holds the command


def test_every_public_name_loads():
    assert all(getattr(cf, name) for name in cf.__all__)
    assert "torch" not in metadata.packages_distributions()


def test_the_command_fuses_and_the_result_runs(assert_same_graph):
    command = Path(sys.executable).with_name("cf-rewrite")
    subprocess.run([command, "optimize", CASE / "dynamo.onnx", "-o", "fused.onnx"], check=True)
    original, fused = ort.InferenceSession(CASE / "dynamo.onnx"), cf.create_session("fused.onnx")
    feed = {x.name: np.load(CASE / "feed_0.npz")[x.name] for x in original.get_inputs()}
    np.testing.assert_equal(fused.run(None, feed), original.run(None, feed))

    difference = cf.diff(CASE / "dynamo.onnx", "fused.onnx")
    assert "SparseSubdivide" in difference.to_html()
    schema = json.loads((resources.files(cf) / "diffing/diff.schema.json").read_text())
    assert json.loads(difference.to_json()).keys() >= set(schema["required"])
    cf.snapshot("fused.onnx", "fused.graph.json")
    assert_same_graph("fused.onnx", "fused.graph.json")
