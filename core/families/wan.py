from .family import Family, InComfy
from .spelling import Spelling, same, within
from .stack_facts import StackFacts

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
    "wan",
    "Wan",
    ("^head.modulation", "^patch_embedding"),
    spared=(
        "img_emb",
        "audio_injector",
        "audio_proj",
        "casual_audio_encoder",
        "control_adapter",
        "face_adapter",
        "face_encoder",
        "motion_encoder",
    ),
    spelling=_SPELLING,
)
_DIFFUSERS = _WAN.in_diffusers(InComfy.FAILS, "^condition_embedder.time_proj", "^patch_embedding")
_FIXED_POINTS = (StackFacts("*", fixed="ComfyUI injects its extra input at fixed block numbers"),)


def _vace_stacks(first_block_needs: str) -> tuple[StackFacts, ...]:
    return (
        StackFacts("vace_blocks", depth_list="vace_layers", first_block_needs=first_block_needs, divides="blocks"),
        StackFacts(
            "*blocks",
            caution="ComfyUI spreads the VACE blocks evenly over the main ones. Drop whole groups: "
            "a VACE block with the main blocks that it feeds, with a line in `keep` for each stack",
        ),
    )


FAMILIES = (
    _WAN,
    _WAN.variant("wan_vace", "Wan VACE", "^vace_patch_embedding", stacks=_vace_stacks("before_proj")),
    _WAN.variant("wan_s2v", "Wan S2V", "^casual_audio_encoder", stacks=_FIXED_POINTS),
    _WAN.variant("wan_animate", "Wan Animate", "^face_adapter", stacks=_FIXED_POINTS),
    _WAN.variant("wan_dancer", "Wan Dancer", "^patch_embedding_global", stacks=_FIXED_POINTS),
    _DIFFUSERS,
    _DIFFUSERS.variant("wan_vace.diffusers", "Wan VACE", "^vace_patch_embedding", stacks=_vace_stacks("proj_in")),
)
