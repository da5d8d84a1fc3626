"""The Triton kernels beside their peers on one GPU, in float16, with outputs checked.

Every contestant starts from coords, so a time includes its search or its partition into windows.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable

import layers
import torch
from torch import Tensor
from torch.nn import functional

from companionforge_rewrite.kernels import triton as kernels

Contestants = dict[str, Callable[[], Tensor]]

OURS = "ours"
WINDOW = 8


def conv_contestants(count: int, channels: int, device: str) -> Contestants:
    voxels, side = layers.shell(count)
    coords = torch.from_numpy(voxels).contiguous().to(device)
    features = torch.randn(len(coords), channels, device=device).half()
    weight = (torch.randn(channels, 3, 3, 3, channels, device=device) / channels**0.5 / 5).half()
    bias = torch.randn(channels, device=device).half()
    strides = (side + 2) ** torch.arange(3, -1, -1, device=device)
    steps = (layers.OFFSETS.to(device) * strides).sum(1)

    def gather_and_matmul() -> Tensor:
        keys = ((coords[:, 1:] + 1) * strides[1:]).sum(1)
        grid = keys.new_full(((side + 2) ** 3,), len(keys))
        grid[keys] = torch.arange(len(keys), device=device)
        rows = functional.pad(features, (0, 0, 0, 1))[grid[keys[:, None] + steps]]
        return functional.linear(rows.flatten(1), weight.flatten(1), bias)

    @functools.cache
    def peer() -> Callable[[], Tensor]:
        import spconv_triton.pytorch as spconv

        layer = spconv.SubMConv3d(channels, channels, 3).to(device).half().eval()
        layer.load_state_dict({"weight": weight, "bias": bias})
        return lambda: layer(spconv.SparseConvTensor(features, coords, [side] * 3, 1)).features

    return {
        OURS: lambda: kernels.run("SparseConv3D", "coordinate", features, weight, bias, coords)[0],
        "torch gather and matmul": gather_and_matmul,
        "spconv-triton": lambda: peer()(),
    }


def attention_contestants(count: int, heads: int, channels: int, device: str) -> Contestants:
    voxels, side = layers.shell(count)
    coords = torch.from_numpy(voxels).contiguous().to(device)
    qkv = torch.randn(3, len(coords), heads, channels, device=device).half()
    strides = side ** torch.arange(3, -1, -1, device=device)

    def partition() -> tuple[Tensor, Tensor, Tensor]:
        """The rows in order of their windows, the window of each, and the windows' sizes."""
        keys, order = (coords // WINDOW * strides).sum(1).sort()
        return order, *keys.unique_consecutive(return_inverse=True, return_counts=True)[1:]

    def padded() -> Tensor:
        order, windows, sizes = partition()
        slots = torch.arange(len(order), device=device) - (sizes.cumsum(0) - sizes)[windows]
        batch = qkv.new_zeros(3, len(sizes), int(sizes.max()), heads, channels)
        batch[:, windows, slots] = qkv[:, order]
        mask = torch.arange(batch.shape[2], device=device) < sizes[:, None, None, None]
        mixed = functional.scaled_dot_product_attention(*batch.transpose(2, 3), mask)
        return torch.empty_like(qkv[0]).index_copy_(0, order, mixed[windows, :, slots])

    def variable_length() -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        order, _, sizes = partition()
        starts, longest = functional.pad(sizes.cumsum(0), (1, 0)).int(), int(sizes.max())
        mixed = varlen_attn(*qkv[:, order], starts, starts, longest, longest)
        return torch.empty_like(qkv[0]).index_copy_(0, order, mixed)

    def ours() -> Tensor:
        window = [WINDOW] * 3
        return kernels.run("SparseWindowAttention", "coordinate", *qkv, coords, window=window)[0]

    return {OURS: ours, "torch, padded": padded, "torch, variable length": variable_length}


def check(contestants: Contestants) -> None:
    wanted = contestants[OURS]()
    for name, run in contestants.items():
        torch.testing.assert_close(run(), wanted, rtol=1e-2, atol=1e-2, msg=f"{name} differs")


def compare(label: str, count: int, contestants: Contestants) -> None:
    from triton.testing import do_bench

    check(contestants)
    times = {name: do_bench(run, return_mode="median") for name, run in contestants.items()}
    ours = times.pop(OURS)
    peers = "; ".join(f"{name} {time:.3f}" for name, time in times.items())
    print(f"| {label} | {count} | {ours:.3f} | {peers} | {min(times.values()) / ours:.2f}x |")


@torch.no_grad()
def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU, and torch finds none.")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| layer | voxels | ours, ms | peers, ms | against the fastest |\n" + "|---" * 5 + "|")
    for count, channels in itertools.product((10_000, 100_000), (16, 64, 128, 256)):
        contestants = conv_contestants(count, channels, "cuda")
        compare(f"convolution, {channels} channels", count, contestants)
    for count, (heads, channels) in itertools.product((20_000, 100_000), ((8, 24), (12, 64))):
        contestants = attention_contestants(count, heads, channels, "cuda")
        compare(f"attention, {heads} heads of {channels}", count, contestants)


if __name__ == "__main__":
    main()
