import re
import runpy
import shlex
import shutil

import numpy as np
import pytest
from building import TESTDATA

import companionforge_rewrite as cf
from companionforge_rewrite import cli

ROOT = TESTDATA.parent


def test_generated_pages_are_current():
    for path, text in runpy.run_path(ROOT / "docs/generate.py")["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "run docs/generate.py"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("cf-rewrite")]


def pages_with(find):
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    return pytest.mark.parametrize("page", list(filter(find, pages)), ids=lambda page: page.name)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """The files that the pages speak of."""
    folder, coords = (
        tmp_path_factory.mktemp("sample"),
        np.load(TESTDATA / "demo/voxels.npz")["coords"][:50],
    )
    shutil.copy(TESTDATA / "demo/block.onnx", folder / "model.onnx")
    cf.optimize_file(folder / "model.onnx", folder / "fused.onnx")
    for name in "abx":
        np.savez(folder / name, feats=np.ones((50, 32), np.float32), coords=coords)
    return folder


@pytest.fixture
def _in_sample(sample, tmp_path, monkeypatch):
    shutil.copytree(sample, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("_in_sample")
@pages_with(lambda page: blocks(page, "python"))
def test_python_examples_run(page):
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    assert names.keys() - {"__builtins__"}


@pytest.mark.usefixtures("_in_sample")
@pages_with(commands)
def test_commands_run(page):
    for arguments in commands(page):
        may_find_fault = arguments[0] == "diff" or "--target" in arguments
        assert cli.main(arguments) <= may_find_fault, arguments


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            text = (page.parent / name if name else page).read_text("utf-8")
            titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert anchor in ["", *anchors], (page.name, name, anchor)
