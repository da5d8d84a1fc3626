import runpy

import numpy as np
import onnx
import trimesh
from building import INDEX_OPS, TESTDATA, op_types
from PIL import Image

EXAMPLES = TESTDATA.parent / "examples"


def test_the_trellis_decoder_gives_a_closed_mesh_with_every_layer_fused(tmp_path):
    report = runpy.run_path(EXAMPLES / "trellis_decoder.py")["main"](
        ["--small", f"--out={tmp_path}"]
    )
    assert report.counts == {
        "SparseWindowAttention": 2,
        "SparseSubdivide": 4,
        "SparseConv3D": 4,
        "SparseDownsample": 1,
        "MeshTopologyExtract": 1,
    }
    assert INDEX_OPS.isdisjoint(op_types(onnx.load(tmp_path / "decoder.onnx")))
    assert trimesh.load(tmp_path / "mesh.ply", process=False).is_volume


def test_the_lidar_backbone_gives_a_picture_with_every_layer_fused(tmp_path):
    report = runpy.run_path(EXAMPLES / "lidar_backbone.py")["main"](
        ["--small", f"--out={tmp_path}"]
    )
    assert report.counts == {"SparseConv3D": 9}
    assert INDEX_OPS.isdisjoint(op_types(onnx.load(tmp_path / "backbone.onnx")))
    scan, features = np.hsplit(np.array(Image.open(tmp_path / "features.png")).any(axis=2), 2)
    assert 0 < scan.mean() < features.mean() < 0.5
    assert features[scan].mean() > 0.9
