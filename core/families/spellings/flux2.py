from .flux import EMBEDDER, JOINT_ATTENTION, QK_NORMS, SWAPPED
from .table import Spelling, within

_MLP = {"0": "linear_in", "2": "linear_out"}
_DOUBLE_BLOCK = {**JOINT_ATTENTION, **within("img_mlp", "ff", _MLP), **within("txt_mlp", "ff_context", _MLP)}
_SINGLE_BLOCK = {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out", **within("norm", "attn", QK_NORMS)}
SPELLING = Spelling(
    {
        "img_in": "x_embedder",
        "txt_in": "context_embedder",
        **within("time_in", "time_guidance_embed.timestep_embedder", EMBEDDER),
        **within("guidance_in", "time_guidance_embed.guidance_embedder", EMBEDDER),
        "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
        "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
        "single_stream_modulation.lin": "single_stream_modulation.linear",
        **within("double_blocks.N", "transformer_blocks.N", _DOUBLE_BLOCK),
        **within("single_blocks.N", "single_transformer_blocks.N", _SINGLE_BLOCK),
        "final_layer.linear": "proj_out",
        "final_layer.adaLN_modulation.1": "norm_out.linear",
    },
    SWAPPED,
)
