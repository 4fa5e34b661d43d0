from .family import Family
from .spellings import open_clip
from .stack_facts import StackFacts

_BY_DEPTH = StackFacts(
    "*",
    caution="ComfyUI recognises text encoders by their depth, so it will load this one wrongly. "
    "Libraries that read config.json will load it",
)
_TIED = {f"{half}.embed_tokens.weight": "shared.weight" for half in ("encoder", "decoder")}

FAMILIES = (
    Family(
        "clip",
        "CLIP",
        ("token_embedding", "encoder.layers.N|resblocks.N"),
        "text",
        wins_over=("language_model",),
        stacks=(_BY_DEPTH,),
        honours_scales=False,
        spelling=open_clip.SPELLING,
    ),
    Family(
        "t5",
        "T5",
        ("block.N.layer.N.SelfAttention",),
        "text",
        wins_over=("language_model",),
        stacks=(_BY_DEPTH, StackFacts("*", first_block_needs="relative_attention_bias")),
        tied=_TIED,
    ),
    Family(
        "language_model",
        "language model",
        ("embed_tokens|wte|word_embeddings|token_embedding",),
        "text",
        stacks=(_BY_DEPTH,),
        tied=_TIED,
    ),
)
