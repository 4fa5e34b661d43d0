from .flux import EMBEDDER, ROW_SHARES, SWAPPED, TRUNK
from .table import Spelling, within

SPELLING = Spelling(
    {**TRUNK, "txt_in": "context_embedder", **within("time_in", "time_embed.timestep_embedder", EMBEDDER)},
    SWAPPED,
    ROW_SHARES,
)
