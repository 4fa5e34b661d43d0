from dataclasses import replace

from .family import Family, InComfy, PruneRule, Spelling, same, within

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
_SPELLING = Spelling(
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

_WAN = Family(
    "Wan",
    marks=("^head.modulation", "^patch_embedding"),
    keep_wide=(
        "img_emb",
        "audio_injector",
        "audio_proj",
        "casual_audio_encoder",
        "control_adapter",
        "face_adapter",
        "face_encoder",
        "motion_encoder",
    ),
)
_VACE = replace(
    _WAN,
    name="Wan VACE",
    marks=(*_WAN.marks, "^vace_patch_embedding"),
    first_block_needs="before_proj",
    paired_stacks=("blocks", "vace_blocks"),
    prune_rules=(
        PruneRule(
            "*blocks",
            refuse=False,
            reason="ComfyUI spreads the VACE blocks evenly over the main ones. Drop whole groups: "
            "a VACE block with the main blocks that it feeds, with a line in `keep` for each stack",
        ),
    ),
)
_FIXED_POINTS = (PruneRule("*", refuse=True, reason="ComfyUI injects its extra input at fixed block numbers"),)
_DIFFUSERS_MARKS = ("^condition_embedder.time_proj", "^patch_embedding")


def _diffusers(family: Family, *marks: str) -> Family:
    marks = (*_DIFFUSERS_MARKS, *marks)
    return replace(family, marks=marks, diffusers_names=True, in_comfy=InComfy.FAILS, spelling=_SPELLING)


FAMILIES = (
    _VACE,
    replace(_WAN, name="Wan S2V", marks=(*_WAN.marks, "^casual_audio_encoder"), prune_rules=_FIXED_POINTS),
    replace(_WAN, name="Wan Animate", marks=(*_WAN.marks, "^face_adapter"), prune_rules=_FIXED_POINTS),
    replace(_WAN, name="Wan Dancer", marks=(*_WAN.marks, "^patch_embedding_global"), prune_rules=_FIXED_POINTS),
    _WAN,
    replace(_diffusers(_VACE, "^vace_patch_embedding"), first_block_needs="proj_in"),
    _diffusers(_WAN),
)
