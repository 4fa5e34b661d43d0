"""What Stability AI's ModelSpec, and the programs that read it, call each model. They trust it over the weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from .spellings.table import Shapes


@dataclass(frozen=True)
class Spec:
    family_id: str
    architecture: str
    side: int  # of its usual picture
    columns: Mapping[str, int | None] = field(default_factory=dict)  # of weights that tell it; None if it lacks one
    base: str = ""  # its name among the bases for LoRAs

    def fits(self, shapes: Shapes) -> bool:
        return all((shapes[key][1:2] if key in shapes else (None,)) == (size,) for key, size in self.columns.items())


def _wan(width: int, channels: int, clip: int | None = None) -> dict[str, int | None]:
    return {"blocks.0.ffn.0.weight": width, "patch_embedding.weight": channels, "img_emb.proj.1.weight": clip}


_UNET_INPUT, _GUIDANCE = "input_blocks.0.0.weight", "guidance_in.in_layer.weight"
_SD3_WIDTH, _SECOND_ATTENTION = "final_layer.linear.weight", "joint_blocks.0.x_block.attn2.qkv.weight"
SPECS = (
    Spec("sd", "stable-diffusion-v1", 512, {_UNET_INPUT: 4}, "SD 1.5"),
    Spec("sd", "stable-diffusion-v1-inpainting", 512, {_UNET_INPUT: 9}),
    Spec("sdxl", "stable-diffusion-xl-v1-base", 1024, {_UNET_INPUT: 4}, "SDXL"),
    Spec("sdxl_refiner", "stable-diffusion-xl-v1-refiner", 1024),
    Spec("sd3", "stable-diffusion-v3-medium", 1024, {_SD3_WIDTH: 1536, _SECOND_ATTENTION: None}, "SD3 Medium"),
    Spec("sd3", "stable-diffusion-v3.5-medium", 1024, {_SECOND_ATTENTION: 1536}),
    Spec("sd3", "stable-diffusion-v3.5-large", 1024, {_SD3_WIDTH: 2432}, "SD3.5 Large"),
    Spec("flux", "Flux.1-dev", 1024, {"img_in.weight": 64, _GUIDANCE: 256}, "Flux"),
    Spec("flux", "Flux.1-schnell", 1024, {"img_in.weight": 64, _GUIDANCE: None}),
    Spec("flux", "Flux.1-dev/inpaint", 1024, {"img_in.weight": 384}),
    Spec("chroma", "chroma", 1024),
    Spec("lumina2", "lumina-2", 1024),
    Spec("hidream", "hidream-i1", 1024, base="HiDream-I1"),
    Spec("qwen_image", "qwen-image", 1328, base="Qwen-Image"),
    Spec("wan", "wan-2_1-text2video-1_3b", 640, _wan(1536, 16), "Wan 1.3B"),
    Spec("wan", "wan-2_1-text2video-14b", 960, _wan(5120, 16), "Wan 14B"),
    Spec("wan", "wan-2_1-image2video-14b", 640, _wan(5120, 36, 1280) | {"img_emb.emb_pos": None}),
    Spec("wan", "wan-2_2-image2video-14b", 960, _wan(5120, 36)),
    Spec("wan22_5b", "wan-2_2-ti2v-5b", 960, base="Wan 2.2 5B"),
)
