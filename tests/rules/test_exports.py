"""Real PyTorch exports."""

import json

import pytest
from building import TESTDATA, exported, forms, fuse, op_types, reasons

import companionforge_rewrite as cf

INDEX_OPS = {"Attention", "NonZero", "ScatterElements", "ScatterND", "Softmax", "TopK", "Unique"}


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("conv/table_input/dynamo", "indexed"),
        ("conv/table_input/script", "indexed"),
        ("conv/grid_im2col/dynamo", "keyed"),
        ("conv/grid_im2col/raw", "keyed"),
        ("conv/grid4d_tap_loop/slim", "keyed"),
        ("conv/grid4d_tap_loop/dynamo", "coordinate"),
        ("conv/bounds_masked_assign/dynamo", "coordinate"),
        ("conv/densify_conv3d/script", "coordinate"),
        ("conv/dilated_x_fastest/slim", "coordinate"),
        ("conv/fp16_index_select/script", "coordinate"),
        ("conv/pairwise_anisotropic/dynamo", "coordinate"),
        ("conv/rulebook_index_add/script", "coordinate"),
        ("attention/additive_einsum/raw", "keyed"),
        ("attention/bool_mask_sdpa/dynamo", "keyed"),
        ("attention/bool_mask_sdpa/script", "keyed"),
        ("attention/masked_fill_shifted/dynamo", "keyed"),
        ("attention/masked_fill_shifted/script", "coordinate"),
    ],
)
def test_a_layer_fuses_and_leaves_no_index_machinery(name, form):
    case = json.loads((TESTDATA / name).with_name("case.json").read_text())
    fused, report = fuse(*exported(name), case["tolerance"])
    assert report.counts == case["expect"]
    assert forms(report) == [form]
    assert INDEX_OPS.isdisjoint(op_types(fused))
    assert not cf.optimize(fused).layers


@pytest.mark.parametrize(
    ("name", "form", "reason"),
    [
        ("conv_key_wraps", "keyed", "land on another voxel"),
        ("conv_row_zero_masked", "indexed", "bounds that its key alone does not decide"),
        ("attention_keys_collide", "keyed", "not an exact floor division"),
        ("attention_trunc_division", "keyed", "not an exact floor division"),
    ],
)
def test_a_trap_keeps_its_own_indices(name, form, reason):
    _, report = fuse(*exported(f"traps/{name}/dynamo"))
    assert forms(report) == [form]
    assert reason in reasons(report)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("conv_clamp_no_mask", "no mask or row of zeros"),
        ("embedding_matmul", "this is an embedding"),
        ("attention_keys_capped", "more than a test for equal integer keys"),
        ("attention_other_axis", "does not run over all the keys"),
        ("attention_probs_exposed", "used elsewhere"),
        ("attention_weak_mask", "a mask of -10 lets other windows leak in"),
    ],
)
def test_a_trap_is_left_as_it_was_with_one_reason(name, reason):
    model, feeds = exported(f"traps/{name}/dynamo")
    fused, report = fuse(model, feeds)
    assert fused == model
    assert [reason in miss.reason for miss in report.misses] == [True]
