"""What To Diffusers Keys does besides renaming. `test_spellings.py` checks the tables."""

import pytest
import torch

from support import models
from support.tensors import E4M3, assert_same, lazy, real_values, refused
from support.twins.in_diffusers import twin
from weightloom import core

UNET = "model.diffusion_model."


def native(name):
    return core.to_comfy_keys(lazy(twin(name).weights))


def edited(name, extra):
    return lazy(core.to_tensors(native(name)) | extra)


@pytest.mark.parametrize("shard_size", ["", "100KB"])
def test_diffusers_loads_the_folder_once_it_has_the_base_models_config(shard_size, tmp_path):
    network, result = twin("flux").network, core.to_diffusers_keys(native("flux"))
    assert "no config.json is made" in str(result.report) and not result.report.warnings
    core.save(result, tmp_path / "transformer", as_folder=True, shard_size=shard_size)
    network.save_config(tmp_path / "transformer")
    assert_same(type(network).from_pretrained(tmp_path / "transformer").state_dict(), twin("flux").weights)


def test_a_config_stays_only_if_it_is_for_diffusers(tmp_path):
    twin("wan").network.save_pretrained(tmp_path)
    folder = core.load(tmp_path / "diffusion_pytorch_model.safetensors")
    passed = core.to_diffusers_keys(folder)
    assert_same(passed, twin("wan").weights)
    assert "config.json" in passed.side_files and "config.json" not in str(passed.report)
    original = core.StateDict(native("wan").tensors, side_files={"config.json": b"{}"})
    assert not core.to_diffusers_keys(original).side_files


def test_what_is_left_out_of_a_checkpoint_is_told():
    checkpoint = models.prefixed(UNET, core.to_tensors(native("sdxl"))) | {"v_pred": torch.empty(0)}
    result = core.to_diffusers_keys(lazy(checkpoint | models.prefixed("first_stage_model.", models.vae())))
    assert_same(result, twin("sdxl").weights)
    assert ("Left out", "vae (first_stage_model.)") in result.report.rows
    (warning,) = result.report.warnings
    assert "v_pred" in warning and "prediction_type" in warning


def test_a_weight_that_no_program_reads_is_left_out():
    result = core.to_diffusers_keys(edited("lumina2", {"norm_final.weight": torch.ones(72)}))
    assert_same(result, twin("lumina2").weights)
    assert ("Not needed", "norm_final.weight") in result.report.rows


@pytest.mark.parametrize("name", ["flux", "sd3", "qwen_image"])
@pytest.mark.parametrize("format", ["fp8_e4m3fn_scaled", "nvfp4"])
def test_quantized_layers_give_their_real_values(name, format):
    quantized = core.quantize(native(name), format)
    result = core.to_diffusers_keys(quantized)
    assert {tensor.encoding for tensor in result.tensors.values()} == {"bf16", "fp32"}
    assert "does not read such scales" in result.report.warnings[0]
    assert_same(real_values(result), core.to_tensors(core.to_diffusers_keys(lazy(real_values(quantized)))))


def test_plain_fp8_keeps_its_bits():
    narrow = {key: it.to(E4M3) for key, it in twin("sd3").weights.items()}
    assert_same(core.to_diffusers_keys(core.to_comfy_keys(lazy(narrow))), narrow)


@pytest.mark.parametrize(
    ("name", "stack", "theirs"),
    [
        ("flux2", "double_blocks", "transformer_blocks"),
        ("lumina2", "layers", "layers"),
        ("sdxl", "output_blocks.1.1.transformer_blocks", "up_blocks.0.attentions.1.transformer_blocks"),
    ],
)
def test_a_pruned_stack_stays_known_there_and_back(name, stack, theirs):
    pruned = core.prune(native(name), f"{stack}: 1")
    result = core.to_diffusers_keys(pruned)
    assert [(stack, it.kept) for stack, it in result.provenance.renumbered.items()] == [(theirs, (1,))]
    assert f"{theirs} has 1 block" in result.report.warnings[0]
    assert core.to_comfy_keys(result).provenance.renumbered == pruned.provenance.renumbered


def test_what_cannot_be_placed_stops():
    with refused("cannot place", "new_branch.weight", "Select"):
        core.to_diffusers_keys(edited("flux", {"new_branch.weight": torch.ones(1)}))
    with refused("cannot place", "single_blocks.0.linear1.weight"):  # an MLP of twice the width, not four times
        core.to_diffusers_keys(edited("flux", {"single_blocks.0.linear1.weight": torch.ones(160, 32)}))
    with refused("a layer twice"):
        core.to_diffusers_keys(edited("flux", {"single_blocks.0.norm.key_norm.weight": torch.ones(16)}))
    with refused("cannot place", "output_blocks"):  # without every level, the way up cannot be told
        core.to_diffusers_keys(core.select(native("sdxl"), "!input_blocks.6-8"))
    with refused("has no diffusion model", "Flux.2", "SDXL"):
        core.to_diffusers_keys(lazy(models.t5()))
