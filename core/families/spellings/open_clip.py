from .table import Spelling, within

_OPEN_CLIP_BLOCK = {
    "attn.in_proj": tuple(f"self_attn.{letter}_proj" for letter in "qkv"),
    "attn.out_proj": "self_attn.out_proj",
    **within("mlp", "mlp", {"c_fc": "fc1", "c_proj": "fc2"}),
    "ln_1": "layer_norm1",
    "ln_2": "layer_norm2",
}
SPELLING = Spelling(
    {
        "token_embedding": "text_model.embeddings.token_embedding",
        "positional_embedding": "text_model.embeddings.position_embedding.weight",
        **within("transformer.resblocks.N", "text_model.encoder.layers.N", _OPEN_CLIP_BLOCK),
        "ln_final": "text_model.final_layer_norm",
    }
)
