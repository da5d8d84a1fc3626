import onnx
import pytest
from filing import conv_model


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with `in.onnx` and its weights in `in.onnx.data`."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    onnx.save(conv_model(), "in.onnx", save_as_external_data=True, location="in.onnx.data")
    return tmp_path / "work"
