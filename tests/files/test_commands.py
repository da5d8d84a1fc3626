import json
import subprocess
import sys

import pytest
from building import TESTDATA, assert_same_outputs, exported, voxels
from filing import contents, conv_model

import companionforge_rewrite as cf
from companionforge_rewrite import cli


def optimize(*arguments):
    return cli.main(["optimize", *arguments])


def test_the_command_fuses_and_reports(folder):
    command = [sys.executable, "-m", "companionforge_rewrite", "optimize", "in.onnx"]
    options = ["-o", "out.onnx", "--report", "report.json"]
    printed = subprocess.run(command + options, check=True, capture_output=True, text=True).stdout
    report = json.loads((folder / "report.json").read_text())
    assert "1 x SparseConv3D" in printed
    assert f"Nodes: {report['nodes_before']} -> 1" in printed
    assert report["layers"][0]["rule"] == "conv.coordinate"
    assert_same_outputs(conv_model(), "out.onnx", [voxels()])


def test_a_dry_run_writes_nothing(folder, capsys):
    before = contents(folder)
    assert optimize("in.onnx", "-o", "out.onnx", "--dry-run", "--json", "--skip", "conv.co*") == 0
    assert json.loads(capsys.readouterr().out)["layers"][0]["form"] == "indexed"
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("damage", "arguments", "message"),
    [
        (None, ["-o", "in.onnx.data"], "holds the weights"),
        (None, ["-o", "nowhere/out.onnx"], "cannot write nowhere"),
        (None, ["-o", "."], "not a regular file"),
        (None, ["--report", "nowhere/report.json"], "cannot write nowhere"),
        (None, ["--report", "in.onnx.data"], "must end in .json"),
        (None, ["-o", "out.json", "--report", "out.json"], "would overwrite"),
        (lambda f: (f / "quits.py").write_text("exit()"), ["--rules", "quits.py"], "SystemExit"),
        (None, ["--only", "typo"], "no rule's name matches 'typo'"),
        (None, ["--rules", "missing.py"], "cannot load rules from 'missing.py'"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(folder, capsys, damage, arguments, message):
    (folder / "out.onnx").write_text("precious")
    if damage:
        damage(folder)
    before = contents(folder)
    assert optimize("in.onnx", "-o", "out.onnx", *arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert contents(folder) == before


def test_too_few_layers_fail_the_check_and_write_nothing(folder, capsys):
    assert optimize("in.onnx", "-o", "out.onnx", "--expect", "SparseConv3D=2") == 1
    assert "Expected 2 SparseConv3D, but fused 1" in capsys.readouterr().err
    assert not (folder / "out.onnx").exists()
    assert optimize("in.onnx", "-o", "out.onnx", "--expect", "SparseConv3D=1") == 0
    with pytest.raises(SystemExit, match="2"):
        optimize("in.onnx", "--dry-run", "--expect", "SparseConv=1")


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        (
            "demo/block",
            [
                "module: second.linear",
                "replaces 9 nodes",
                "assumes: coords run from",
                "not attention.coordinate:",
            ],
        ),
        (
            "traps/down_last_row_wins/dynamo",
            ["not fused", "because: the scatter has no reduction", "change: Use scatter_add"],
        ),
    ],
)
def test_explain(name, lines, capsys):
    assert cli.main(["explain", str(TESTDATA / f"{name}.onnx")]) == 0
    printed = capsys.readouterr().out
    assert [line for line in lines if line not in printed] == []


def test_no_output_is_a_usage_error(folder, capsys):
    with pytest.raises(SystemExit, match="2"):
        optimize("in.onnx")
    assert "-o OUT" in capsys.readouterr().err


def test_a_users_pack_runs_beside_the_built_in_rules(folder, capsys):
    (folder / "mine.py").write_text(
        "from onnxscript.rewriter import RewriteRule\n"
        "PACK = [RewriteRule(lambda op, x: op.Max(x, 0), lambda op, x: op.Relu(x), name='my.relu')]"
    )
    assert optimize("in.onnx", "--dry-run", "--rules", "mine.py") == 0
    printed = capsys.readouterr().out
    assert "(my.relu)" in printed
    assert "(conv.coordinate)" in printed


def test_names_cannot_steer_the_terminal():
    model, _ = exported("traps/attention_weak_mask/dynamo")
    for node in model.graph.node:
        node.name += "\x1b[2J\n"
    assert "\\x1b[2J\\n" in str(cf.optimize(model))


def test_long_work_shows_progress(folder, monkeypatch, capsys):
    monkeypatch.setattr(cli.progress.ProgressPrinter, "INTERVAL_SECONDS", 0)
    assert optimize("in.onnx", "--dry-run") == 0
    assert "canonicalise: 0%" in capsys.readouterr().err
