from .family import Family, InComfy, PruneRule

_RULES = (PruneRule("*", refuse=True, reason="ComfyUI derives its depth from its width"),)

FAMILIES = (
    Family(
        "SD3",
        marks=("^joint_blocks.N.context_block",),
        prune_rules=_RULES,
        checkpoint_prefixes={"VAE": "first_stage_model."},
    ),
    Family(
        "SD3",
        marks=("^pos_embed.proj", "^transformer_blocks.N.attn.add_q_proj"),
        prune_rules=_RULES,
        diffusers_names=True,
        in_comfy=InComfy.CONVERTS,
    ),
)
