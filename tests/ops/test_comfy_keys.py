import torch

from support import models
from support.tensors import assert_same, lazy, real_values, refused
from support.twins.in_diffusers import twin
from weightloom import core

PIXART = models.pixart_diffusers(d=8)
QKV = [f"transformer_blocks.0.attn1.to_{letter}.weight" for letter in "qkv"]


def test_fusing_copies_bits_and_keeps_a_merge_unrounded():
    assert_same(
        {"w": core.to_tensors(core.to_comfy_keys(lazy(PIXART)))["blocks.0.attn.qkv.weight"]},
        {"w": torch.cat([PIXART[key] for key in QKV])},
    )
    other = models.pixart_diffusers(1, d=8)
    before = core.to_comfy_keys(core.merge([lazy(PIXART), lazy(other)]))
    after = core.merge([core.to_comfy_keys(lazy(it)) for it in (PIXART, other)])
    assert_same(real_values(before), real_values(after))


def test_pieces_of_different_dtypes_are_fused_in_the_widest():
    mixed = PIXART | {QKV[1]: torch.randn(8, 8)}
    fused = core.to_tensors(core.to_comfy_keys(lazy(mixed)))["blocks.0.attn.qkv.weight"]
    assert torch.equal(fused, torch.cat([mixed[key].float() for key in QKV]))


def test_a_native_model_passes_through():
    assert_same(core.to_comfy_keys(lazy(models.wan())), models.wan())


def test_what_cannot_be_placed_stops():
    with refused("cannot place", "new_branch.weight"):
        core.to_comfy_keys(lazy(PIXART | {"new_branch.weight": torch.ones(1)}))
    with refused("blocks.0.attn.qkv.weight is made of 3 tensors"):
        core.to_comfy_keys(lazy({key: tensor for key, tensor in PIXART.items() if key != QKV[2]}))
    with refused("has no diffusion model", "Flux", "Wan", "Z-Image"):
        core.to_comfy_keys(lazy(models.t5()))


def test_a_unet_without_a_prompt_is_not_taken_for_sd():
    with refused("is UNet (diffusers names)"):
        core.to_comfy_keys(lazy({key: it for key, it in twin("sd1").weights.items() if ".attentions." not in key}))


def test_a_lora_is_still_extracted_from_unets_under_diffusers_names():
    unet = lazy(twin("sd1").weights)
    assert "lora_unet_conv_in.lora_up.weight" in core.extract_lora(unet, unet).tensors
