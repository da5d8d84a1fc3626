"""The declaration of MeshTopologyExtract."""

import onnx_ir as ir

from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.registry.coords import (
    BATCH_COLUMN,
    COORDS,
    check_columns,
    check_limits,
    limits,
)
from companionforge_rewrite.registry.keys import KEY_ATTRIBUTES, key_inputs
from companionforge_rewrite.registry.repeats import ONE_ROW, repeats, with_own_taps
from companionforge_rewrite.registry.spec import (
    INT64,
    INTEGERS,
    Attribute,
    Attributes,
    Form,
    Op,
    Operand,
    Sizes,
    size_of,
)
from companionforge_rewrite.registry.strays import with_strays

RING = 4  # the voxels round an edge

_FLAGS = Operand(
    "flags",
    INTEGERS,
    ("rows", "edges"),
    "For each of a voxel's edges, 0 for no quad, or else the number of its split, from 1.",
)
_QUADS = (
    Operand(
        "faces",
        INT64,
        ("quads", "corners"),
        "For each quad, the rows that its split lists. Six are two triangles.",
    ),
    Operand("voxels", INT64, ("quads",), "The row whose edge made each quad."),
    Operand("edges", INT64, ("quads",), "That edge."),
    size_of("quads", "rows times edges"),
)
_SPLITS = (
    Attribute(
        "splits",
        ir.AttributeType.INTS,
        "One split after another, each a list of places in the ring, from 0 to 3.",
        default=(0, 1, 2, 0, 2, 3),
        minimum=0,
    ),
    Attribute("split_count", ir.AttributeType.INT, "How many splits that is.", 1, minimum=1),
    Attribute(
        "order",
        ir.AttributeType.STRING,
        "Whether quads are sorted by `voxel` and then edge, or by `edge` and then voxel.",
        default="voxel",
        choices=("voxel", "edge"),
    ),
)
_REPEATS = repeats(*ONE_ROW)
_DUAL = (
    "Dual grid, as in TRELLIS.2 and surface nets: a flagged edge makes a quad if all four voxels "
    "of its ring exist. "
)


def _check_quads(attributes: Attributes, sizes: Sizes) -> None:
    splits, count, rings = attributes["splits"], attributes["split_count"], attributes.get("rings")
    if not splits or len(splits) % count or max(splits) >= RING:
        raise ContractError(f"attribute splits takes {count} equally long lists of places 0 to 3")
    if rings is not None and (not rings or len(rings) % (3 * RING)):
        raise ContractError("attribute rings takes twelve integers for each edge")
    taps = sizes.get("taps") if rings is None else len(rings) // 3
    if taps is not None and "edges" in sizes and taps != RING * sizes["edges"]:
        raise ContractError(f"flags has {sizes['edges']} edges, but the rings have {taps} voxels")


def _corners(attributes: Attributes, _: Sizes) -> Sizes:
    return {"corners": len(attributes["splits"]) // attributes["split_count"]}


_DUAL_INDEXED = Form(
    "dual_indexed",
    _DUAL + "The rings are given as a table.",
    (
        _FLAGS,
        Operand(
            "neighbours",
            INTEGERS,
            ("rows", "taps"),
            "The four rows of one ring after another. A negative one does not exist.",
        ),
    ),
    _QUADS,
    _SPLITS,
    (_check_quads,),
    _corners,
)

_DUAL_KEYED = Form(
    "dual_keyed",
    _DUAL + "Voxel `r` of edge `e` of row `n` has the key `queries[n] + steps[4 * e + r]`. Only "
    "flagged edges are looked up.",
    (_FLAGS, *key_inputs("rows")),
    _QUADS,
    (*_SPLITS, *KEY_ATTRIBUTES, _REPEATS),
    (_check_quads,),
    _corners,
)

_DUAL_COORDINATE = Form(
    "dual_coordinate",
    _DUAL + "The rings lie at fixed offsets.",
    (_FLAGS, COORDS),
    _QUADS,
    (
        *_SPLITS,
        Attribute(
            "rings",
            ir.AttributeType.INTS,
            "The three offsets of each of the four voxels of each edge.",
            required=True,
        ),
        BATCH_COLUMN,
        *limits(),
        _REPEATS,
    ),
    (_check_quads, check_columns, check_limits),
    _corners,
)

_CASE_TABLE = Form(
    "case_table",
    "Marching cubes: each cell emits a corner for each entry of its case that is not negative. An "
    "entry is an edge of the cell, and corners whose edges have one key are welded into a vertex. "
    "Vertices are sorted by key.",
    (
        Operand(
            "cases",
            INTEGERS,
            ("rows",),
            "Each cell's row of `table`. A negative one counts from the end.",
        ),
        Operand("table", INT64, ("case_count", "slots"), "The edges of each case's triangles."),
        Operand("keys", INT64, ("rows",), "Each cell's key."),
        Operand("steps", INT64, ("edges",), "What each edge adds to it, wrapping as int64 does."),
    ),
    (
        Operand("faces", INT64, ("corners",), "Each corner's vertex, three to a triangle."),
        Operand("cells", INT64, ("vertices",), "The cell of each vertex's last corner."),
        Operand("edges", INT64, ("vertices",), "That corner's edge."),
        size_of("corners", "rows times slots"),
        size_of("vertices", "rows times edges"),
    ),
    (),
)


def _check_cube(_: Attributes, sizes: Sizes) -> None:
    for axis, size in _CUBE.items():
        if sizes.get(axis, size) != size:
            raise ContractError(f"an input has {sizes[axis]} {axis}, not {size}")


_CUBE = {"axes": 3, "ring": RING, "cell_corners": 8, "fields": 4}

_DUAL_MARCHING = Form(
    "dual_marching",
    "Dual marching cubes, as in FlexiCubes. Corner `k` of a cell has the cell's key plus `strides` "
    "times the bits of `k`, wrapping as int64 does. A cell's case has bit `k` set if that corner "
    "exists and is inside. The surface cuts a cell in patches, by the tables of `cube_cases.py`, "
    "and each patch is a vertex. Vertices are sorted by their cell's key, and then by patch. Each "
    "cut edge whose four cells exist makes a quad, which faces outwards. Quads are sorted by the "
    "cell at whose corner 0 their edge starts, and then by axis.",
    (
        Operand("cell_keys", INT64, ("rows",), "The cells that have weights."),
        Operand("corner_keys", INT64, ("corners",), "The corners that exist."),
        Operand("inside", INTEGERS, ("corners",), "0 for a corner that is outside."),
        Operand(
            "touches",
            INTEGERS,
            ("corners", "cell_corners"),
            "Where this is not 0, the cell that has this corner as its corner `k` exists.",
        ),
        Operand("strides", INT64, ("axes",), "What a step along each axis adds to a key."),
    ),
    (
        Operand("quads", INT64, ("quads", "ring"), "Each quad's four vertices."),
        Operand(
            "patches",
            INT64,
            ("vertices", "fields"),
            "Four for each vertex: its cell's key, that cell's row of `cell_keys` or -1, its case "
            "once ambiguous faces are resolved, and the patch in that case.",
        ),
        Operand(
            "corners",
            INT64,
            ("vertices", "cell_corners"),
            "The cell's rows of `corner_keys`, or -1.",
        ),
        size_of("quads", "6 times corners"),
        size_of("vertices", "32 times corners"),
    ),
    (_REPEATS,),
    (_check_cube,),
    lambda *_: _CUBE,
)

MESH_TOPOLOGY_EXTRACT = Op(
    "MeshTopologyExtract",
    since_version=1,
    doc="Finds a mesh's faces. Vertex positions are left to the graph, which computes them from "
    "each voxel, or from each vertex's cell and edge.",
    forms=(
        _DUAL_INDEXED,
        with_own_taps(_DUAL_KEYED),
        with_own_taps(with_strays(_DUAL_COORDINATE)),
        _CASE_TABLE,
        _DUAL_MARCHING,
    ),
)
