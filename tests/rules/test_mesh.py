import numpy as np
import pytest
import spellings as s
from building import BOOL, FLOAT, INT64, Graph, exported, forms, fuse, op_types, reasons, voxels

import companionforge_rewrite as cf

X, Y, Z = np.eye(4, dtype=np.int64)[1:]
RINGS = np.array([[0 * u, u, u + v, v] for u, v in ((Y, Z), (Z, X), (X, Y))])


def feeds():
    random = np.random.default_rng(0)
    sets = (voxels(0, 380, dtype=np.int64), voxels(1, 20, dtype=np.int64))
    return [feed | {"flags": random.random((len(feed["coords"]), 3)) < 0.6} for feed in sets]


def kept_quads(g, rings, flags):
    complete = g.And(flags, s.every(g, g.GreaterOrEqual(rings, 0)))
    return g.GatherND(rings, g.Transpose(g.NonZero(complete)))


def dual_grid(finish, **bounds):
    g, _, coords = s.start(INT64)
    rings = s.lookup(g, coords, g.Add(g.Unsqueeze(coords, [1, 2]), RINGS), **bounds)
    return g.model(*finish(g, kept_quads(g, rings, g.input("flags", BOOL, ["n", 3]))))


def triangles(g, quads, split=(0, 1, 2, 0, 2, 3)):
    return g.Reshape(g.Gather(quads, split, axis=1), [-1, 3])


@pytest.mark.parametrize("split", [(0, 1, 2, 0, 2, 3), (3, 1, 0, 2, 1, 3)])
def test_the_split_is_taken_from_the_graph(split):
    fused, report = fuse(dual_grid(lambda g, quads: [triangles(g, quads, split)]), feeds())
    assert forms(report) == ["dual_coordinate"]
    assert op_types(fused) == ["Cast", "MeshTopologyExtract", "Reshape"]


def test_quads_that_are_needed_too_are_extracted_once():
    fused, _ = fuse(dual_grid(lambda g, quads: [triangles(g, quads), quads]), feeds())
    assert op_types(fused) == ["Cast", "MeshTopologyExtract", "Gather", "Reshape"]


def test_rings_that_are_an_input():
    g = Graph()
    rings, flags = g.input("rings", INT64, ["n", 3, 4]), g.input("flags", BOOL, ["n", 3])
    feed = feeds()[0] | {"rings": np.random.default_rng(0).integers(-3, 40, (380, 3, 4))}
    assert forms(fuse(g.model(triangles(g, kept_quads(g, rings, flags))), [feed])[1]) == [
        "dual_indexed"
    ]


def test_a_lookup_that_is_not_the_standard_one_stays_in_the_graph():
    _, report = fuse(dual_grid(lambda g, quads: [triangles(g, quads)], upper=(2, 6, 5, 6)), feeds())
    assert forms(report) == ["dual_indexed"]
    assert "may miss a voxel" in reasons(report)


@pytest.mark.parametrize("name", ["surface_nets/slim", "marching_cubes/dynamo"])
def test_a_field_with_no_surface_gives_an_empty_mesh(name):
    model, (feed, *_) = exported(f"mesh/{name}")
    cf.optimize(model)
    _, faces = cf.create_session(model).run(None, feed | {"sdf": np.abs(feed["sdf"]) + 1})
    assert faces.shape == (0, 3)


def test_cells_that_disagree_on_a_vertex_give_the_last_ones():
    model, (feed, *_) = exported("mesh/marching_cubes/dynamo")
    noise = np.random.default_rng(0).normal(size=feed["sdf"].shape).astype(np.float32)
    assert forms(fuse(model, [feed | {"sdf": noise}])[1]) == ["case_table"]


def test_an_edge_with_no_flag_is_not_looked_up():
    g, _, coords = s.start(INT64)
    flagged = g.Transpose(g.NonZero(g.input("flags", BOOL, ["n", 3])))
    wanted = g.GatherND(g.Add(g.Unsqueeze(coords, [1, 2]), RINGS), flagged)
    rings = g.GatherND(g.input("grid", INT64, list(s.GRID)), wanted)
    quads = g.Compress(rings, s.every(g, g.GreaterOrEqual(rings, 0)), axis=0)
    feed = feeds()[0] | {"grid": np.full(s.GRID, -1)}
    feed["flags"] &= (feed["coords"][:, None, None] + RINGS < s.GRID).all((2, 3))
    feed["grid"][tuple(feed["coords"].T)] = np.arange(len(feed["coords"]))
    assert forms(fuse(g.model(triangles(g, quads)), [feed])[1]) == ["dual_indexed"]


@pytest.mark.parametrize("is_ragged", [False, True])
def test_a_case_table_of_whole_triangles(is_ragged):
    random = np.random.default_rng(0)
    table = random.integers(12, size=(16, 2, 3))
    table[random.random((16, 2)) < 0.4] = -1
    table[:, 0, 2] = -1 if is_ragged else table[:, 0, 2]
    g = Graph()
    cases, keys = (g.input(name, INT64, ["n"]) for name in ("cases", "keys"))
    listed = g.Gather(table, cases)
    kept = g.NonZero(g.GreaterOrEqual(g.Gather(listed, 0, axis=2), 0))
    edges = g.GatherND(listed, g.Transpose(kept))
    cell_keys = g.Unsqueeze(g.Gather(keys, g.Gather(kept, 0)), [1])
    corners = g.Reshape(g.Add(cell_keys, edges), [-1])
    welded, _, faces = g.Unique(corners, outputs=3)
    points = g.ScatterElements(g.Expand(0.0, g.Shape(welded)), faces, g.Cast(corners, to=FLOAT))
    feed = {"cases": random.integers(16, size=50), "keys": np.arange(50) * 3}
    _, report = fuse(g.model(points, g.Reshape(faces, [-1, 3])), [feed])
    assert forms(report) == ([] if is_ragged else ["case_table"])
