import re
import runpy
import shutil

import pytest
from building import TESTDATA

ROOT = TESTDATA.parent


def test_generated_pages_are_current():
    for path, text in runpy.run_path(ROOT / "docs/generate.py")["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "run docs/generate.py"


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{n}.md"
            for n in ("diff", "inspect", "pytorch", "triton", "usage", "verify", "writing-rules")
        ),
    ],
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    shutil.copy(TESTDATA / "demo/block.onnx", tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
    assert (tmp_path / "fused.onnx").exists()
