"""What else ComfyUI loads as a model: for sound, meshes, splats, detection and depth."""

from .family import Family, encoders
from .stack_facts import StackFacts

_STABLE_AUDIO = Family(
    "stable_audio",
    "Stable Audio",
    ("^transformer.rotary_pos_emb", "^to_cond_embed"),
    counted="transformer.layers",
    no_scales=("timestep_features", "conditioner"),
    no_packing=(
        "to_cond_embed.0",
        "to_global_embed.0",
        "project_in",
        "layers.0.self_attn.to_qkv",
        "layers.0.to_local_embed.0",
    ),
    latents="stable_audio",
    vae_prefix="pretransform.model.",
    encoders=encoders(t5_base="t5base"),
    outside=("conditioner.conditioners.seconds_",),
)
_ALTERNATING = "its even and odd blocks attend differently, so drop them in runs of even length"
FAMILIES = (
    _STABLE_AUDIO,
    _STABLE_AUDIO.variant(
        "stable_audio3", "Stable Audio 3", "global_cond_embedder", latents="stable_audio3", encoders=encoders("t5gemma")
    ),
    Family(
        "ace_step",
        "ACE-Step",
        ("^genre_embedder",),
        no_scales=("lyric_embs",),
        latents="ace_step",
        encoders=encoders(umt5_base="umt5base"),
    ),
    Family(
        "ace_step15",
        "ACE-Step 1.5",
        ("^encoder.lyric_encoder",),
        stacks=(StackFacts("decoder.layers", caution=_ALTERNATING),),
        spared=("tokenizer",),
        lora_root="decoder.",
        latents="stable_audio",
        encoders=encoders(ace_qwen3_06b="qwen3_06b", ace_qwen3_2b="qwen3_2b", ace_qwen3_4b="qwen3_4b"),
    ),
    Family(
        "minimax_music3",
        "MiniMax Music 3",
        ("^cond_layer_logits", "^latent_conditioners"),
        no_scales=("timestep_features",),
        latents="minimax_music3",
        vae_prefix="first_stage_model.",
        encoders={"music3_encoder": "cond_stage_model."},
        honours_encoder_scales=False,
    ),
    Family(
        "yue2",
        "YuE2",
        ("^vae2llm", "^llm2vae", "self_attn.qkv_proj"),
        is_untried=True,
        latents="yue2",
        encoders={"yue2_encoder": "text_encoders."},
    ),
    Family(
        "trellis2",
        "Trellis 2",
        ("^img2shape.t_embedder|^shape2txt.t_embedder",),
        is_untried=True,
        latents="trellis2",
    ),
    Family(
        "triposplat",
        "TripoSplat",
        ("^cam_out_layer", "^repo_layers"),
        spared=("repo_layers", "noise_repo_layers", "context_repo_layers"),
        latents="triposplat",
        vae_prefix="first_stage_model.",
        no_blocks=("t_embedder",),
    ),
    Family("rt_detr", "RT-DETR", ("^encoder.pan_blocks",)),
    Family(
        "sam3",
        "SAM 3",
        ("^detector.backbone.vision_backbone",),
        no_scales=("point_embeddings", "reference_points", "presence_token", "iou_token", "obj_score_token"),
        outside=("detector.", "tracker."),
        no_blocks=("mask_tokens", "query_embed", "cls_embed"),
    ),
    Family(
        "depth_anything3",
        "Depth Anything 3",
        ("^backbone.embeddings.patch_embeddings",),
        no_packing=("cam_dec.fc_t",),
        no_blocks=("pose_branch",),
    ),
)
