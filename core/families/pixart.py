from .family import Family, InComfy
from .spellings import pixart

_PIXART = Family("pixart", "PixArt", ("^t_block.N", "^y_embedder"), spelling=pixart.SPELLING)
FAMILIES = (_PIXART, _PIXART.in_diffusers(InComfy.CONVERTS, "^adaln_single", "^pos_embed.proj"))
