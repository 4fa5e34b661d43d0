"""What people call the models of the host's classes. The first pattern that fits a case's name decides."""

import re

# fmt: off
DIFFUSION = {
    "sd15|zero123|sd_x4": "SD 1/2", "sd21|lotus": "SD 2", "sdxl_refiner": "SDXL Refiner",
    "sdxl|ssd|segmind|koala": "SDXL", "svd": "Stable Video Diffusion", "sv3d": "SV3D", "cascade_b": "Stable Cascade B",
    "cascade_c": "Stable Cascade C", "sd3": "SD3", "auraflow": "AuraFlow", "pixart": "PixArt",
    "hunyuan_dit": "HunyuanDiT", "flux1": "Flux", "ovis": "Ovis-Image", "longcat": "LongCat-Image", "flux2": "Flux.2",
    "chroma_radiance": "Chroma Radiance", "chroma": "Chroma", "lumina2": "Lumina 2", "newbie": "NewBie",
    "z_image_pixel": "Z-Image in pixel space", "z_image": "Z-Image", "omnigen2": "OmniGen 2", "boogu": "Boogu-Image",
    "qwen_image": "Qwen-Image", "mage": "Mage-Flow", "lens": "Lens", "joyimage": "JoyImage", "pixeldit": "PixelDiT",
    "pid": "PiD", "hidream_i1": "HiDream-I1", "hidream_o1": "HiDream-O1", "ideogram4": "Ideogram 4",
    "krea2": "Krea 2", "ernie": "ERNIE-Image", "wan21_vace": "Wan VACE", "wan22_5b": "Wan 2.2 5B",
    "wan22_s2v": "Wan S2V", "wan22_animate": "Wan Animate", "wan22_dancer": "Wan Dancer", "wan": "Wan",
    "hunyuan_video_15": "HunyuanVideo 1.5", "hunyuan_video": "HunyuanVideo",
    "hunyuan_image_21_refiner": "HunyuanImage 2.1 Refiner", "hunyuan_image": "HunyuanImage 2.1", "ltxv": "LTXV",
    "ltx2": "LTX-2", "minimax_h3": "MiniMax H3", "mochi": "Mochi", "cosmos1": "Cosmos 1",
    "cosmos_predict2": "Cosmos Predict2", "anima": "Anima", "cogvideox": "CogVideoX",
    "kandinsky5_image": "Kandinsky 5 Image", "kandinsky5": "Kandinsky 5", "seedvr2": "SeedVR2",
    "stable_audio3": "Stable Audio 3", "stable_audio": "Stable Audio", "ace_step15": "ACE-Step 1.5",
    "ace_step": "ACE-Step", "minimax_music3": "MiniMax Music 3", "hunyuan3d21": "Hunyuan3D 2.1",
    "hunyuan3d2": "Hunyuan3D 2", "triposplat": "TripoSplat", "rt_detr": "RT-DETR", "sam3": "SAM 3",
    "depth_anything3": "Depth Anything 3",
}
BASES = {  # the cases that are the base of a LoRA as it was published
    "sd15": "SD 1.5", "sd21": "SD 2", "sdxl": "SDXL", "sd3_medium": "SD3 Medium", "sd35_medium": "SD3 Medium",
    "sd35_large": "SD3.5 Large", "flux1_dev": "Flux", "chroma": "Chroma", "longcat_image": "LongCat-Image",
    "flux2_klein_4b": "Flux.2 klein 4B", "flux2_klein_9b": "Flux.2 klein 9B", "flux2_dev": "Flux.2 dev",
    "qwen_image": "Qwen-Image", "z_image": "Z-Image", "lumina2": "Lumina 2", "pixart_sigma": "PixArt",
    "auraflow": "AuraFlow", "krea2": "Krea 2", "hidream_i1": "HiDream-I1", "anima": "Anima or Cosmos Predict2 2B",
    "wan21_t2v_1b": "Wan 1.3B", "wan21_t2v_14b": "Wan 14B", "wan21_i2v": "Wan 14B", "wan22_5b": "Wan 2.2 5B",
    "hunyuan_video": "HunyuanVideo", "hunyuan_video_15": "HunyuanVideo 1.5", "ltxv_2b": "LTXV 2B",
    "ltxv_13b": "LTXV 13B", "ltx2": "LTX-2", "ltx23": "LTX-2", "minimax_h3": "MiniMax H3",
}
# fmt: on


def name_of(case):
    return next(name for pattern, name in DIFFUSION.items() if re.match(pattern, case))
