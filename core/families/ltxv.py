from .family import Family, InComfy
from .spelling import Spelling, same, within

_ATTENTION = {"q_norm": "norm_q", "k_norm": "norm_k", **same("to_q", "to_k", "to_v", "to_out")}
_BLOCK = {
    **within("attn1", "attn1", _ATTENTION),
    **within("attn2", "attn2", _ATTENTION),
    **same("ff", "scale_shift_table"),
}
_SPELLING = Spelling(
    {
        "patchify_proj": "proj_in",
        "adaln_single": "time_embed",
        **same("caption_projection", "proj_out", "scale_shift_table"),
        **within("transformer_blocks.N", "transformer_blocks.N", _BLOCK),
    }
)

_LTXV = Family(
    "ltxv",
    "LTXV",
    ("^patchify_proj", "^adaln_single"),
    spared=("to_gate_logits", "video_embeddings_connector", "audio_embeddings_connector"),
    spelling=_SPELLING,
)
FAMILIES = (_LTXV, _LTXV.in_diffusers(InComfy.FAILS, "^proj_in", "^time_embed.emb", "^caption_projection"))
