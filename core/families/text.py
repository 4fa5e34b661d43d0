from .family import Family
from .spelling import Spelling, within
from .stack_facts import StackFacts

_OPEN_CLIP_BLOCK = {
    "attn.in_proj": tuple(f"self_attn.{letter}_proj" for letter in "qkv"),
    "attn.out_proj": "self_attn.out_proj",
    **within("mlp", "mlp", {"c_fc": "fc1", "c_proj": "fc2"}),
    "ln_1": "layer_norm1",
    "ln_2": "layer_norm2",
}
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
        spelling=Spelling(within("transformer.resblocks.N", "text_model.encoder.layers.N", _OPEN_CLIP_BLOCK)),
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
