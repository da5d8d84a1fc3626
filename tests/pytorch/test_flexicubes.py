"""Dual marching cubes: the layer against a loop over a dense grid, and its rule."""

import itertools

import numpy as np
import onnx
import oracles
import pytest
import torch
import trimesh
from building import forms, fuse, reasons
from mutations import check_mutant
from pytorch.modules import Exported, Lambda, as_feed, example

from companionforge_rewrite import InputError, cube_cases
from companionforge_rewrite.pytorch import layers
from companionforge_rewrite.pytorch.layers.lookup import find_rows

SIZE = 7


def mesh(feats, coords, mesher):
    sdf, deformation, weights, colours = feats.split([8, 24, 21, 16], 1)
    return mesher(coords, sdf, deformation.view(-1, 8, 3), weights, colours.view(-1, 8, 2))


MODULE = Lambda(mesh, layers.FlexiCubes(SIZE))


def cells(seed, count):
    return example(seed, count, (SIZE,) * 3, channels=69)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return Exported(MODULE, cells(0, 50), tmp_path_factory.mktemp("mesh"))


def test_vertices_and_colours_follow_the_papers_formulas():
    feats, coords = cells(1, 200)
    rows, given = {}, {}
    for row, cell in zip(feats.double().numpy(), coords.numpy(), strict=True):
        rows[tuple(cell)] = row[32:53]
        values = np.c_[row[:8], row[8:32].reshape(8, 3), row[53:].reshape(8, 2)]
        for corner, value in zip(cell + cube_cases.CORNERS, values, strict=True):
            given.setdefault(tuple(corner), []).append(value)
    means = {corner: np.mean(values, axis=0) for corner, values in given.items()}
    inside = {corner for corner, value in means.items() if value[0] < 0}
    quads, patches = oracles.dual_marching_cubes(inside, set(np.ndindex((SIZE,) * 3)))

    def vertex(cell, edges):
        scaled = np.tanh(rows.get(cell, np.zeros(21))) * 0.99 + 1
        points = []
        for ends in cube_cases.EDGES[edges]:
            corners = cell + cube_cases.CORNERS[ends]
            values = np.array([means.get(tuple(c), [1, 0, 0, 0, 0, 0]) for c in corners])
            places = (corners + np.tanh(values[:, 1:4]) / 2) / SIZE - 0.5
            first, second = np.c_[places, 1 / (1 + np.exp(-values[:, 4:]))]
            near, far = values[:, 0] * scaled[12 + ends]
            points.append((first * far - second * near) / (far - near))
        return np.average(points, axis=0, weights=scaled[edges])

    result = MODULE(feats, coords)
    wanted = [vertex(cell, edges) for cell, edges in patches]
    np.testing.assert_allclose(np.c_[result.vertices, result.colours], wanted, atol=1e-5)
    logits = np.array([rows.get(cell, np.zeros(21))[20] for cell, _ in patches])
    gamma = (0.99 / (1 + np.exp(-logits)) + 0.005)[quads]
    for (a, b, c, d), g, pair in zip(quads, gamma, result.faces.view(-1, 6).tolist(), strict=True):
        assert pair == ([a, b, c, a, c, d] if g[0] * g[2] > g[1] * g[3] else [a, b, d, d, b, c])


def test_noise_away_from_the_grids_faces_gives_a_closed_mesh_that_faces_outwards():
    feats, coords = cells(2, SIZE**3)
    result = mesh(feats, coords + 1, layers.FlexiCubes(SIZE + 2))
    surface = trimesh.Trimesh(result.vertices, result.faces, process=False)
    assert surface.is_watertight
    assert surface.is_winding_consistent
    assert surface.volume > 0


def test_a_spheres_distances_alone_give_that_sphere():
    coords = torch.tensor(list(itertools.product(range(24), repeat=3)))
    sdf = ((coords[:, None] + torch.tensor(cube_cases.CORNERS)) / 24 - 0.5).norm(dim=2) - 0.3
    vertices, _, colours = layers.FlexiCubes(24)(coords, sdf)
    assert colours is None
    assert (vertices.norm(dim=1) - 0.3).abs().max() < 0.1 / 24


@pytest.mark.parametrize(
    ("coords", "corners", "message"),
    [
        ([[0, 0, SIZE]], 8, "outside the grid"),
        ([[0] * 4], 8, "coords is"),
        ([[0] * 3], 1, "sdf is"),
    ],
)
def test_bad_input_is_named(coords, corners, message):
    with pytest.raises(InputError, match=message):
        layers.FlexiCubes(SIZE)(torch.tensor(coords), torch.ones(1, corners))


def test_the_export_fuses_whole_and_keeps_the_order_of_faces(exported):
    assert (forms(exported.report), exported.machinery) == (["keyed", "dual_marching"], [])
    feats, coords = cells(3, 9)
    for args in (cells(1, 300), cells(2, 1), (feats.abs(), coords), (-feats.abs(), coords)):
        exported.assert_gives(args, MODULE(*args))


@pytest.mark.parametrize(
    ("table", "step"),
    [
        (cube_cases.IS_AMBIGUOUS, "the cases"),
        (cube_cases.IS_CUT, "the cut edges"),
        (cube_cases.RING_EDGES, "the quads"),
        (2 ** np.arange(8), "the signs"),
    ],
)
def test_another_table_is_left_with_the_step_that_differs(exported, table, step):
    model = onnx.ModelProto()
    model.CopyFrom(exported.model)
    constants = (a.t for node in model.graph.node for a in node.attribute if a.HasField("t"))
    for tensor in (*model.graph.initializer, *constants):
        if np.array_equal(onnx.numpy_helper.to_array(tensor).squeeze(), table):
            changed = np.roll(onnx.numpy_helper.to_array(tensor), 1)
            tensor.CopyFrom(onnx.numpy_helper.from_array(changed, tensor.name))
    _, report = fuse(model, [])
    assert "MeshTopologyExtract" not in report.counts
    assert f"no tensor holds {step} as" in reasons(report)


@pytest.mark.parametrize("lookup", [0, 3], ids=["corners", "given cells"])
def test_a_search_of_only_the_first_keys_is_left(lookup, monkeypatch, tmp_path):
    calls = itertools.cycle(range(4))

    def find_some_rows(keys, queries):
        return find_rows(keys[:20] if next(calls) == lookup else keys, queries)

    monkeypatch.setattr(layers.flexicubes, "find_rows", find_some_rows)
    exported = Exported(MODULE, cells(0, 50), tmp_path)
    exported.assert_gives(cells(1, 300), MODULE(*cells(1, 300)))


@pytest.mark.parametrize("seed", range(4))
def test_mutants_keep_their_numbers(exported, seed):
    outcome = check_mutant(exported.model, [as_feed(cells(1, 200))], seed)
    assert "refused" not in outcome or "repeats" in outcome
