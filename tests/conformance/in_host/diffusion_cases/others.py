"""Sound, 3D, and the vision models that ComfyUI loads as diffusion models."""

from .case import NORM_SCALES, Case, fused, renamed

# fmt: off
SAM_IN_PROJ = fused(r"^(detector\..*)\.[qkv]_proj\.", r"\1.in_proj_")
SAM_NAMES = renamed(
    (r"(sam_mask_decoder\.transformer\..*\.mlp)\.0\.", r"\1.lin1."),
    (r"(sam_mask_decoder\.transformer\..*\.mlp)\.2\.", r"\1.lin2."),
    (r"(sam_mask_decoder\.transformer\.norm_final)\.", r"\1_attn."),
)
AUDIO_3 = {
    "io_channels": 256, "global_cond_dim": 768, "project_cond_tokens": True, "global_cond_type": "adaLN",
    "timestep_features_type": "expo", "num_memory_tokens": 64, "local_add_cond_dim": 257, "norm_type": "rms_norm",
    "attn_kwargs": {"qk_norm": "rms", "differential": True},
}


def seconds(name, learned=True):
    """Stable Audio cannot be built without the layers that embed a time."""
    prefix = f"conditioner.conditioners.seconds_{name}.embedder.embedding."
    shapes = {prefix + "1.weight": (768, 257 if learned else 256), prefix + "1.bias": (768,)}
    return shapes | ({prefix + "0.weights": (128,)} if learned else {})


CASES = {
    "stable_audio": Case("StableAudio", outside=seconds("start") | seconds("total")),
    "stable_audio3": Case("StableAudio3", **AUDIO_3, outside=seconds("total", learned=False)),
    "ace_step": Case("ACEStep", marks={"genre_embedder.weight": ()}),
    "ace_step15": Case("ACEStep15"),
    "ace_step15_xl": Case("ACEStep15", hidden_size=2560, intermediate_size=9728, num_heads=32, num_dit_layers=32),
    "minimax_music3": Case("MiniMaxMusic3"),

    "hunyuan3d2": Case("Hunyuan3Dv2", NORM_SCALES),
    "hunyuan3d2_mini": Case("Hunyuan3Dv2mini", NORM_SCALES, depth_single_blocks=16),
    "hunyuan3d21": Case("Hunyuan3Dv2_1", guidance_cond_proj_dim=None),
    "triposplat": Case("TripoSplat"),

    "rt_detr_v4": Case("RT_DETR_v4", enc_h=384),
    "sam3": Case("SAM3", SAM_IN_PROJ, SAM_NAMES),
    "sam31": Case("SAM31", SAM_IN_PROJ, SAM_NAMES, renamed((r"^tracker\.", "tracker.model."))),
    "depth_anything3_mono": Case("DepthAnything3"),
    "depth_anything3_base": Case("DepthAnything3", backbone_name="vitb", out_layers=(5, 7, 9, 11), cat_token=True,
        alt_start=4, qknorm_start=4, rope_start=4, head_type="dualdpt", head_dim_in=1536, head_output_dim=2,
        head_features=128, head_out_channels=(96, 192, 384, 768), has_cam_enc=True, has_cam_dec=True),
}
# fmt: on
