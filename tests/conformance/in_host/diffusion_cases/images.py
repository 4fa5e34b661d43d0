"""Transformers that make images."""

from .case import NORM_SCALES, Case, fused, renamed

# fmt: off
FLUX_MARKS = {"double_blocks.0.img_attn.norm.key_norm.scale": (), "img_in.weight": (3072, 64)}
FLUX = {"marks": FLUX_MARKS, "depth": 19, "depth_single_blocks": 38}
CHROMA_MARKS = FLUX_MARKS | {"distilled_guidance_layer.norms.0.scale": ()}
RADIANCE_MARKS = CHROMA_MARKS | {"nerf_blocks.0.norm.scale": (), "img_in_patch.weight": (16,)}
HYDIT = {"depth": 40, "hidden_size": 1408, "mlp_ratio": 4.3637}
PIXEL_MODULATION = fused(r"adaLN_modulation_(msa|mlp)\.", "adaLN_modulation.0.")
Z_IMAGE = {"n_layers": 30, "real": r"^layers\.\d+\.ffn_norm1\.weight$"}  # their spread decides on fp16


def sd3(depth, side=192):
    text = {"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 64 * depth}}
    return {"depth": depth, "patch_size": 2, "input_size": None, "adm_in_channels": 2048,
            "context_embedder_config": text, "num_patches": side * side, "pos_embed_max_size": side}


def flux2(width, text, double, single):
    marks = {"double_stream_modulation_img.lin.weight": (), "img_in.weight": (width, 128)}
    return {"marks": FLUX_MARKS | marks, "context_in_dim": text, "depth": double, "depth_single_blocks": single}


def lumina(width, text):
    return {"cap_embedder.1.weight": (width, text), "noise_refiner.0.attention.k_norm.weight": ()}


CASES = {
    "sd3_medium": Case("SD3", **sd3(24)),
    "sd35_medium": Case("SD3", **sd3(24, side=384), qk_norm="rms", x_block_self_attn_layers=list(range(13))),
    "sd35_large": Case("SD3", **sd3(38), qk_norm="rms"),
    "auraflow": Case("AuraFlow"),
    "pixart_alpha": Case("PixArtAlpha", input_size=128),
    "pixart_sigma": Case("PixArtSigma", input_size=128, micro_condition=False, model_max_length=300),
    "hunyuan_dit": Case("HunyuanDiT", **HYDIT),
    "hunyuan_dit1": Case("HunyuanDiT1", **HYDIT, size_cond=True, use_style_cond=True),

    "flux1_dev": Case("Flux", NORM_SCALES, **FLUX, vec_in_dim=768),
    "flux1_schnell": Case("FluxSchnell", NORM_SCALES, **FLUX, vec_in_dim=768),
    "flux1_fill": Case("FluxInpaint", NORM_SCALES, **FLUX, vec_in_dim=768),
    "ovis": Case("FluxSchnell", marks=FLUX_MARKS, depth=6, depth_single_blocks=27, context_in_dim=2048,
        yak_mlp=True, txt_norm=True),
    "longcat_image": Case("LongCatImage", marks=FLUX_MARKS, depth=10, depth_single_blocks=20),
    "flux2_dev": Case("Flux2", NORM_SCALES, **flux2(6144, 15360, 8, 48), guidance_embed=True),
    "flux2_klein_4b": Case("Flux2", NORM_SCALES, **flux2(3072, 7680, 5, 20)),
    "flux2_klein_9b": Case("Flux2", NORM_SCALES, **flux2(4096, 12288, 8, 24)),
    "chroma": Case("Chroma", NORM_SCALES, **FLUX | {"marks": CHROMA_MARKS}),
    "chroma_radiance": Case("ChromaRadiance", NORM_SCALES, **FLUX | {"marks": RADIANCE_MARKS}),
    "chroma_radiance_x0": Case("ChromaRadiance", NORM_SCALES, **FLUX | {"marks": RADIANCE_MARKS},
        nerf_final_head_type="conv", use_x0=True),

    "lumina2": Case("Lumina2", marks=lumina(2304, 2304), n_layers=26),
    "newbie": Case("Lumina2", marks=lumina(2304, 2560), n_layers=36, clip_text_dim=1024),
    "z_image": Case("ZImage", marks=lumina(3840, 2560), **Z_IMAGE, pad_tokens_multiple=32),
    "z_image_omni": Case("ZImage", marks=lumina(3840, 2560), **Z_IMAGE, pad_tokens_multiple=32, siglip_feat_dim=1152),
    "z_image_pixel": Case("ZImagePixelSpace", marks=lumina(3840, 2560), **Z_IMAGE, pad_tokens_multiple=32,
        patch_size=32, in_channels=3, decoder_in_channels=3072, use_x0=True),
    "omnigen2": Case("Omnigen2", marks={"time_caption_embed.timestep_embedder.linear_1.bias": ()}),
    "boogu": Case("Boogu"),

    "qwen_image": Case("QwenImage"),
    "qwen_image_edit_2511": Case("QwenImage", default_ref_method="index_timestep_zero"),
    "qwen_image_layered": Case("QwenImage", use_additional_t_cond=True),
    "mage_flow": Case("MageFlow"),
    "lens": Case("Lens"),
    "joyimage": Case("JoyImage"),

    "pixeldit": Case("PixelDiTT2I", PIXEL_MODULATION, renamed(("^", "core."))),
    "pid": Case("PiD", PIXEL_MODULATION),
    "pid_15": Case("PiD", PIXEL_MODULATION, lq_gate_per_token=True, pit_lq_inject=True),
    "hidream_i1": Case("HiDream", marks={"caption_projection.0.linear.weight": ()}),
    "hidream_o1": Case("HiDreamO1"),
    "ideogram4": Case("Ideogram4"),
    "krea2": Case("Krea2"),
    "ernie_image": Case("ErnieImage"),
}
# fmt: on
