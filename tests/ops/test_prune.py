import json
import re
from dataclasses import replace

import pytest
import torch

from support import models
from support.tensors import assert_same, dequantized, lazy, refused
from weightloom import core

PIXART_KEEP = "0-2,4,6,8,10,12,14,16,18,20,22,24,26-27"


def without_blocks(tensors, stack, kept):
    result = {}
    for key, tensor in tensors.items():
        match = re.fullmatch(re.escape(stack) + r"\.(\d+)\.(.*)", key)
        if not match:
            result[key] = tensor
        elif int(match[1]) in kept:
            result[f"{stack}.{kept.index(int(match[1]))}.{match[2]}"] = tensor
    return result


def configured(tensors, config):
    return replace(lazy(tensors), side_files={"config.json": json.dumps(config).encode()})


def config_of(state_dict):
    return json.loads(state_dict.side_file("config.json"))


def numbered(values, stack="tower"):
    return {f"{stack}.{index}.mix.weight": torch.tensor([float(value)]) for index, value in enumerate(values)}


def test_every_key_of_a_kept_block_survives_renumbered():
    tensors = models.wan(depth=12) | {"blocks.10.unforeseen.ids": torch.arange(3)}
    pruned = core.prune(lazy(tensors), " 1 - 2, 10;11 ")
    expected = without_blocks(tensors, "blocks", [1, 2, 10, 11])
    assert_same(pruned, expected)
    before, after = (sum(t.numel() for t in it.values() if t.is_floating_point()) for it in (tensors, expected))
    assert ("Parameters", f"{before:,} -> {after:,}") in pruned.report.rows


@pytest.mark.parametrize(
    ("dropped", "expected"),
    [
        ("remove", [16, 128]),
        ("average", [(8 + 16 + 32 + 64) / 4, 192]),
        ("fold", [(((16 + 8) / 2 + 32) / 2 + 64) / 2, 192]),
    ],
)
def test_dropped_blocks_go_into_the_kept_one_before_them_or_the_first(dropped, expected):
    assert_same(core.prune(lazy(numbered([8, 16, 32, 64, 128, 256])), "1,4", dropped=dropped), numbered(expected))


def test_pixart_folds_from_28_blocks_to_16():
    tensors = models.pixart_diffusers(depth=28, d=8)
    kept = [0, 1, 2, *range(4, 27, 2), 27]
    folded = dict(tensors)
    for key in tensors:
        if (match := re.fullmatch(r"transformer_blocks\.(\d+)\.(.*)", key)) and int(match[1]) not in kept:
            into = f"transformer_blocks.{int(match[1]) - 1}.{match[2]}"
            folded[into] = ((tensors[into].float() + tensors[key].float()) / 2).half()
    pruned = core.prune(configured(tensors, {"num_layers": 28}), PIXART_KEEP, dropped="fold")
    assert_same(pruned, without_blocks(folded, "transformer_blocks", kept))
    assert config_of(pruned) == {"num_layers": 16}


def test_quantized_layers_move_with_their_scales():
    quantized = core.quantize(lazy(models.wan()))
    expected = without_blocks(core.to_tensors(quantized), "blocks", [0, 3])
    assert_same(core.prune(quantized, "0,3"), expected)
    assert len(dequantized(expected)) < len(expected)


@pytest.mark.parametrize(
    ("keep", "stack", "words"),
    [
        ("", "single_blocks", ["`keep` is empty", "double_blocks (blocks 0-1), single_blocks (blocks 0-2)"]),
        ("0", "", ["several stacks", "double_blocks", "single_blocks"]),
        ("0", "blocks", ["no stack `blocks`"]),
        ("0-3", "single_blocks", ["`0-3`", "is numbered 0-2"]),
        ("0,0", "single_blocks", ["repeats"]),
        ("2,1", "single_blocks", ["out of order"]),
        ("2-1", "single_blocks", ["out of order"]),
        ("0:2", "single_blocks", ["`0:`", "0-2,4"]),
        ("-1", "single_blocks", ["no block number"]),
    ],
)
def test_bad_requests(keep, stack, words):
    with refused(*words):
        core.prune(lazy(models.flux()), keep, stack)


def test_unlike_blocks_cannot_be_mixed():
    tensors = numbered([1, 2], "layers") | {"layers.1.mix.weight": torch.ones(2)}
    with refused("layers.1.mix.weight is [2]", "`remove`"):
        core.prune(lazy(tensors), "0", dropped="average")


def test_config_follows_in_depth_and_lists():
    config = {
        "num_hidden_layers": 3,
        "layer_types": ["a", "b", "c"],
        "mlp_only_layers": [1, 2],
        "max_window_layers": 2,
        "patch_size": [1, 2, 2],
        "num_attention_heads": 3,
    }
    changes = {"num_hidden_layers": 2, "layer_types": ["a", "c"], "mlp_only_layers": [1], "max_window_layers": 1}
    assert config_of(core.prune(configured(numbered(range(3)), config), "0,2")) == config | changes


def test_each_stack_has_its_own_depth_field():
    flux = configured(models.flux(double=3, single=3), {"num_layers": 3, "num_single_layers": 3})
    assert config_of(core.prune(flux, "0", "single_blocks")) == {"num_layers": 3, "num_single_layers": 1}
    assert config_of(core.prune(flux, "0", "double_blocks")) == {"num_layers": 1, "num_single_layers": 3}
    towers = numbered(range(2), "vision_model.layers") | numbered(range(2), "text_model.layers")
    both = configured(towers, {"text_config": {"num_hidden_layers": 2}, "vision_config": {"num_hidden_layers": 2}})
    pruned = config_of(core.prune(both, "0", "vision_model.layers"))
    assert pruned == {"text_config": {"num_hidden_layers": 2}, "vision_config": {"num_hidden_layers": 1}}


def test_a_config_that_cannot_follow_is_warned_of():
    assert "no field that says 3" in core.prune(configured(numbered(range(3)), {"height": 3}), "0").report.warnings[-1]


def test_the_config_metadata_follows():
    config = {"transformer": {"num_layers": 4}, "vae": {"num_layers": 4}}
    pruned = core.prune(lazy(models.wan(), {"config": json.dumps(config)}), "0-1")
    assert json.loads(pruned.metadata["config"]) == {"transformer": {"num_layers": 2}, "vae": {"num_layers": 4}}


@pytest.mark.parametrize(
    ("name", "marks"),
    [
        ("SD3", ["joint_blocks.0.context_block.a"]),
        ("Chroma", ["distilled_guidance_layer.a"]),
        ("Mochi", ["t5_yproj.weight"]),
        ("Wan S2V", ["head.modulation", "patch_embedding.weight", "casual_audio_encoder.a"]),
        ("Wan Animate", ["head.modulation", "patch_embedding.weight", "face_adapter.a"]),
        ("Wan Dancer", ["head.modulation", "patch_embedding.weight", "patch_embedding_global.weight"]),
        ("SDXL", ["input_blocks.0.0.weight", "time_embed.0.weight", "label_emb.0.0.weight"]),
    ],
)
def test_families_that_comfy_would_load_wrongly_are_refused_by_name(name, marks):
    with refused(name, "cannot be pruned"):
        core.prune(lazy(numbered(range(3), "blocks") | {key: torch.ones(1) for key in marks}), "0", "blocks")


def test_text_encoders_are_warned_of_and_keep_their_position_bias():
    assert "T5: ComfyUI recognises text encoders by their depth" in str(core.prune(lazy(models.t5()), "0,2").report)
    with refused("relative_attention_bias", "Add block 0"):
        core.prune(lazy(models.t5()), "1-2")


def test_vace_is_pruned_in_whole_groups():
    vace = configured(models.wan(depth=6, vace=3), {"num_layers": 6, "vace_layers": [0, 2, 4]})
    halfway = core.prune(vace, "0-1,4-5", "blocks")
    assert "cannot pair up" in str(halfway.report)
    done = core.prune(halfway, "0,2", "vace_blocks")
    assert "cannot pair up" not in str(done.report) and "Wan VACE" in str(done.report)
    assert config_of(done) == {"num_layers": 4, "vace_layers": [0, 2]}
    with refused("before_proj"):
        core.prune(vace, "1-2", "vace_blocks")


def test_gaps_are_warned_of_and_pruning_closes_them():
    gapped = lazy({key: tensor for key, tensor in models.wan().items() if not key.startswith("blocks.1.")})
    assert "only the blocks 0,2-3" in str(core.inspect(gapped))
    assert_same(core.prune(gapped, "0-3"), without_blocks(models.wan(), "blocks", [0, 2, 3]))


def test_fields_that_only_look_like_the_stacks_are_left_alone():
    both = numbered(range(6), "encoder.layers") | numbered(range(6), "decoder.layers")
    config = {"encoder_layers": 6, "decoder_layers": 6, "num_hidden_layers": 6, "eos_token_id": list(range(6))}
    assert config_of(core.prune(configured(both, config), "0,3", "decoder.layers")) == config | {"decoder_layers": 2}


def test_a_periodic_pattern_of_layers_must_stay_true():
    model = configured(numbered(range(6)), {"num_hidden_layers": 6, "sliding_window_pattern": 3})
    with refused("sliding_window_pattern", "runs of 3"):
        core.prune(model, "0,2-5")
    assert config_of(core.prune(model, "0,4-5"))["num_hidden_layers"] == 3
