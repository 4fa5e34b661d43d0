from .family import Family, InComfy, PruneRule, Spelling, qkv, same, within
from .flux import EMBEDDER, SWAPPED, TRUNK

_REFINER_BLOCK = {
    **same("norm1", "norm2"),
    "self_attn.qkv": qkv("attn"),
    "self_attn.proj": "attn.to_out.0",
    "mlp.0": "ff.net.0.proj",
    "mlp.2": "ff.net.2",
    "adaLN_modulation.1": "norm_out.linear",
}
_TEXT_INPUT = {
    "input_embedder": "proj_in",
    **within("t_embedder", "time_text_embed.timestep_embedder", EMBEDDER),
    **within("c_embedder", "time_text_embed.text_embedder", EMBEDDER),
    **within("individual_token_refiner.blocks.N", "token_refiner.refiner_blocks.N", _REFINER_BLOCK),
}
_RULES = (PruneRule("*refiner*", refuse=True, reason="ComfyUI always builds a token refiner of two blocks"),)

FAMILIES = (
    Family("HunyuanVideo", marks=("^txt_in.individual_token_refiner",), keep_wide=("txt_in",), prune_rules=_RULES),
    Family(
        "HunyuanVideo",
        marks=("^context_embedder.token_refiner",),
        keep_wide=("context_embedder",),
        prune_rules=_RULES,
        diffusers_names=True,
        in_comfy=InComfy.FAILS,
        spelling=Spelling({**TRUNK, **within("txt_in", "context_embedder", _TEXT_INPUT)}, SWAPPED),
    ),
)
