from .flux import EMBEDDER, ROW_SHARES, SWAPPED, TRUNK
from .table import Spelling, same, within

_MODULATION = {**same("in_proj", "out_proj", "norms.N"), **within("layers.N", "layers.N", EMBEDDER)}
SPELLING = Spelling(
    {
        **TRUNK,
        "txt_in": "context_embedder",
        **within("distilled_guidance_layer", "distilled_guidance_layer", _MODULATION),
    },
    SWAPPED,
    ROW_SHARES,
)
