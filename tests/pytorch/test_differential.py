"""The operators of sparse code, against eager PyTorch on no rows, boundaries and extremes.

To cover another, add an expression to a table. `differential.scene` has the names that it may use.
"""

import onnx
import pytest
from building import op_types
from pytorch.differential import Expressions, differences, eager, scene, scenes

from companionforge_rewrite.errors import ExportError
from companionforge_rewrite.pytorch import export

EXACT = {
    "cells": """
        x // 0.1; x % 0.1; x // -0.15; x % -0.15; x // y; x % y; x.fmod(0.1); 1.0 % y; c // 0.3
        x.div(0.1, rounding_mode="floor"); x.div(0.1, rounding_mode="trunc"); x / 0.1; c / 3
        c.float() // 2; c.float() // 3; x.double() // 0.1; x.double() * 0.7 + 0.1; x > 0.1
        x.double().clamp(-0.1, 0.1); x.double().masked_fill(x > 0, 0.1); x.clamp(min=0)
        x.half() // 0.1; x.half() % 0.1; x.half() / 1e5; ((x.half() + 3.3) / 0.05).floor()
        x.round(); x.trunc(); x.half().sign(); x.nan_to_num(0, 9, -9).long(); x.signbit()
        (2.0 ** (i * 9)).log2().ceil(); (10.0 ** i).log10().floor(); torch.histc(x, 10, -1, 1)
        (x.double() * 1e300).isinf(); torch.copysign(x, y); torch.fmax(x, y)
    """,
    "keys": """
        k // -7; k % 7; k.fmod(7); k.div(-7, rounding_mode="trunc"); 100 // (i + 1); k.int()
        k >> 3; c << 2; 1 << i; k >> (i[:, None] * 10); k * 73856093 ^ k >> 32; k.relu()
        k.clamp(0, 2**40 + 1); k.minimum(c); k == 2**53 + 1; torch.full_like(k, 2**62 + 1)
        k ** 3; c ** 2; k ** 0; 31 ** (i * 20); c ** (i[:, None] - 2).int(); k ** torch.arange(4)
        k * 1000003 ** torch.arange(4); k.sum(); k.sum(0); k.sum(1); c.sum(0, dtype=torch.int32)
        k.cumsum(0); c.cumsum(0); k.prod(1); (k | 1).prod(); k.cumprod(1); (k | 1).cumprod(0)
        k.T @ k; torch.einsum("nc->c", k); k.diagonal(-1); m + m; torch.where(m, m, i > 2)
    """,
    "numbers": """
        x[: int(n * 0.7)]; x[: round(n * 0.35)]; x[: math.ceil(n * 0.1)]; x[: int(n**0.5)]
        x[: int(n // 1.1)]; x.double() * (n / 3); x / (n + 0.1); k * n**7; k * -(-n // 8)
        k * (n % -8); k + (n << 2); torch.full((2,), n * 0.7, dtype=torch.double); c > n * 0.07
        x.clamp(max=n / 100); k + int(m.float().sum().item() * 0.7); torch.arange(n, 0, -2)
        x.double() * torch.sym_sqrt(torch.sym_float(n))
        x.double() * (m.double().sum() / 7).item(); x[m][: int(x[m].shape[0] * 0.7)]
    """,
    "order": """
        m.any(); m.all(); (x > 0).any(0); (x > 0).all(-1, keepdim=True); x[m].any(); m.sum()
        x.amax(1); x.min(1, keepdim=True)[1]; x.argmax(1); k.argmin(1); (x > 0).max(1)[1]
        x.topk(2)[0]; x.topk(2, largest=False)[0]; k.topk(3)[0]; x.sort(dim=0, stable=True)[1]
        x.median(); k.median(1)[0]; x.kthvalue(2, 1, True)[0]; x.cummin(0)[1]; torch.isin(x, y)
        k.unique(return_inverse=True)[1]; (c // 8).unique(dim=0, return_counts=True)[1]
        x.round().unique(); k.unique_consecutive(return_counts=True)[1]
        i.unique_consecutive(return_inverse=True)[1]; (c // 9).unique_consecutive(dim=0)
        torch.bucketize(x, torch.tensor([-0.5, 0.1, 1.0]), right=True); c.unique_consecutive()
    """,
    "extremes of some rows": """
        x.max(); x.min(0)[0]; x.argmax(0); x.argmin(keepdim=True); k.max(); x.median(0)[0]
    """,
    "indices": """
        x[m]; x[x > 0]; x[m, i[m] % 4]; x[torch.arange(n).int()]; x.masked_select(y > 0)
        x.view(n, 2, 2)[torch.arange(n), :, i % 2]; x[torch.arange(n)[:, None], c.long() % 4]
        c.short().nonzero(); put(x, m, y[m]); put(x, at[m, 1], 2.0); put(x.T, at[:, m], 1.0)
        put(x, at[:, 1:3], y[:, :1]); put(x.view(n, 2, 2), at[:, torch.tensor([1]), 0], y[:, :1])
        torch.zeros(8).put(i, x[:, 0], accumulate=True); k.new_zeros(8, 4).index_add(0, i, k)
        x.scatter(1, i[:, None] % 4, y); i.bincount(); i.bincount(x[:, 0], 10).float()
        x[:, 0].scatter_reduce(0, torch.arange(n), y[:, 0], "amax", include_self=False)
        y[:1].sum(0).expand(8, 4).index_reduce(0, i, x, "amin")
    """,
    "layout": """
        x.T.reshape(2, 2, n); x.view(n, 2, 2, 1).flatten(1, 2); x.unflatten(1, (2, -1))
        x.squeeze(1); x.repeat_interleave(2, -1); x.repeat_interleave(2); x.repeat_interleave(i, 0)
        x.repeat_interleave((y > 0).sum(1), 0); x.roll((1, -5), (0, 1)); x.roll(3); x.flip(0)
        x.narrow(1, -2, 2); x[-3:]; x.split(3, 1)[1]; F.pad(x, (0, 0, 0, -n % 8), value=-inf)
    """,
}
ROUNDED = {
    "reductions": """
        x.sum(0); x.mean(); x[m].mean(0, keepdim=True); x.mean(1); x.var(0); x.std(1)
        x.std(0, unbiased=False); x.half().mean(0); x.norm(dim=0); x.norm(3, 1); x.norm(inf, 1)
        x.logsumexp(0); x.softmax(0); x.prod(1); (x / 99 + 1).cumprod(0); F.normalize(x)
        F.group_norm(x.T[None], 2, torch.arange(4.0), torch.ones(4)); F.instance_norm(x.T[None])
        F.instance_norm(x.T[None], torch.ones(4), torch.ones(4) * 2, use_input_stats=False)
        F.layer_norm(x, (4,)); F.layer_norm(x.T, (n,))
    """,
    "products": """
        x.T @ y; torch.einsum("nhc,mhc->hnm", x[:99].view(-1, 2, 2), y[:50].view(-1, 2, 2))
        torch.einsum("nkc,kco->no", x.view(n, 2, 2), torch.arange(12.0).view(2, 2, 3))
        torch.einsum("nc,kco->nko", x, torch.arange(24.0).view(2, 4, 3))
        torch.einsum("...c,...d", x, y); torch.einsum("nii->n", x.view(n, 2, 2))
        torch.einsum("nc,c,nd->dn", x, torch.arange(4.0), y)
        torch.einsum("nc,nc->n", x, y[:, :1]); torch.cdist(x[:20], y[:20])
        torch.baddbmm(y[:, None], x[:, :1, None], x[:, None], beta=0)
        F.scaled_dot_product_attention(*[x[None, :99]] * 3, is_causal=True)
        F.scaled_dot_product_attention(*[i[:99, None] / 8] * 3, m[None, :99].float().log())
    """,
    "functions": """
        torch.atan2(x, y); x.log1p(); x.expm1(); x**0.5; 2**x; 10000 ** (i / 8); torch.hypot(x, y)
        F.cosine_similarity(x, y); F.embedding_bag(c.long() % 8, torch.eye(8), padding_idx=3)
        F.logsigmoid(x * 50); torch.logaddexp(x, y); torch.arange(0, n, 0.1)
    """,
}
LONG = """
    x.sum(); x.sum(0); x.mean(0); x.var(0); x.norm(dim=0); x.cumsum(0); x.softmax(0); x.logsumexp(0)
    F.group_norm(x.T[None], 2); F.instance_norm(x.T[None]); F.layer_norm(x.T, (n,))
    F.batch_norm(x, None, None, training=True); i.repeat_interleave(i % 2)
"""


def expressions(table):
    return [part.strip() for line in table.strip().splitlines() for part in line.split(";")]


@pytest.mark.parametrize("name", [*EXACT, *ROUNDED])
def test_the_export_gives_what_pytorch_does(name, tmp_path):
    lines, tolerance = expressions((EXACT | ROUNDED)[name]), 1e-5 * (name in ROUNDED)
    assert not list(differences(lines, tmp_path / "model.onnx", scenes(), tolerance))
    assert "Einsum" not in op_types(onnx.load(tmp_path / "model.onnx"))


def test_a_million_rows_do_not_drift(tmp_path):
    def in_doubles(line, inputs):  # some of PyTorch's own float32 kernels drift too
        result = eager(line, inputs | {"x": inputs["x"].double()})
        return result.float() if result.is_floating_point() else result

    inputs = scene(1_000_000)
    inputs["x"] += 3
    path = tmp_path / "model.onnx"
    assert not list(differences(expressions(LONG), path, {"many": inputs}, 2e-6, in_doubles))


@pytest.mark.parametrize(
    ("line", "reason"),
    [("x * round(n / 3, 1)", "rounds in decimal"), ("x.histc()", "needs a min and a max")],
)
def test_what_cannot_be_right_is_refused(line, reason, tmp_path):
    with pytest.raises(ExportError, match=reason):
        export(Expressions([line]), tuple(scene(9).values()), tmp_path / "model.onnx")
