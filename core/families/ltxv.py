from .family import Family, InComfy
from .spellings import ltxv

_LTXV = Family(
    "ltxv",
    "LTXV",
    ("^patchify_proj", "^adaln_single"),
    spared=("to_gate_logits", "video_embeddings_connector", "audio_embeddings_connector"),
    spelling=ltxv.SPELLING,
)
FAMILIES = (_LTXV, _LTXV.in_diffusers(InComfy.FAILS, "^proj_in", "^time_embed.emb", "^caption_projection"))
