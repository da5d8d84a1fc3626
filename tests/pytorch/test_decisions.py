"""Each decision that Python takes in a trace gets both paths, or a check that names its line."""

import contextlib
import inspect
import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from building import forms, op_types
from pytorch.modules import Exported, Lambda, as_feed, example

import companionforge_rewrite as cf
from companionforge_rewrite.errors import InputError
from companionforge_rewrite.pytorch import ExportError, export, layers, paths

pytestmark = pytest.mark.filterwarnings("error:the file will refuse")


def rows(count, kept=None):
    """An example in which the first channel is positive in `kept` rows."""
    feats, coords = (x[:count] for x in example(1, 700, (2, 12, 12, 12)))
    if kept is not None:
        feats[:, 0] = feats[:, 0].abs() * torch.where(torch.arange(count) < kept, 1, -1)
    return feats, coords


CASES = [rows(0), rows(1), rows(1, 0), rows(15), rows(600), *(rows(40, n) for n in (0, 1, 15, 16))]


def assert_same(module, exported, cases=CASES):
    for args in cases:
        with torch.no_grad():
            wanted = module(*args)
        exported.assert_gives(args, wanted if isinstance(wanted, tuple) else [wanted])


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_decisions.py:{first + next(n for n, x in enumerate(lines) if text in x)}"


def keep(feats):
    return feats[feats[:, 0] > 0]


def no_input(feats, coords):
    if len(coords) == 0:
        return feats.new_ones(4), coords
    return feats.amax(0), coords + coords.amax(0)


def nothing_kept(feats, _):
    kept = keep(feats)
    if not kept.numel():
        return -feats.sum(0)
    return kept.amax(0) if kept.shape[0] > 0 else kept.new_zeros(4)


def empty_mask(feats, _):
    mask = feats[:, 0] > 0
    return feats[mask].amax(0) if mask.any() else feats.sum(0)


def few_kept(feats, _):
    kept = keep(feats)
    return kept if len(kept) < 16 else kept.topk(16, 0).values


def equal_counts(feats, _):
    kept = keep(feats)
    scale = feats.new_ones(len(kept)).sum()
    return (kept + feats) * scale if len(kept) == len(feats) else feats * scale


def divisible(feats, _):
    return feats.view(-1, 20).sum(1) if len(feats) % 5 == 0 else feats[:, 0]


def one_count(feats, _):
    return feats.view(-1, 300, 4).sum(1) if len(feats) == 600 else feats


def padded(feats, _):
    if len(feats) % 8:
        feats = torch.cat([feats, feats.new_ones(8 - len(feats) % 8, 4)])
    return feats.view(-1, 8, 4).sum(1)


def by_value(feats, coords):
    return feats * 2 if coords.sum().item() % 2 else feats - 1


def arithmetic(feats, _):
    kept = keep(feats)
    count, rest = kept.shape[0], kept[1:]
    sizes = [max(count, 1), min(count, 2), max(len(feats), 1), len(rest), len(kept[:15])]
    return kept.sum(0) / float(max(count, 1)), torch.stack([torch.full((), n) for n in sizes])


def after_a_short_cut(feats, _):
    kept, odd = keep(feats), feats.clone()
    odd[1::2] = feats[1::2] + 1
    return odd, kept.diff(dim=0), feats.sum(0) / max(len(kept), 1), feats[: min(len(feats), 20, 30)]


def as_numbers(feats, _):
    is_many = int(len(feats) / (len(feats) + 1) * 10) > 5
    return feats.sum(0) + int(is_many) + float(is_many) + sum([is_many])


def first_two(feats, _):
    return sum((feats[row] for row in range(min(len(feats), 2))), feats.new_ones(4))


def each_item(feats, coords):
    items = coords[:, 0].max() + 1 if len(coords) else 1
    return torch.stack([feats[coords[:, 0] == item].sum(0) for item in range(items)])


def mean_of_nothing(feats, _):
    mean = keep(feats).mean().item()
    return feats + (1 if mean > 0 else 2 if mean <= 0 else 3)


def tried(feats, _):
    def checked(kept):
        if len(kept) == 1:
            raise ValueError("too few")
        return kept

    kept, share = keep(feats), 0.0
    with contextlib.suppress(ZeroDivisionError):
        share = 1 / len(kept)
    try:
        return checked(kept).max() + share
    except (RuntimeError, ValueError):
        return feats.sum() + share


def other_rank(feats, _):
    return feats.new_zeros(0) if feats.shape[0] == 0 else feats * 2


@pytest.mark.parametrize(
    ("function", "branches"),
    [
        (no_input, 1),
        (nothing_kept, 1),
        (empty_mask, 1),
        (few_kept, 1),
        (equal_counts, 1),
        (divisible, 1),
        (one_count, 1),
        (padded, 1),
        (by_value, 1),
        (other_rank, 1),
        (as_numbers, 1),
        (first_two, 1),
        (each_item, 1),
        (mean_of_nothing, 1),
        (tried, 1),
        (arithmetic, 0),
        (after_a_short_cut, 1),
    ],
)
def test_both_paths_give_pytorchs_result(function, branches, tmp_path):
    exported = Exported(module := Lambda(function), example(), tmp_path)
    assert op_types(exported.model).count("If") == branches
    assert_same(module, exported, [*CASES, rows(40, 40)])


def test_a_network_with_a_guard_in_each_block_fuses_once_and_takes_an_empty_frame(tmp_path):
    def forward(feats, coords, *blocks):
        x = layers.SparseTensor(feats, coords, (12, 12, 12))
        for block in blocks:
            x = block(x)
            if x.features.shape[0] > 0:
                x = x.replace_feature(x.features - x.features.amax(0))
        return x.features, x.coords, x.dense(2)

    strided = layers.SparseConv3d(4, 4, 2, 2)
    module = Lambda(forward, layers.SubMConv3d(4, 4), strided, layers.SubMConv3d(4, 5))
    exported = Exported(module, rows(150), tmp_path)
    assert forms(exported.report) == ["coordinate", "strided", "coordinate"]
    assert not {"Loop", "NonZero", "TopK", "Unique"} & {*exported.machinery}
    assert_same(module, exported, CASES[:5])


def test_an_empty_frame_has_its_path_where_there_are_too_many(tmp_path, monkeypatch):
    def forward(feats, coords):
        classes = (feats[coords[:, 1] == n] for n in range(3) if n in coords[:, 1])
        return torch.cat([feats[:0], *(x - x.amax(0) for x in classes)])

    monkeypatch.setattr(paths, "_MOST_TRACES", dict.fromkeys(paths._MOST_TRACES, 2))
    with pytest.warns(UserWarning, match="too many paths"):
        exported = Exported(module := Lambda(forward), example(), tmp_path)
    assert_same(module, exported, [rows(0), rows(600)])


def test_calls_that_a_trace_cannot_follow_have_substitutes(tmp_path):
    def forward(feats, coords):
        assert len(feats) > 0
        kept, marked = keep(feats), feats.clone()
        marked[feats[:, 0].argmax(), 1:] = feats[:1, :3].squeeze(0)
        counts = torch.as_tensor(len(kept)), feats.new_tensor([len(feats)])
        padded = torch.nn.utils.rnn.pad_sequence([kept, keep(-feats)], padding_value=2)
        return marked, *counts, padded, torch.cdist(kept, kept + 3), feats.T @ feats[:, 0]

    exported = Exported(module := Lambda(forward), example(), tmp_path)
    assert_same(module, exported, CASES[1:])


def test_attention_takes_an_empty_frame_with_no_guard(tmp_path):
    def forward(feats, coords, attention):
        return attention(layers.SparseTensor(feats, coords)).features

    exported = Exported(module := Lambda(forward, layers.WindowAttention(4, 2)), rows(40), tmp_path)
    assert not exported.machinery
    assert_same(module, exported, CASES[:2])


def test_paths_that_are_alike_and_tests_of_buffers_leave_nothing(tmp_path):
    class Chatty(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("is_ready", torch.tensor(True))

        def forward(self, feats):
            self.is_large = bool(len(feats) > 5000)
            return feats.relu() if self.is_ready else feats

    export(Chatty(), example()[:1], tmp_path / "model.onnx")
    assert op_types(onnx.load(tmp_path / "model.onnx")) == ["Relu"]


def validated(feats, coords):
    assert len(feats) < 500
    if (coords < 0).any():
        raise ValueError("below zero")
    assert len(feats) == 0 or feats.max() < 100
    return feats * 2


def test_a_path_that_raises_becomes_a_check_that_names_its_line(tmp_path):
    exported = Exported(module := Lambda(validated), example(), tmp_path)
    assert_same(module, exported, CASES[:4])
    feats, coords = rows(40)
    for args, text in (
        (rows(600), "< 500"),
        ((feats, -coords), "< 0"),
        ((feats + 200, coords), "< 100"),
    ):
        place = line_of(validated, text)
        with pytest.raises(InputError, match=f"requires that the test at {place} is"):
            cf.create_session(exported.fused).run(None, as_feed(args))
        with pytest.raises(Exception, match=place):
            ort.InferenceSession(tmp_path / "model.onnx").run(None, as_feed(args))


def untraceable(feats, _):
    return feats if len(feats) > 15 else torch.tensor(np.cumsum(feats.numpy(), 0))


def other_dtype(feats, _):
    return feats if len(feats) > 15 else feats.long()


def in_chunks(feats, _):
    start, total = 0, feats.new_zeros(4)
    while start < len(feats):
        start, total = start + 50, total / 2 + feats[start : start + 50].sum(0)
    return total


def by_range(feats, _):
    return sum((feats * step for step in range(len(feats) // 500 + 2)), feats)


def squeezed(feats, _):
    return feats[(feats[:, 0] > 0).nonzero().squeeze()].sum(0)


def steps(feats, _):
    return feats * len(keep(feats).diff(dim=0))


def chunked(feats, _):
    return sum(part.sum(0) * number for number, part in enumerate(feats.split(200), 1))


@pytest.mark.parametrize(
    ("function", "text", "refused", "warning"),
    [
        (untraceable, "> 15", rows(15), "numpy"),
        (other_dtype, "> 15", rows(15), "its results are"),
        (in_chunks, "while", rows(600), "too many paths"),
        (by_range, "in range", rows(600), None),
        (squeezed, "squeeze()", rows(40, 1), None),
        (steps, "diff", rows(40, 0), None),
        (chunked, "split", rows(600), None),
    ],
)
def test_what_has_one_path_is_checked(function, text, refused, warning, tmp_path):
    with warnings.catch_warnings(record=True, action="always") as seen:
        exported = Exported(module := Lambda(function), example(), tmp_path)
    told = [str(each.message) for each in seen if "will refuse" in str(each.message)]
    assert [warning in message for message in told] == [True] * bool(warning)
    assert_same(module, exported, [rows(40, 16), rows(160)])
    for model in (exported.model, exported.fused):
        with pytest.raises(InputError, match=line_of(function, text)):
            cf.create_session(model).run(None, as_feed(refused))


def pooled(feats, _):
    return torch.nn.functional.adaptive_avg_pool1d(feats.T[None], 5)


def test_what_the_exporter_assumes_after_the_trace_is_refused(tmp_path):
    with pytest.raises(ExportError, match=r"operator at modules.py:\d+ exports for one size"):
        export(Lambda(pooled), example(), tmp_path / "model.onnx")


def falls_back(feats, _):
    try:
        return feats * float(feats.numpy().max() < 100)
    except Exception:
        return feats


def test_a_handler_may_not_hide_what_cannot_be_traced(tmp_path):
    with pytest.raises(
        ExportError, match=f"{line_of(falls_back, 'numpy')} .* fails only in a trace"
    ):
        export(Lambda(falls_back), example(), tmp_path / "model.onnx")


def test_a_path_that_an_example_takes_must_export(tmp_path):
    with pytest.raises(ExportError, match=f"other path at {line_of(untraceable, '> 15')}"):
        export(Lambda(untraceable), example(), tmp_path / "model.onnx", check_args=[rows(9)])


def test_an_example_may_take_the_path_for_no_rows(tmp_path):
    module = Lambda(nothing_kept)
    assert_same(module, Exported(module, rows(40, 0), tmp_path))


def test_one_row_that_is_selected_broadcasts(tmp_path):
    module = Lambda(lambda feats, _: feats - feats[feats[:, 0] == feats[:, 0].max()])
    assert_same(module, Exported(module, example(), tmp_path), CASES[1:])
