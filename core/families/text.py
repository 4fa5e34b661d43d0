from .family import Family, PruneRule

_RULES = (
    PruneRule(
        "*",
        refuse=False,
        reason="ComfyUI recognises text encoders by their depth, so it will load this one wrongly. "
        "Libraries that read config.json will load it",
    ),
)

FAMILIES = (
    Family(
        "CLIP",
        "text",
        marks=("token_embedding", "encoder.layers.N|resblocks.N"),
        honours_scales=False,
        prune_rules=_RULES,
    ),
    Family(
        "T5",
        "text",
        marks=("block.N.layer.N.SelfAttention",),
        prune_rules=_RULES,
        first_block_needs="relative_attention_bias",
    ),
    Family("language model", "text", marks=("embed_tokens|wte|word_embeddings|token_embedding",), prune_rules=_RULES),
)
