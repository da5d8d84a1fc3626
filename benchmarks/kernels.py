"""Fused ops beside the unfused exports, in one run, with outputs checked. Needs `[torch]`."""

from __future__ import annotations

import itertools
import time

import layers
import levels
import numpy as np
import onnx
import onnxruntime as ort
import torch

import companionforge_rewrite as cf

RANDOM = np.random.default_rng(0)


def fastest(session: ort.InferenceSession, feed: layers.Feed) -> tuple[float, list[np.ndarray]]:
    """The least of at least five runs, in milliseconds, and the outputs."""
    times: list[float] = []
    while len(times) < 5 or sum(times) < 1:
        start = time.perf_counter()
        outputs = session.run(None, feed)
        times.append(time.perf_counter() - start)
    return 1000 * min(times), outputs


def compare(label: str, module: torch.nn.Module, feed: layers.Feed) -> None:
    model: onnx.ModelProto = layers.export(module, feed)
    # One session at a time, as an idle one's threads spin.
    unfused, wanted = fastest(ort.InferenceSession(model.SerializeToString()), feed)
    (layer,) = cf.optimize(model).layers
    fused, actual = fastest(cf.create_session(model), feed)
    for pair in zip(actual, wanted, strict=True):
        slack = 1e-4 if pair[0].dtype.kind == "f" else 0
        np.testing.assert_allclose(*pair, rtol=slack, atol=slack)
    cells = (
        label,
        layer.form,
        max(map(len, feed.values())),
        f"{unfused:.1f}",
        f"{fused:.1f}",
        f"{unfused / fused:.1f}x",
    )
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def compare_levels(count: int, channels: int = 64) -> None:
    coords, side = layers.shell(count)
    coords = coords.astype(np.int64)
    coarse = np.unique(coords // levels.HALVE.numpy(), axis=0)
    feats = RANDOM.normal(size=(len(coords), channels)).astype(np.float32)
    feed = {"feats": feats, "coords": coords}
    compare("strided convolution", levels.StridedConv(side, channels), feed)
    compare("downsample", levels.Downsample(side), feed)
    two_levels = {"feats": feats[: len(coarse)], "coarse": coarse, "fine": coords}
    compare("upsample", levels.Upsample(side), two_levels)
    compare("subdivide", levels.Subdivide(), feed)
    flags = RANDOM.random((len(coords), 3)) < 0.5
    compare("dual grid", levels.DualGrid(side), {"flags": flags, "coords": coords})


def main() -> None:
    print("| layer | form | voxels | unfused, ms | fused, ms | speed-up |\n" + "|---" * 6 + "|")
    for count, channels in itertools.product((20_000, 100_000), (16, 64, 256)):
        coords, side = layers.shell(count)
        feats = RANDOM.normal(size=(len(coords), channels)).astype(np.float32)
        table = layers.padded_lookup(torch.from_numpy(coords), side).numpy()
        for lookup in (None, layers.padded_lookup, layers.checked_lookup):
            feed = {"feats": feats, "indices": coords if lookup else table}
            compare(f"convolution, {channels} channels", layers.Conv(channels, lookup, side), feed)
    for count, (heads, channels) in itertools.product((2_000, 8_000), ((8, 24), (12, 64))):
        coords, _ = layers.shell(count)
        qkv = RANDOM.normal(size=(len(coords), 3, heads, channels)).astype(np.float32)
        feed = {"qkv": qkv, "coords": coords}
        compare(f"attention, {heads} heads of {channels}", layers.MaskedAttention(), feed)
    for count in (20_000, 100_000):
        compare_levels(count)


if __name__ == "__main__":
    main()
