from .table import Spelling, same, within

_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", **same("norm_q", "norm_k")}
_IMAGE_ATTENTION = {"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"}
_BLOCK = {
    **within("self_attn", "attn1", _ATTENTION),
    **within("cross_attn", "attn2", {**_ATTENTION, **_IMAGE_ATTENTION}),
    "norm3": "norm2",
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    "modulation": "scale_shift_table",
}
SPELLING = Spelling(
    {
        **same("patch_embedding", "vace_patch_embedding"),
        **within("text_embedding", "condition_embedder.text_embedder", {"0": "linear_1", "2": "linear_2"}),
        **within("time_embedding", "condition_embedder.time_embedder", {"0": "linear_1", "2": "linear_2"}),
        "time_projection.1": "condition_embedder.time_proj",
        **within(
            "img_emb",
            "condition_embedder.image_embedder",
            {
                "proj.0": "norm1",
                "proj.1": "ff.net.0.proj",
                "proj.3": "ff.net.2",
                "proj.4": "norm2",
                "emb_pos": "pos_embed",
            },
        ),
        **within("blocks.N", "blocks.N", _BLOCK),
        **within("vace_blocks.N", "vace_blocks.N", {**_BLOCK, "before_proj": "proj_in", "after_proj": "proj_out"}),
        "head.head": "proj_out",
        "head.modulation": "scale_shift_table",
    }
)
