"""Real models' key lists, at full size."""

import math
import re

import pytest

from support.ggml_shapes import shapes_once_loaded
from support.layouts import LAYOUTS, layout, sparse_layout
from support.layouts.networks import from_comfy
from support.tensors import refused
from weightloom import core

FLUX, HUNYUAN = {"double_blocks": 19, "single_blocks": 38}, {"double_blocks": 20, "single_blocks": 40}
Z_IMAGE = {"context_refiner": 2, "layers": 30, "noise_refiner": 2}
SD15, SDXL = ({"input_blocks": n, "middle_block": 3, "output_blocks": n} for n in (12, 9))
# The components' families, the first one's outer stacks, and its number of `@linear` weights.
EXPECTED = {
    "clip_l": ("CLIP-L", {"text_model.encoder.layers": 12}, 72),
    "flux1_dev_allinone": ("Flux, CLIP-L, T5-XXL, Flux or SD3 VAE", FLUX, 304),
    "flux1_dev_(bfl|comfy_saved|fp8_comfy_quant)": ("Flux", FLUX, 304),
    "flux1_dev_diffusers": ("Flux*", {"single_transformer_blocks": 38, "transformer_blocks": 19}, 494),
    "hunyuanvideo_comfy": ("HunyuanVideo", HUNYUAN | {"txt_in.individual_token_refiner.blocks": 2}, 320),
    "hunyuanvideo_diffusers": (
        "HunyuanVideo*",
        {"context_embedder.token_refiner.refiner_blocks": 2, "single_transformer_blocks": 40, "transformer_blocks": 20},
        520,
    ),
    "llama31_8b": ("Llama 3.1 8B", {"model.layers": 32}, 224),
    "lora_.*": ("LoRA", None, None),
    "ltxv_2b_comfy": ("LTXV", {"transformer_blocks": 28}, 280),
    "ltxv_2b_diffusers": ("LTXV*", {"transformer_blocks": 28}, 280),
    "pixart_sigma_diffusers": ("PixArt*", {"transformer_blocks": 28}, 280),
    "qwen_image": ("Qwen-Image", {"transformer_blocks": 60}, 839),
    "sd15_.*": ("SD 1/2, CLIP-L, SD or SDXL VAE", SD15, 182),
    "sd35_large_diffusers": ("SD3*", {"transformer_blocks": 38}, 529),
    "sd3_medium_single": ("SD3, Flux or SD3 VAE", {"joint_blocks": 24}, 237),
    "sd3_medium_single_incl_te": ("SD3, CLIP-L, CLIP-G, T5-XXL, Flux or SD3 VAE", {"joint_blocks": 24}, 237),
    "sdxl_single.*": ("SDXL, CLIP-L, CLIP-G, SD or SDXL VAE", SDXL, 739),
    "sdxl_unet_diffusers": ("SDXL*", {"down_blocks": 3, "mid_block.resnets": 2, "up_blocks": 3}, 737),
    "t5xxl_.*": ("T5-XXL", {"encoder.block": 24}, 168),
    "umt5xxl_.*": ("UMT5-XXL", {"encoder.block": 24}, 168),
    "wan21_i2v_14b": ("Wan", {"blocks": 40}, 480),
    "wan21_i2v_14b_diffusers": ("Wan*", {"blocks": 40}, 480),
    "wan21_t2v_14b(_fp8_scaled)?": ("Wan", {"blocks": 40}, 400),
    "wan21_t2v_14b_diffusers": ("Wan*", {"blocks": 40}, 400),
    "wan21_t2v_1_3b": ("Wan", {"blocks": 30}, 300),
    "wan21_t2v_1_3b_diffusers": ("Wan*", {"blocks": 30}, 300),
    "wan21_vace_14b": ("Wan VACE", {"blocks": 40, "vace_blocks": 8}, 489),
    "z_image_comfy": ("Z-Image", Z_IMAGE, 150),
    "z_image_diffusers": ("Z-Image*", Z_IMAGE, 210),
}
TWINS = {
    "flux1_dev_diffusers": "flux1_dev_bfl",
    "hunyuanvideo_diffusers": "hunyuanvideo_comfy",
    "ltxv_2b_diffusers": "ltxv_2b_comfy",
    "z_image_diffusers": "z_image_comfy",
    **{f"wan21_{size}_diffusers": f"wan21_{size}" for size in ("i2v_14b", "t2v_14b", "t2v_1_3b")},
}
NOT_LINEAR = re.compile(r"embed|table|norm\w*\.weight|conv|bias|token|modulation$")


@pytest.mark.parametrize("name", LAYOUTS)
def test_family_components_stacks_and_linears(name, tmp_path):
    families, stacks, linears = next(it for pattern, it in EXPECTED.items() if re.fullmatch(pattern, name))
    model = core.load(sparse_layout(tmp_path, name))
    anatomy = model.anatomy
    parts = [part for kind in ("lora", "diffusion", "text", "vae") for part in anatomy.of_kind(kind)]
    assert ", ".join(part.family.name + "*" * part.family.diffusers_names for part in parts) == families
    assert families.split(",")[0].strip("*") in str(core.inspect(model))
    if stacks:
        outer = [it for it in anatomy.stacks if it.component is parts[0] and not re.search(r"\.\d", it.bare_name)]
        assert {stack.bare_name: stack.depth for stack in outer} == stacks
        assert len(anatomy.linear.intersection(parts[0].keys)) == linears
        for key in anatomy.linear:
            assert len(model.tensors[key].shape) == 2 and not NOT_LINEAR.search(anatomy.component_of[key].bare(key))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("sd15_single", 1_066_247_384 - 12_077),
        ("flux1_dev_fp8_comfy_quant", 11_901_408_320),
        ("wan21_t2v_14b_fp8_scaled", 14_288_491_584),
        ("umt5xxl_fp8_scaled", 5_680_910_336),
    ],
)
def test_parameter_counts_are_the_published_ones(name, parameters, tmp_path):
    assert core.load(sparse_layout(tmp_path, name)).parameters == parameters


@pytest.mark.parametrize(
    ("wide", "release"),
    [
        ("wan21_t2v_14b", "wan21_t2v_14b_fp8_scaled"),
        ("umt5xxl_encoder", "umt5xxl_fp8_scaled"),
        ("flux1_dev_bfl", "flux1_dev_fp8_comfy_quant"),
    ],
)
def test_quantize_picks_the_layers_that_the_releases_do(wide, release, tmp_path):
    quantized = core.quantize(core.load(sparse_layout(tmp_path, wide)))
    theirs = {key for key, (dtype, shape) in layout(release).items() if dtype == "F8_E4M3" and math.prod(shape) > 2}
    assert {key for key, tensor in quantized.tensors.items() if tensor.encoding == "fp8_e4m3fn_scaled"} == theirs


@pytest.mark.parametrize("name", TWINS)
def test_to_comfy_keys_gives_exactly_the_native_twin(name, tmp_path):
    diffusers, native = (core.load(sparse_layout(tmp_path, it)) for it in (name, TWINS[name]))
    converted = core.to_comfy_keys(diffusers)
    twin = {key.removeprefix("model.diffusion_model."): tensor.shape for key, tensor in native.tensors.items()}
    assert {key: tensor.shape for key, tensor in converted.tensors.items()} == twin
    assert ("cannot load" in str(core.inspect(diffusers))) == name.startswith(("wan", "hunyuan", "ltxv"))
    assert not core.inspect(converted).warnings
    with refused("To Comfy Keys"):
        core.merge([native, diffusers], on_mismatch="keep_first")
    assert not core.merge([native, converted]).report.warnings


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("sd15_single", "sd15_single_old_te"),
        ("flux1_dev_fp8_comfy_quant", "flux1_dev_comfy_saved"),
        ("flux1_dev_bfl", "flux1_dev_allinone"),
        ("sd15_inpaint", "sd15_single_ema"),
    ],
)
def test_other_spellings_of_one_model_line_up_wholly(a, b, tmp_path):
    first, second = (core.load(sparse_layout(tmp_path, name)) for name in (a, b))
    assert ("Merged", f"{len(first.anatomy.learned):,} tensors") in core.merge([first, second]).report.rows


@pytest.mark.parametrize("network", ["hunyuanvideo", "ltxv", "sd15", "sd3", "sdxl", "wan_vace_14b", "z_image"])
def test_a_gguf_from_ggmls_tools_gets_the_shapes_of_comfyuis_network(network):
    shapes = {key: tuple(shape) for key, shape in from_comfy(network).items()}
    as_convolutions = {
        key: (*it[:2], 1, 1) for key, it in shapes.items() if re.search(r"\d\.proj_(in|out)\.weight", key)
    }
    assert shapes_once_loaded(shapes | as_convolutions) == shapes
