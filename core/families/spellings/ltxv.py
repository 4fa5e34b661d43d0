from .table import Spelling, same, within

_ATTENTION = {"q_norm": "norm_q", "k_norm": "norm_k", **same("to_q", "to_k", "to_v", "to_out")}
_BLOCK = {
    **within("attn1", "attn1", _ATTENTION),
    **within("attn2", "attn2", _ATTENTION),
    **same("ff", "scale_shift_table"),
}
SPELLING = Spelling(
    {
        "patchify_proj": "proj_in",
        "adaln_single": "time_embed",
        **same("caption_projection", "proj_out", "scale_shift_table"),
        **within("transformer_blocks.N", "transformer_blocks.N", _BLOCK),
    }
)
