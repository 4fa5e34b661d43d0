from dataclasses import replace

from .family import Family, InComfy, PruneRule, Spelling, qkv, same, within

_BLOCK = {
    "attention.qkv": qkv("attention"),
    **within("attention", "attention", {"out": "to_out.0", "q_norm": "norm_q", "k_norm": "norm_k"}),
    **same("feed_forward", "attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2", "adaLN_modulation"),
}
_SPELLING = Spelling(
    {
        "x_embedder": "all_x_embedder.2-1",
        "final_layer": "all_final_layer.2-1",
        **same("x_pad_token", "cap_pad_token", "t_embedder", "cap_embedder"),
        **within("layers.N", "layers.N", _BLOCK),
        **within("noise_refiner.N", "noise_refiner.N", _BLOCK),
        **within("context_refiner.N", "context_refiner.N", _BLOCK),
    }
)
_LUMINA = Family(
    "Lumina 2",
    marks=("^cap_embedder", "^noise_refiner.N.attention.k_norm"),
    keep_wide=("adaLN_modulation", "noise_refiner", "context_refiner"),
    prune_rules=(PruneRule("*_refiner", refuse=True, reason="ComfyUI always builds refiners of two blocks"),),
)

FAMILIES = (
    replace(_LUMINA, name="Z-Image", marks=(*_LUMINA.marks, "^cap_pad_token")),
    _LUMINA,
    replace(
        _LUMINA,
        name="Z-Image",
        marks=("^all_x_embedder", "^noise_refiner"),
        diffusers_names=True,
        in_comfy=InComfy.CONVERTS,
        spelling=_SPELLING,
    ),
    Family("OmniGen 2", marks=("^time_caption_embed", "^ref_image_refiner")),  # else taken for the next
    replace(_LUMINA, marks=("^time_caption_embed", "^noise_refiner"), diffusers_names=True, in_comfy=InComfy.FAILS),
)
