"""Other transformers for video."""

from .family import Family, InComfy, encoders
from .spellings import ltxv

_LTXV = Family(
    "ltxv",
    "LTXV",
    ("^patchify_proj", "^adaln_single"),
    counted="transformer_blocks",
    spared=("to_gate_logits", "video_embeddings_connector", "audio_embeddings_connector"),
    no_packing=("transformer_blocks.0.attn2.to_k",),
    spelling=ltxv.SPELLING,
    latents="ltxv",
    encoders=encoders("t5xxl"),
    in_gguf="ltxv",
)
_PREDICT2 = Family(
    "cosmos_predict2",
    "Cosmos Predict2",
    ("^blocks.N.mlp.layer1",),
    counted="blocks",
    no_packing=("x_embedder",),
    latents="wan21",
    vae_prefix="first_stage_model.",
    encoders=encoders(t5xxl_old="t5xxl", under="cond_stage_model."),
    in_gguf="cosmos",
)
_H3 = Family(
    "minimax_h3",
    "MiniMax H3",
    ("^video_patch_proj", "^audio_patch_proj"),
    counted="blocks|token_refiner.blocks",
    no_packing=("condition_proj", "time_embedder.proj_in"),
    latents="minimax_h3",
    encoders=encoders("qwen3vl_32b"),
)
_KANDINSKY = Family(
    "kandinsky5",
    "Kandinsky 5",
    ("^visual_transformer_blocks.N.cross_attention",),
    counted="*_transformer_blocks",
    no_packing=("visual_embeddings.in_layer",),
    latents="hunyuan_video",
    encoders=encoders("qwen25_7b", "clip_l"),
)
FAMILIES = (
    _LTXV,
    _LTXV.in_diffusers(InComfy.FAILS, "^proj_in", "^time_embed.emb", "^caption_projection"),
    _LTXV.variant("ltx2", "LTX-2", "^audio_adaln_single", encoders={}),
    _PREDICT2,
    _PREDICT2.variant(
        "anima",
        "Anima",
        "^llm_adapter",
        spared=("llm_adapter",),
        encoders=encoders("qwen3_06b", under="cond_stage_model."),
    ),
    _H3,
    _H3.variant("minimax_h3_curve", "MiniMax H3", "^adaln_t_table", spared=("adaln_proj",)),  # of 8 columns here
    _KANDINSKY,
    _KANDINSKY.variant(
        "kandinsky5_image",
        "Kandinsky 5 Image",
        shapes={"visual_embeddings.in_layer.weight": (2560, 64)},
        latents="flux",
    ),
    Family("mochi", "Mochi", ("^t5_yproj",), latents="mochi", encoders=encoders("t5xxl")),
    Family(
        "cosmos1",
        "Cosmos 1",
        ("^blocks.block0.blocks",),
        no_packing=("x_embedder",),
        latents="cosmos",
        encoders=encoders(t5xxl_old="t5xxl"),
        in_gguf="cosmos",
    ),
    Family(
        "cogvideox",
        "CogVideoX",
        ("^blocks.N.norm1.linear", "^patch_embed"),
        counted="blocks",
        no_packing=("blocks.0.norm1.linear", "patch_embed", "ofs_embedding_linear_1"),
        latents="cogvideox",
        no_blocks=("patch_embed",),
    ),
    Family("seedvr2", "SeedVR2", ("^positive_conditioning", "^negative_conditioning"), latents="seedvr2"),
)
