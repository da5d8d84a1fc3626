"""Short ways to write a module, and to export and run one."""

import onnx
import torch
from building import INDEX_OPS, op_types, run_original, voxels
from torch import nn

import companionforge_rewrite as cf
from companionforge_rewrite.pytorch import export


class Lambda(nn.Module):
    """`function(feats, coords, *parts)` as a module."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, feats, coords):
        return self.function(feats, coords, *self.parts)


def example(*args, **kwargs):
    return tuple(map(torch.from_numpy, voxels(*args, **kwargs).values()))


def as_feed(args):
    return {"feats": args[0].numpy(), "coords": args[1].numpy()}


class Exported:
    """A module's export, and the same after fusing."""

    def __init__(self, module, args, folder, **options):
        export(module, args, folder / "model.onnx", **options)
        self.model, self.fused = (onnx.load(folder / "model.onnx") for _ in range(2))
        onnx.checker.check_model(self.model)
        self.report = cf.optimize(self.fused)
        self.machinery = sorted(op for op in op_types(self.fused) if op in INDEX_OPS)

    def results(self, args):
        """The outputs of both, as tensors."""
        for outputs in (
            run_original(self.model, as_feed(args)),
            cf.create_session(self.fused).run(None, as_feed(args)),
        ):
            yield list(map(torch.from_numpy, outputs))

    def assert_gives(self, args, wanted, tolerance=1e-4):
        for outputs in self.results(args):
            for actual, expected in zip(outputs, wanted, strict=True):
                slack = tolerance * expected.is_floating_point()
                torch.testing.assert_close(actual, expected, rtol=slack, atol=slack, equal_nan=True)
