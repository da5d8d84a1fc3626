"""Fused ops beside the unfused exports, in one run, with outputs checked. Needs `[torch]`."""

from __future__ import annotations

import itertools
import time

import layers
import numpy as np
import onnx
import onnxruntime as ort
import torch

import companionforge_rewrite as cf

RANDOM = np.random.default_rng(0)


def fastest(session: ort.InferenceSession, feed: layers.Feed) -> tuple[float, np.ndarray]:
    """The least of at least five runs, in milliseconds, and the output."""
    times: list[float] = []
    while len(times) < 5 or sum(times) < 1:
        start = time.perf_counter()
        (output,) = session.run(None, feed)
        times.append(time.perf_counter() - start)
    return 1000 * min(times), output


def compare(label: str, module: torch.nn.Module, feed: layers.Feed) -> None:
    model: onnx.ModelProto = layers.export(module, feed)
    # One session at a time, as an idle one's threads spin.
    unfused, wanted = fastest(ort.InferenceSession(model.SerializeToString()), feed)
    (layer,) = cf.optimize(model).layers
    fused, actual = fastest(cf.create_session(model), feed)
    np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)
    cells = (
        label,
        layer.form,
        len(wanted),
        f"{unfused:.1f}",
        f"{fused:.1f}",
        f"{unfused / fused:.1f}x",
    )
    print("|", " | ".join(map(str, cells)), "|", flush=True)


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


if __name__ == "__main__":
    main()
