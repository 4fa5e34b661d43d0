from .table import Spelling, same

SPELLING = Spelling(
    same("img_in", "txt_in", "txt_norm", "time_text_embed", "transformer_blocks", "norm_out", "proj_out")
)
