from .family import Family, InComfy, encoders
from .spellings import wan
from .stack_facts import StackFacts

_WAN = Family(
    "wan",
    "Wan",
    ("^head.modulation", "^patch_embedding"),
    counted="blocks",
    spared=(
        "img_emb",
        "audio_injector",
        "audio_proj",
        "casual_audio_encoder",
        "control_adapter",
        "face_adapter",
        "face_encoder",
    ),
    no_scales=("motion_encoder", "trainable_cond_mask"),
    spelling=wan.SPELLING,
    latents="wan21",
    encoders=encoders("umt5xxl"),
    in_gguf="wan",
)
_DIFFUSERS = _WAN.in_diffusers(
    InComfy.FAILS, "^condition_embedder.time_proj", "^patch_embedding", lacks=("delta_embedder|^patch_short",)
)
_FIXED_POINTS = (StackFacts("*", fixed_because="ComfyUI injects its extra input at fixed block numbers"),)


def _vace_stacks(first_block_needs: str) -> tuple[StackFacts, ...]:
    return (
        StackFacts("vace_blocks", depth_list="vace_layers", first_block_needs=first_block_needs, divides="blocks"),
        StackFacts(
            "blocks|vace_blocks",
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
    _WAN.variant("wan22_5b", "Wan 2.2 5B", shapes={"head.head.weight": (192, None)}, latents="wan22"),
    _DIFFUSERS,
    _DIFFUSERS.variant("wan_vace.diffusers", "Wan VACE", "^vace_patch_embedding", stacks=_vace_stacks("proj_in")),
)
