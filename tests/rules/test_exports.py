"""Real PyTorch exports."""

import json

import odd_voxels
import pytest
from building import INDEX_OPS, LAYERS, TESTDATA, exported, forms, fuse, op_types, reasons
from mutations import check_mutant

import companionforge_rewrite as cf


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
        ("conv/sorted_bisect_bmm/dynamo", "keyed"),
        ("conv/sorted_bucketize/slim", "keyed"),
        ("conv/unique_einsum/dynamo", "keyed"),
        ("conv/strided_new_coords/dynamo", "strided"),
        ("conv/strided_then_inverse/script", "strided inverse"),
        ("attention/sort_pad_unsort/dynamo", "keyed"),
        ("attention/sort_pad_unsort/slim", "keyed"),
        ("attention/fixed_slots/dynamo", "keyed"),
        ("attention/sorted_block_diagonal/dynamo", "keyed"),
        ("resample/down_unique_rows/dynamo", "coordinate"),
        ("resample/down_mean_include_self/slim", "keyed"),
        ("resample/down_max_bit_key/dynamo", "keyed"),
        ("resample/down_max_anisotropic/script", "keyed"),
        ("resample/down_then_up/dynamo", "keyed indexed"),
        ("resample/up_by_lookup/dynamo", "coordinate"),
        ("resample/subdivide_expand/dynamo", "coordinate"),
        ("resample/subdivide_by_counts/dynamo", "masked"),
        ("resample/subdivide_by_counts/script", "masked"),
        ("resample/subdivide_then_mask/slim", "masked"),
        ("mesh/dual_grid_fixed/dynamo", "dual_coordinate"),
        ("mesh/dual_grid_per_axis/slim", "dual_keyed"),
        ("mesh/dual_grid_weighted/dynamo", "dual_coordinate"),
        ("mesh/surface_nets/slim", "dual_coordinate"),
        ("mesh/marching_cubes/dynamo", "case_table"),
        (
            "models/trellis2_pruning_decoder/slim",
            "coordinate masked coordinate " * 2 + "dual_coordinate",
        ),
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
    assert forms(report) == form.split()
    assert INDEX_OPS.isdisjoint(op_types(fused))
    assert not cf.optimize(fused).layers


@pytest.mark.parametrize(
    ("name", "form", "reason"),
    [
        ("conv_key_wraps", "keyed", "land on another voxel"),
        ("subdivide_wrong_child", "coordinate", ""),
        ("conv_row_zero_masked", "indexed", "bounds that its key alone does not decide"),
        ("attention_keys_collide", "keyed", "not an exact floor division"),
        ("attention_trunc_division", "keyed", "not an exact floor division"),
    ],
)
def test_a_trap_keeps_its_own_indices(name, form, reason):
    _, report = fuse(*exported(f"traps/{name}/dynamo"))
    assert forms(report) == [form]
    assert reason in reasons(report)


def test_the_torchscript_exporters_truncation_is_named():
    _, report = fuse(*exported("traps/attention_trunc_division/script"))
    assert "divided by truncation" in reasons(report)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("conv_clamp_no_mask", "no mask or row of zeros"),
        ("conv_clamp_per_tap", "goes through a clamp before the sum"),
        ("conv_two_dense", "no mask between"),
        ("attention_padding_attended", "no mask keeps the padding out"),
        ("down_last_row_wins", "only the last row of each group is kept"),
        ("subdivide_features_tiled", "children get the wrong parent's features"),
        ("mesh_partial_quads", "one of its voxels may not exist"),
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
    assert report.misses[0].advice


@pytest.mark.parametrize("name", LAYERS)
def test_one_voxel_gives_the_originals_result_and_none_gives_nothing(name):
    model, (feed, *_) = exported(name)
    single = {key: rows[:1] * (key != "neighbours") for key, rows in feed.items()}
    fused, _ = fuse(model, [single], tolerance=1e-2)
    if "unique_einsum" not in name and "include_self" not in name:  # these take a maximum of none
        outputs = cf.create_session(fused).run(None, {key: rows[:0] for key, rows in feed.items()})
        assert [len(output) for output in outputs] == [0] * len(outputs)


@pytest.mark.parametrize("name", LAYERS)
def test_mutants_keep_their_numbers_whether_or_not_they_fuse(name):
    model, feeds = exported(name)
    outcomes = [check_mutant(model, feeds[1:], seed, tolerance=1e-2) for seed in range(4)]
    assert all(
        "repeats" in outcome or "outside" in outcome for outcome in outcomes if "refused" in outcome
    )


@pytest.mark.parametrize(
    "name", ["attention/bool_mask_sdpa/script", "resample/down_max_bit_key/dynamo"]
)
def test_repeats_and_coords_at_the_limits_give_the_originals_result(name):
    """tests/fuzz.py takes every layer."""
    assert set(odd_voxels.outcomes(name)) == {"same"}
