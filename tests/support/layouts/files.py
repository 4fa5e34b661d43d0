"""The networks as files hold them: prefixed, bundled with others, or quantized."""

import re

from support.layouts import networks
from support.layouts.networks import from_comfy, from_diffusers, without
from support.models import prefixed

DIFFUSION = "model.diffusion_model."
_SCHEDULE = """betas alphas_cumprod alphas_cumprod_prev sqrt_alphas_cumprod sqrt_one_minus_alphas_cumprod
    log_one_minus_alphas_cumprod sqrt_recip_alphas_cumprod sqrt_recipm1_alphas_cumprod posterior_variance
    posterior_log_variance_clipped posterior_mean_coef1 posterior_mean_coef2"""


def typed(dtype, shapes, prefix=""):
    return {prefix + key: (dtype, list(shape)) for key, shape in shapes.items()}


def matrices(shapes, pattern):
    """The shape of each layer that has a 2-D weight and `pattern` in its name."""
    weights = {key.removesuffix(".weight"): it for key, it in shapes.items() if key.endswith(".weight")}
    return {layer: shape for layer, shape in weights.items() if len(shape) == 2 and re.search(pattern, layer)}


def _fp8(dtype, shapes, pattern, **beside):
    """`beside` is what each quantized layer has next to its weight."""
    tensors = typed(dtype, shapes)
    for layer, shape in matrices(shapes, pattern).items():
        tensors |= prefixed(f"{layer}.", {"weight": ("F8_E4M3", shape), **beside})
    return tensors


def _legacy_fp8(dtype, shapes, pattern):
    return _fp8(dtype, shapes, pattern, scale_weight=("F32", [])) | {"scaled_fp8": ("F8_E4M3", [2])}


def _tagged_fp8(dtype, shapes, pattern):
    return _fp8(dtype, shapes, pattern, weight_scale=("F32", []), comfy_quant=("U8", [27]))


def _schedule():
    return typed("F32", dict.fromkeys(_SCHEDULE.split(), (1000,)))


def _clip_l_with_positions():
    return typed("F32", networks.clip_l()) | {"text_model.embeddings.position_ids": ("I64", [1, 77])}


def _sd15():
    return (
        typed("F32", from_comfy("sd15"), DIFFUSION)
        | prefixed("cond_stage_model.transformer.", _clip_l_with_positions())
        | typed("F32", from_comfy("vae_4"), "first_stage_model.")
        | _schedule()
    )


def _sd15_ema():
    copies = {"diffusion_model" + key.replace(".", ""): shape for key, shape in from_comfy("sd15").items()}
    return _sd15() | typed("F32", copies | {"decay": ()}, "model_ema.") | {"model_ema.num_updates": ("I32", [])}


def _sdxl():
    return (
        typed("F32", from_comfy("sdxl"), DIFFUSION)
        | prefixed("conditioner.embedders.0.transformer.", _clip_l_with_positions())
        | typed("F32", networks.open_clip_g(), "conditioner.embedders.1.model.")
        | typed("F32", from_comfy("vae_4"), "first_stage_model.")
    )


def _sdxl_vpred():
    markers = typed("I64", {"v_pred": (0,), "ztsnr": (0,)})
    return _sdxl() | _schedule() | markers | typed("F32", {"sigma_max": (), "sigma_min": ()}, "edm_vpred.")


def _vae_16(prefix):
    return typed("F32", without(from_comfy("vae_16"), "quant_conv"), prefix)


def _text_encoder(name, shapes):
    return typed("F32", without(shapes, "embed_tokens"), f"text_encoders.{name}.transformer.")


def _sd3():
    sigmas = {"model.model_sampling.sigmas": ("F32", [1000])}
    return typed("F32", from_comfy("sd3"), DIFFUSION) | sigmas | _vae_16("first_stage_model.")


def _sd3_with_text_encoders():
    return (
        _sd3()
        | _text_encoder("clip_l", networks.clip_l() | {"text_projection.weight": (768, 768)})
        | _text_encoder("clip_g", networks.clip_g() | {"text_projection.weight": (1280, 1280)})
        | _text_encoder("t5xxl", networks.t5xxl())
        | {f"text_encoders.{name}.logit_scale": ("F32", []) for name in ("clip_l", "clip_g", "t5xxl")}
    )


def _flux_all_in_one():
    return (
        typed("BF16", networks.flux(), DIFFUSION)
        | _text_encoder("clip_l", networks.clip_l())
        | _text_encoder("t5xxl", networks.t5xxl())
        | _vae_16("vae.")
    )


def _umt5xxl_fp8():
    tokenizer = {"spiece_model": ("U8", [4_548_313])}
    return _legacy_fp8("F32", networks.umt5xxl(), r"SelfAttention\.[qkvo]$|DenseReluDense") | tokenizer


_PIXART = {"caption_channels": 4096, "use_additional_conditions": False}
_SD35 = {"num_layers": 38, "num_attention_heads": 38, "caption_projection_dim": 2432, "pos_embed_max_size": 192}
_WAN_I2V = {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}
_WAN_1_3B = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}

FILES = {
    "clip_l": lambda: typed("F16", networks.clip_l()),
    "flux1_dev_allinone": _flux_all_in_one,
    "flux1_dev_bfl": lambda: typed("BF16", networks.flux()),
    "flux1_dev_comfy_saved": lambda: typed("BF16", from_comfy("flux"), DIFFUSION),
    "flux1_dev_diffusers": lambda: typed("BF16", networks.flux_diffusers()),
    "flux1_dev_fp8_comfy_quant": lambda: _tagged_fp8("BF16", networks.flux(), "_blocks"),
    "hunyuanvideo_comfy": lambda: typed("BF16", networks.with_scales("hunyuanvideo")),
    "hunyuanvideo_diffusers": lambda: typed("BF16", from_diffusers("HunyuanVideoTransformer3DModel")),
    "llama31_8b": lambda: typed("BF16", networks.llama()),
    "ltxv_2b_comfy": lambda: typed("BF16", from_comfy("ltxv"), DIFFUSION),
    "ltxv_2b_diffusers": lambda: typed("F32", from_diffusers("LTXVideoTransformer3DModel")),
    "pixart_sigma_diffusers": lambda: typed("F32", from_diffusers("PixArtTransformer2DModel", **_PIXART)),
    "qwen_image": lambda: typed("BF16", from_diffusers("QwenImageTransformer2DModel")),
    "sd15_inpaint": lambda: _sd15() | {DIFFUSION + "input_blocks.0.0.weight": ("F32", [320, 9, 3, 3])},
    "sd15_single": _sd15,
    "sd15_single_ema": _sd15_ema,
    "sd15_single_old_te": lambda: {key.replace("text_model.", ""): it for key, it in _sd15().items()},
    "sd35_large_diffusers": lambda: typed("BF16", from_diffusers("SD3Transformer2DModel", qk_norm="rms_norm", **_SD35)),
    "sd3_medium_single": _sd3,
    "sd3_medium_single_incl_te": _sd3_with_text_encoders,
    "sdxl_single": _sdxl,
    "sdxl_single_vpred": _sdxl_vpred,
    "sdxl_unet_diffusers": lambda: typed("F16", networks.sdxl_diffusers()),
    "t5xxl_encoder": lambda: typed("F16", networks.t5xxl()),
    "umt5xxl_encoder": lambda: typed("F16", networks.umt5xxl()),
    "umt5xxl_fp8_scaled": _umt5xxl_fp8,
    "wan21_i2v_14b": lambda: typed("F32", from_comfy("wan_i2v_14b")),
    "wan21_i2v_14b_diffusers": lambda: typed("F32", networks.wan_diffusers(**_WAN_I2V)),
    "wan21_t2v_14b": lambda: typed("F32", from_comfy("wan_t2v_14b")),
    "wan21_t2v_14b_diffusers": lambda: typed("F32", networks.wan_diffusers()),
    "wan21_t2v_14b_fp8_scaled": lambda: _legacy_fp8("F16", from_comfy("wan_t2v_14b"), "blocks"),
    "wan21_t2v_1_3b": lambda: typed("F32", from_comfy("wan_t2v_1_3b")),
    "wan21_t2v_1_3b_diffusers": lambda: typed("F32", networks.wan_diffusers(**_WAN_1_3B)),
    "wan21_vace_14b": lambda: typed("BF16", from_comfy("wan_vace_14b")),
    "z_image_comfy": lambda: typed("BF16", from_comfy("z_image")),
    "z_image_diffusers": lambda: typed("BF16", from_diffusers("ZImageTransformer2DModel")),
}
