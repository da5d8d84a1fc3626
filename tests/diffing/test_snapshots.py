import codecs
import copy
import json
import os
import random
import subprocess
import sys

import pytest
from building import TESTDATA

import companionforge_rewrite as cf
from companionforge_rewrite.cli import main
from companionforge_rewrite.diffing import snapshots

pytestmark = pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")

MODEL = TESTDATA / "snapshots/sample.onnxtxt"
# Users keep such files. Never write this one anew: add another for a new version.
STORED = TESTDATA / "snapshots/version_1.graph.json"
TEXT = STORED.read_text("utf-8")
LINES = TEXT.splitlines(keepends=True)


def test_a_snapshot_of_the_first_release_opens_and_matches_its_model():
    assert cf.diff(STORED, MODEL).same


def test_snapshots_are_written_as_they_were():
    """Or else each user's next update rewrites lines that have not changed."""
    assert cf.snapshot(MODEL) == TEXT


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        json.dumps(json.loads(TEXT), indent=4, sort_keys=True).encode(),
    ],
    ids=["BOM", "CRLF", "PowerShell", "reformatted"],
)
def test_layout_and_encoding_do_not_matter(data, tmp_path):
    (tmp_path / "a.json").write_bytes(data)
    assert cf.snapshot(tmp_path / "a.json") == TEXT


def test_a_snapshot_is_known_by_its_content_too(tmp_path):
    (tmp_path / "base").write_bytes(codecs.BOM_UTF8 + TEXT.encode())
    assert cf.diff(tmp_path / "base", STORED).same


DAMAGE = {
    "it is empty": "",
    "it is cut short at line 9": "".join(LINES[:8]) + LINES[8][:30],
    "line 8 starts an unresolved merge conflict": "".join([*LINES[:7], "<<<<<<< a\n", *LINES[7:]]),
    "Git LFS pointer": "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "line 3 is not JSON": TEXT.replace('"version"', "version", 1),
    "it is not JSON text": "[" * 100_000,
    'it does not have "format"': '{"version": 1, "layers": []}',
    "upgrade companionforge-rewrite": TEXT.replace('"version": 1', '"version": 2'),
    '"nodes" is missing': TEXT.replace('"nodes"', '"notes"'),
    "'x' refers to no node above it": "".join(LINES[:6] + LINES[7:]),
    "'float[2] 0.1' is not a tensor": TEXT.replace("0.1 -0.0", "0.1"),
    "its checksum is wrong": TEXT.replace("0.1 -0.0", "0.2 -0.0"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named_in_one_line(cause, tmp_path, capsys):
    (path := tmp_path / "a.graph.json").write_text(DAMAGE[cause])
    assert main(["diff", str(path), str(STORED)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{path} is not a usable snapshot" in line
    assert cause in line


def mangled(chance):
    """The sample with a few parts swapped, lost or spoilt, and a checksum to match."""
    content = json.loads(TEXT)
    holders = [content["versions"], content["nodes"]]
    for holder in holders:
        items = holder.values() if isinstance(holder, dict) else holder
        holders += [item for item in items if isinstance(item, dict | list)]
    places = [(h, key) for h in holders for key in (h if isinstance(h, dict) else range(len(h)))]
    for _ in range(chance.randint(1, 3)):
        (holder, key), (other, other_key) = chance.sample(places, 2)
        try:
            value, action = copy.deepcopy(other[other_key]), chance.randrange(5)
            if action == 0:
                del holder[key]
            elif action == 1:
                holder[key] = chance.choice([None, -1, 1e99, True, "", "9" * 30, "\ud800", [], {}])
            elif action == 2 and isinstance(text := holder[key], str):
                cut = chance.randint(0, len(text))
                holder[key] = text[:cut] + chance.choice("09~:[], -e") + text[cut + 1 :]
            elif action == 3 and isinstance(holder, dict):
                holder[str(other_key)] = holder.pop(key)
            else:
                holder[key] = value
        except LookupError:
            continue
    return json.dumps(content | {"checksum": snapshots.checksum(content)}).encode()


def test_the_reader_survives_fuzzing(tmp_path):
    """CF_FUZZ_ROUNDS makes it longer."""
    path, opened = tmp_path / "a.json", 0
    for seed in range(int(os.environ.get("CF_FUZZ_ROUNDS", 400))):
        chance, data = random.Random(seed), bytearray(TEXT.encode())
        data[chance.randrange(len(data))] = chance.randrange(256)
        path.write_bytes(mangled(chance) if seed % 4 else data)
        try:
            result = cf.diff(path, STORED, atol=0)
        except cf.SnapshotError:
            continue
        opened += 1
        assert seed % 4 or result.same
        result.to_markdown().encode()
        if result.same and cf.diff(STORED, path).same:
            assert cf.snapshot(path) == TEXT
        cf.snapshot(path, tmp_path / "b.json")
        assert cf.diff(path, tmp_path / "b.json").same
    assert opened > 20


def test_output_does_not_depend_on_the_hash_seed():
    code = (
        "import sys, companionforge_rewrite as cf; result = cf.diff(*sys.argv[1:]); "
        "print(cf.snapshot(sys.argv[1]), result.to_json(), result.to_html())"
    )
    paths = [TESTDATA / f"attention/bool_mask_sdpa/{name}.onnx" for name in ("script", "dynamo")]
    command = [sys.executable, "-c", code, *paths]
    first, second = (
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"
    )
    assert first == second
