"""Each test runs a copy of the package in new processes, on a kernel that is quick to compile."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import companionforge_rewrite

NOTICE = "companionforge: compiling kernels, which takes some seconds\n"
SCRIPT = """
import sys
import numpy as np
from companionforge_rewrite.kernels.cpu.voxels import first_outside
assert first_outside(np.array([[1], [2], [9]], sys.argv[1]), (0,), (5,)) == 2
"""


@pytest.fixture
def package(tmp_path):
    source = Path(companionforge_rewrite.__file__).parent
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(source, tmp_path / source.name, ignore=ignore)


def run_together(package, *dtypes):
    """What each process wrote to stderr."""
    home = str(package.parent / "home")
    environment = os.environ | {"HOME": home, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": ""}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT, dtype],
            cwd=package.parent,
            env=environment,
            stderr=subprocess.PIPE,
            text=True,
        )
        for dtype in dtypes
    ]
    messages = [process.communicate()[1] for process in processes]
    assert not any(process.returncode for process in processes), messages
    return messages


def test_compiles_once_until_any_kernel_source_changes(package):
    assert run_together(package, "int32", "int64") == [NOTICE, NOTICE]
    assert run_together(package, "int32", "int64") == ["", ""]
    with (package / "kernels" / "cpu" / "simd.py").open("a") as source:
        source.write("# edited\n")
    assert run_together(package, "int32") == [NOTICE]


def test_a_read_only_install_caches_in_the_home_folder_or_else_nowhere(package):
    (
        package / "kernels" / "cpu" / "__pycache__"
    ).touch()  # unlike permissions, a file stops root too
    home = package.parent / "home"
    home.touch()
    assert run_together(package, "int32") == [NOTICE]
    home.unlink()
    assert run_together(package, "int32") == [NOTICE]
    assert run_together(package, "int32") == [""]
