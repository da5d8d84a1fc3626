"""Fuse a PyTorch export, check its numbers, and time it before and after."""

import tempfile
import timeit
from pathlib import Path

import numpy as np
import onnxruntime as ort

import companionforge_rewrite as cf

FOLDER = Path(__file__).parents[1] / "testdata" / "demo"

coords = np.load(FOLDER / "voxels.npz")["coords"]
feats = np.random.default_rng(0).normal(size=(len(coords), 32)).astype(np.float32)


def measure(session: ort.InferenceSession) -> tuple[np.ndarray, float]:
    """The output, and the least time of five runs in milliseconds."""
    feed = {"feats": feats, "coords": coords}
    (output,) = session.run(None, feed)
    return output, 1000 * min(timeit.repeat(lambda: session.run(None, feed), number=1, repeat=5))


with tempfile.TemporaryDirectory() as scratch:
    fused_path = Path(scratch, "fused.onnx")
    print(cf.optimize_file(FOLDER / "block.onnx", fused_path))
    wanted, before = measure(ort.InferenceSession(FOLDER / "block.onnx"))
    actual, after = measure(cf.create_session(fused_path))

np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)
print(f"Same outputs on {len(coords)} voxels: largest difference {abs(actual - wanted).max():.1e}")
print(f"{before:.1f} ms -> {after:.1f} ms, {before / after:.1f}x faster")
