"""Writing an outline as a snapshot, and reading it back. docs/diff.md specifies the format.

Users keep these files, so every version that was ever written must stay readable. The reader
relies neither on the order of the lines, beyond sources coming first, nor on how ids were chosen.
"""

from __future__ import annotations

import json
import re
import zlib
from collections import Counter, defaultdict
from typing import Any

from companionforge_rewrite.diffing import spelling
from companionforge_rewrite.diffing.outline import (
    GRAPH,
    OPERAND,
    OPSET,
    SCOPE,
    Kind,
    Node,
    Outline,
    Port,
)
from companionforge_rewrite.errors import SnapshotError

FORMAT = "companionforge.graph"
VERSION = 1

_INLINE = "= "
_REFERENCE = re.compile(r"(\w+)(?:~([0-9]{1,9}))?(?::([0-9]{1,9}))?", re.ASCII)
_FIELDS = {"id", "attributes", "inputs", "graphs", "scope", "outputs"}


def checksum(content: dict[str, Any]) -> str:
    """Of the content and not of its layout, which editors and formatters may change."""
    parts = [content["versions"], content["nodes"]]
    return spelling.digest([json.dumps(parts, sort_keys=True, separators=(",", ":")).encode()])


def dumps(outline: Outline) -> str:
    """JSON with a line for each node."""
    versions, entries = dict(sorted(outline.versions.items())), _entries(outline.nodes)
    head = {"format": FORMAT, "version": VERSION, "versions": versions}
    head["checksum"] = checksum({"versions": versions, "nodes": entries})
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in head.items()]
    nodes = ",\n".join(f"    {json.dumps(entry)}" for entry in entries)
    return "\n".join(["{", *lines, '  "nodes": [', nodes, "  ]", "}", ""])


def _id_of(node: Node) -> str:
    """An id that depends on a node's close surroundings alone, so that edits leave it be.

    Ids need not be unique: a reference means the nearest one above, and `~2` skips two more.
    """
    if node.kind is Kind.INPUT:
        return re.sub(r"\W", "_", node.op, flags=re.ASCII) or "_"

    def sketch(other: Node) -> str:
        return spelling.type_in(other.op) if other.kind is Kind.CONSTANT else other.op

    if node.kind is Kind.CONSTANT:
        word, parts = "constant", [sketch(node) if node.is_weight else node.op]
    else:
        word = re.sub(r"\W", "_", node.title, flags=re.ASCII)
        parts = [node.op, *sorted(sketch(source) for source, _ in node.sources.values())]
    return f"{word}_{zlib.crc32(json.dumps(parts).encode()) & 0xFFFF:04x}"


def _entries(nodes: list[Node]) -> list[dict[str, Any]]:
    uses = Counter(source for node in nodes for source, _ in node.sources.values())
    seen: Counter[str] = Counter()
    ids: dict[Node, tuple[str, int]] = {}

    def reference(port: Port) -> str:
        source, output = port
        if source not in ids:
            return _INLINE + source.op
        name, count = ids[source]
        skipped = seen[name] - count
        return name + f"~{skipped}" * bool(skipped) + f":{output}" * bool(output)

    entries = []
    for node in nodes:
        if node.kind is Kind.CONSTANT and uses[node] == 1:
            continue
        references = {slot: reference(port) for slot, port in node.sources.items()}
        operands = {int(slot): text for slot, text in _with_prefix(OPERAND, references).items()}
        fields = {
            "attributes": dict(sorted(node.attributes.items())),
            "inputs": [operands.get(number) for number in range(max(operands, default=-1) + 1)],
            "graphs": _with_prefix(GRAPH, references),
            "scope": references.get(SCOPE),
        }
        entry: dict[str, Any] = {}
        if node.kind is not Kind.OUTPUT:
            entry["id"] = name = _id_of(node)
            seen[name] += 1
            ids[node] = (name, seen[name])
        entry |= {node.kind.value: node.op} | {key: item for key, item in fields.items() if item}
        if node.outputs != (0,):
            entry["outputs"] = list(node.outputs)
        entries.append(entry)
    return entries


def _with_prefix(prefix: str, slots: dict[str, str]) -> dict[str, str]:
    return {s.removeprefix(prefix): text for s, text in slots.items() if s.startswith(prefix)}


def parse_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos :].strip()
        if not error.doc.strip():
            cause = "it is empty"
        elif rest.startswith("<<<<<<<"):
            cause = f"line {error.lineno} starts an unresolved merge conflict"
        elif rest.startswith("version https://git-lfs"):
            cause = "it is a Git LFS pointer: run `git lfs pull`"
        elif not error.doc.rstrip().endswith("\n}") and "\n" not in rest and error.pos:
            cause = f"it is cut short at line {error.lineno}"
        else:
            cause = f"line {error.lineno} is not JSON, from {rest[:30]!r} on"
        raise SnapshotError(cause) from error
    except (ValueError, RecursionError) as error:
        raise SnapshotError(f"it is not JSON text: {error}") from error


def outline_from(content: Any) -> Outline:
    """The outline in a snapshot's parsed JSON."""
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise SnapshotError(f'it does not have "format": "{FORMAT}"')
    version = _field(content, "version", int)
    if version != VERSION:
        advice = ": upgrade companionforge-rewrite" * (version > VERSION)
        raise SnapshotError(f"it has version {version}, and this release reads {VERSION}{advice}")
    versions = _texts(_field(content, "versions", dict), "versions")
    reader = _Reader()
    for number, entry in enumerate(_field(content, "nodes", list), 1):
        try:
            reader.add(entry)
        except SnapshotError as error:
            raise SnapshotError(f"in node {number}, {error}") from None
    if _field(content, "checksum", str) != checksum(content):
        raise SnapshotError("its checksum is wrong, as after an edit or a merge: write it again")
    return Outline(versions, reader.nodes)


def _field(entry: dict[str, Any], key: str, kind: type, default: Any = None) -> Any:
    value = entry.get(key, default)
    if type(value) is not kind:
        wanted = {int: "a whole number", str: "a string", list: "a list", dict: "an object"}[kind]
        raise SnapshotError(f'"{key}" is {f"not {wanted}" if key in entry else "missing"}')
    return value


def _texts(values: dict[str, Any], key: str) -> dict[str, str]:
    for name, text in values.items():
        if not isinstance(text, str):
            raise SnapshotError(f'{name!r} in "{key}" is not a string')
        if name.startswith(OPSET) and not re.fullmatch(r"-?[0-9]{1,19}", text):
            raise SnapshotError(f'{name!r} in "{key}" is not a version')
    return values


class _Reader:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._by_id: dict[str, list[Node]] = defaultdict(list)

    def add(self, entry: Any) -> None:
        if not isinstance(entry, dict):
            raise SnapshotError("there is no object")
        keys = sorted(entry.keys() - _FIELDS)
        if len(keys) != 1 or keys[0] not in list(Kind):
            raise SnapshotError(f"there should be one of {', '.join(Kind)}, and not {keys}")
        kind, op = Kind(keys[0]), _field(entry, keys[0], str)
        if kind is Kind.CONSTANT and len(entry.keys() - {"id"}) > 1:
            raise SnapshotError("a constant has the fields of an op")
        node = _constant(op) if kind is Kind.CONSTANT else Node(kind, op)
        node.name = _field(entry, "id", str, "")
        node.attributes = _texts(_field(entry, "attributes", dict, {}), "attributes")
        node.outputs = tuple(_field(entry, "outputs", list, [0]))
        if any(type(number) is not int for number in node.outputs):
            raise SnapshotError('"outputs" is not a list of numbers')
        for number, text in enumerate(_field(entry, "inputs", list, [])):
            if text is not None:
                node.sources[f"{OPERAND}{number}"] = self._resolve(text, None)
        for name, text in sorted(_field(entry, "graphs", dict, {}).items()):
            node.sources[GRAPH + name] = self._resolve(text, Kind.RESULTS)
        if "scope" in entry:
            node.sources[SCOPE] = self._resolve(entry["scope"], Kind.PARAMETERS)
        self._by_id[node.name].append(node)
        self.nodes.append(node)

    def _resolve(self, text: Any, kind: Kind | None) -> Port:
        if not isinstance(text, str):
            raise SnapshotError("a reference is not a string")
        if kind is None and text.startswith(_INLINE):
            self.nodes.append(_constant(text.removeprefix(_INLINE)))
            return self.nodes[-1], 0
        match = _REFERENCE.fullmatch(text)
        if match is None or (skipped := int(match[2] or 0)) >= len(self._by_id[match[1]]):
            raise SnapshotError(f"{text!r} refers to no node above it")
        source = self._by_id[match[1]][-1 - skipped]
        if kind is not None and source.kind is not kind:
            raise SnapshotError(f"{text!r} does not refer to a graph's {kind}")
        return source, int(match[3] or 0)


def _constant(text: str) -> Node:
    try:
        return Node(Kind.CONSTANT, text, tensor=spelling.tensor_from(text))
    except ValueError:
        raise SnapshotError(f"{text[:80]!r} is not a tensor") from None
