"""TRELLIS's structured-latent mesh decoder, from PyTorch to a fused model to a mesh file.

    python examples/trellis_decoder.py --small
    python examples/trellis_decoder.py --checkpoint decoder.safetensors --latents slat.npz

With no checkpoint the weights are random, and the mesh is a rough coat on the voxels.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import trimesh
from torch import Tensor, nn
from torch.nn import functional

import companionforge_rewrite as cf
from companionforge_rewrite.pytorch import export, layers

# The last layer's channels: at each of a cell's corners a distance, a deformation, and a colour
# with a normal, and for the cell FlexiCubes' weights.
SDF, DEFORMATION, WEIGHTS, COLOURS = 8, 8 * 3, 21, 8 * 6


class FeedForward(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = 4 * channels
        self.mlp = nn.Sequential(
            nn.Linear(channels, hidden), nn.GELU("tanh"), nn.Linear(hidden, channels)
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.mlp(features)


class WindowBlock(layers.SparseModule):
    def __init__(self, channels: int, heads: int, window: int, shift: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels, eps=1e-6, elementwise_affine=False)
        self.attn = layers.WindowAttention(channels, heads, window, shift)
        self.mlp = FeedForward(channels)

    def forward(self, x: layers.SparseTensor) -> layers.SparseTensor:
        features = x.features + self.attn(x.replace_feature(self.norm(x.features))).features
        return x.replace_feature(features + self.mlp(self.norm(features)))


class ObjectNorm(nn.GroupNorm):
    """Group normalisation over all the voxels of the object."""

    def forward(self, features: Tensor) -> Tensor:
        def by_group(values: Tensor) -> Tensor:
            # A float32 sum of a million rows would drift.
            means = values.unflatten(1, (self.num_groups, -1)).mean(2).double().mean(0)
            return (
                means[:, None]
                .expand(-1, values.shape[1] // self.num_groups)
                .flatten()
                .to(values.dtype)
            )

        centred = features - by_group(features)
        gain = self.weight / (by_group(centred * centred) + self.eps).sqrt()
        return centred * gain + self.bias


class SubdivideBlock(layers.SparseModule):
    def __init__(self, channels: int, out_channels: int, groups: int) -> None:
        super().__init__()
        self.act_layers = layers.SparseSequential(ObjectNorm(groups, channels), nn.SiLU())
        self.subdivide = layers.Subdivide()
        self.out_layers = layers.SparseSequential(
            layers.SubMConv3d(channels, out_channels),
            ObjectNorm(groups, out_channels),
            nn.SiLU(),
            layers.SubMConv3d(out_channels, out_channels),
        )
        self.skip_connection = layers.SubMConv3d(channels, out_channels, 1)

    def forward(self, x: layers.SparseTensor) -> layers.SparseTensor:
        main = self.out_layers(self.subdivide(self.act_layers(x)))
        skip = self.subdivide(
            self.skip_connection(x)
        )  # the same as after, on an eighth of the rows
        return main.replace_feature(main.features + skip.features)


class MeshDecoder(nn.Module):
    """Decodes one object. The defaults and the state dict are those of the published model."""

    def __init__(
        self,
        resolution: int = 64,
        channels: int = 768,
        blocks: int = 12,
        heads: int = 12,
        window: int = 8,
        groups: int = 32,
        latent_channels: int = 8,
    ) -> None:
        super().__init__()
        self.input_layer = nn.Linear(latent_channels, channels)
        steps = torch.arange(channels // 6) / (channels // 6)
        self.register_buffer("frequencies", 1 / 10000**steps, persistent=False)
        self.blocks = layers.SparseSequential(
            *(WindowBlock(channels, heads, window, n % 2 * (window // 2)) for n in range(blocks))
        )
        self.upsample = layers.SparseSequential(
            SubdivideBlock(channels, channels // 4, groups),
            SubdivideBlock(channels // 4, channels // 8, groups),
        )
        self.out_layer = nn.Linear(channels // 8, SDF + DEFORMATION + WEIGHTS + COLOURS)
        self.mesher = layers.FlexiCubes(4 * resolution)

    def forward(self, feats: Tensor, coords: Tensor) -> layers.Mesh:
        """`feats` is `[voxels, 8]` and `coords` is `[voxels, 3]`, with no batch column."""
        angles = coords[:, :, None] * self.frequencies
        position = torch.cat([angles.sin(), angles.cos()], 2).flatten(1)
        position = functional.pad(position, (0, self.input_layer.out_features - position.shape[1]))
        x = self.upsample(
            self.blocks(layers.SparseTensor(self.input_layer(feats) + position, coords))
        )
        sdf, deformation, weights, colours = self.out_layer(x.features).split(
            [SDF, DEFORMATION, WEIGHTS, COLOURS], 1
        )
        return self.mesher(
            x.coords,
            sdf - 1 / self.mesher.resolution,
            deformation.unflatten(1, (8, 3)),
            weights,
            colours.unflatten(1, (8, 6)),
        )


def torus(resolution: int) -> dict[str, np.ndarray]:
    """Random latents on the voxels of a torus's surface."""
    x, y, z = (np.indices((resolution,) * 3) + 0.5) / resolution - 0.5
    distance = np.hypot(np.hypot(x, y) - 0.3, z) - 0.12
    coords = np.argwhere(abs(distance) < 0.6 / resolution)
    return {"feats": np.random.default_rng(0).normal(size=(len(coords), 8)), "coords": coords}


def main(arguments: list[str] | None = None) -> cf.Report:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--checkpoint", type=Path, help="the decoder's .safetensors file")
    size.add_argument("--small", action="store_true", help="two narrow blocks on a coarse grid")
    parser.add_argument("--latents", type=Path, help="an .npz of one object's feats and coords")
    parser.add_argument("--out", type=Path, default=Path("build/trellis"), help="a folder")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    decoder = MeshDecoder(16, 32, blocks=2, heads=2, groups=2) if options.small else MeshDecoder()
    if options.checkpoint:
        decoder.load_state_dict(safetensors.torch.load_file(options.checkpoint))
    else:
        nn.init.constant_(decoder.out_layer.bias[:SDF].data, -0.5)  # so that most cells are inside
    given = np.load(options.latents) if options.latents else torus(decoder.mesher.resolution // 4)
    if given["coords"][:, :-3].any():
        parser.error("the latents hold more than one object")
    feats, coords = given["feats"].astype(np.float32), given["coords"][:, -3:].astype(np.int32)

    options.out.mkdir(parents=True, exist_ok=True)
    model, example = options.out / "decoder.onnx", (feats[:300], coords[:300])
    report = export(decoder, tuple(map(torch.from_numpy, example)), model, fuse=True)
    print(report)

    session, start = cf.create_session(model), time.perf_counter()
    vertices, faces, colours = session.run(None, {"feats": feats, "coords": coords})
    print(f"{len(coords)} voxels to {len(faces)} faces in {time.perf_counter() - start:.1f} s")
    mesh = trimesh.Trimesh(vertices, faces, vertex_colors=colours[:, :3], process=False)
    mesh.export(options.out / "mesh.ply")
    print(f"Wrote {model} and {options.out / 'mesh.ply'}")
    return report


if __name__ == "__main__":
    main()
