"""The commands, the formats, the pytest fixture, and the recipes in the docs."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import xml.etree.ElementTree as ET
from importlib import resources
from pathlib import Path

import edits
import jsonschema
import numpy as np
import onnx
import pytest
from building import TESTDATA

import companionforge_rewrite as cf
from companionforge_rewrite.cli import main
from companionforge_rewrite.diffing import ChangeKind

DOCS = TESTDATA.parent / "docs"
PAGE = (DOCS / "diff.md").read_text("utf-8")
NASTY = "<script>&`@team` |\x1b[2J\n# "


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    shutil.copy(TESTDATA / "demo/block.onnx", folder / "model.onnx")
    cf.optimize_file(folder / "model.onnx", folder / "fused.onnx")
    cf.snapshot(folder / "fused.onnx", folder / "model.graph.json")
    return folder


@pytest.fixture(autouse=True)
def folder(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def shell(script):
    return subprocess.run(["bash", "-ec", script], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("diff model.graph.json fused.onnx", 0),
        ("diff model.onnx fused.onnx", 1),
        ("diff model.onnx fused.onnx --fail-on lost-fusions", 0),
        ("diff fused.onnx model.onnx --fail-on interface", 0),
        ("diff fused.onnx model.onnx --fail-on interface --fail-on lost-fusions", 1),
        ("diff fused.onnx model.onnx --fail-on none", 0),
        ("diff fused.onnx missing.onnx --fail-on none", 2),
        ("diff fused.onnx missing.json", 2),
        ("diff fused.onnx fused.onnx --atol -1", 2),
        ("diff fused.onnx fused.onnx --rtol nan", 2),
        ("diff model.graph.json fused.onnx -o model.graph.json", 2),
        ("diff model.graph.json fused.onnx -o model.onnx", 2),
        ("snapshot model.onnx -o fused.onnx", 2),
        ("snapshot model.graph.json -o model.graph.json", 2),
    ],
)
def test_exit_status_and_no_input_is_touched(command, status, originals):
    assert main(command.split()) == status
    assert all(path.read_bytes() == Path(path.name).read_bytes() for path in originals.iterdir())


def test_onnx_json_is_a_model():
    onnx.save(onnx.load("fused.onnx"), "fused.json")
    assert cf.diff("fused.json", "model.graph.json").same


def test_the_text_is_as_in_the_docs_and_coloured_on_a_terminal(capsys, monkeypatch):
    main(["diff", "fused.onnx", "model.onnx"])
    assert capsys.readouterr().out.startswith(re.search(r"\$ .*?\n(.*?)\.\.\.\n```", PAGE, re.S)[1])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    main(["diff", "fused.onnx", "model.onnx"])
    assert "\x1b[1;31mlost fusion\x1b[0m" in capsys.readouterr().out


def test_json_follows_its_schema(capsys):
    schema = json.loads((resources.files(cf) / "diffing/diff.schema.json").read_text())
    assert schema["$defs"]["kind"]["enum"] == list(ChangeKind)
    model = onnx.load("model.onnx")
    weight = next(tensor for tensor in model.graph.initializer if list(tensor.dims) == [96])
    weight.raw_data = np.float32(np.nan).tobytes() + weight.raw_data[4:]
    onnx.save(model, "model.onnx")
    main(["diff", "fused.onnx", "model.onnx", "--format", "json"])
    content = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    jsonschema.validate(content, schema)
    assert content["counts"] == {"lost_fusion": 2, "version": 1, "weight": 1}
    assert content["changes"][0]["before"][0]["op"] == "com.companionforge::SparseConv3D"
    assert content["changes"][-1]["largest_difference"] == "inf"


def test_the_page_draws_both_sides_and_needs_nothing_else():
    assert main(["diff", "fused.onnx", "model.onnx", "-o", "diff.html"]) == 1
    page = Path("diff.html").read_text("utf-8")
    assert not re.search(r"<script|<link|src=|href=|url\(", page)
    drawings = [ET.fromstring(svg) for svg in re.findall("<svg.*?</svg>", page, re.S)]
    marked = [[g.findtext("text") for g in svg.findall("g[@class='marked']")] for svg in drawings]
    assert [len(titles) for titles in marked] == [2, 50, 7, 27]
    tops = {g.findtext("text"): float(g.find("rect").get("y")) for g in drawings[0].findall("g")}
    assert tops["input"] < tops["SparseConv3D"] < tops["Gemm"]


def test_names_stay_text_and_reports_stay_short():
    before, after = edits.repeated_blocks(60), edits.repeated_blocks(60)
    for node in after.graph.node[3::5]:
        node.name, node.attribute[0].i = NASTY * 40, 1
    result = cf.diff(before, after)
    assert "\x1b" not in result.to_text()
    assert result.to_text().splitlines()[41:] == ["and 40 more, which `--format json` lists"]
    assert "<script" not in result.to_html()
    outside_code = re.sub(r"(`+)(?!`).*?(?<!`)\1(?!`)", "", result.to_markdown())
    assert not re.search("[<@|\x1b]|^# ", outside_code, re.M)


def test_diffing_imports_nothing_heavy():
    """The package's own `__init__` is left out, since it also offers the optimiser."""
    code = f"""
        import sys, types
        package = types.ModuleType("companionforge_rewrite")
        sys.modules[package.__name__] = package
        package.__path__ = {list(cf.__path__)}
        from companionforge_rewrite.diffing import diff
        diff("fused.onnx", "model.onnx").to_markdown()
        print(*{{"numba", "onnxruntime", "onnxscript", "pygraphviz", "torch"}} & sys.modules.keys())
    """
    assert subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)]).strip() == b""


def test_the_assertion():
    with pytest.raises(AssertionError, match="no baseline"):
        cf.assert_same_graph("fused.onnx", "new/a.json")
    cf.assert_same_graph("fused.onnx", "new/a.json", update=True)
    cf.assert_same_graph("fused.onnx", "new/a.json")
    cf.assert_same_graph("model.onnx", "new/a.json", fail_on="interface")
    with pytest.raises(AssertionError, match=r"(?s)lost fusion.*--update-graphs"):
        cf.assert_same_graph("model.onnx", "new/a.json")


def test_the_pytest_recipe():
    Path("test_graph.py").write_text(re.search(r"def test_graph.*?(?=```)", PAGE, re.S)[0])
    assert shell("pytest --update-graphs").returncode == 0
    shutil.copy("model.onnx", "fused.onnx")
    assert "lost fusion: SparseConv3D" in shell("pytest").stdout


def test_the_actions_recipe(monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    shutil.copy("model.onnx", "fused.onnx")
    assert shell(re.search(r"run: \|\n(.*?)\n +- uses", PAGE, re.S)[1]).returncode == 1
    assert "- **lost fusion** `SparseConv3D" in Path("summary.md").read_text()
    assert Path("diff.html").exists()


def test_the_git_recipe():
    setup = re.search(r"echo '\*\.onnx.*?(?=```)", PAGE, re.S)[0]
    run = shell(
        f"git init -q\n{setup}git add model.onnx; git diff --cached; cp fused.onnx model.onnx\n"
        "git diff; git diff --no-ext-diff"
    )
    assert run.returncode == 0, run.stderr
    assert "model.onnx: added or deleted" in run.stdout
    assert "fusion: 57 nodes became SparseConv3D" in run.stdout
    assert '+    {"id": "SparseConv3D_' in run.stdout
