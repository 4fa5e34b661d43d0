"""Stable Diffusion's UNets and their kin."""

from .case import Case, fused


def levels(width, multipliers, depths, middle, res_blocks=2):
    """`depths` has the number of transformer blocks at each level."""
    return {
        "model_channels": width,
        "channel_mult": multipliers,
        "num_res_blocks": [res_blocks] * len(depths),
        "transformer_depth": [depth for depth in depths for _ in range(res_blocks)],
        "transformer_depth_output": [depth for depth in depths for _ in range(res_blocks + 1)],
        "transformer_depth_middle": middle,
    }


# fmt: off
UNET = {"image_size": 32, "in_channels": 4, "out_channels": 4, "use_spatial_transformer": True, "legacy": False}
LABELS = {"num_classes": "sequential"}
SD = UNET | levels(320, [1, 2, 4, 4], [1, 1, 1, 0], 1)
SD_8 = SD | {"in_channels": 8}
SD2 = SD | {"real": r"^output_blocks\.11\.1\.transformer_blocks\.0\.norm1\.bias$"}  # its spread means v-prediction
SVD = SD_8 | LABELS | {
    "extra_ff_mix_layer": True, "use_spatial_context": True, "merge_strategy": "learned_with_images",
    "merge_factor": 0.0, "video_kernel_size": [3, 1, 1],
}
IN_PROJ = fused(r"\.to_[qkv]\.(weight|bias)$", r".in_proj_\1")


def xl(depths, middle, res_blocks=2):
    return UNET | LABELS | levels(320, [1, 2, 4], depths, middle, res_blocks)


CASES = {
    "sd15": Case("SD15", **SD),
    "sd15_inpaint": Case("SD15", **SD | {"in_channels": 9}),
    "sd15_pix2pix": Case("SD15_instructpix2pix", **SD_8),
    "zero123": Case("Stable_Zero123", **SD_8,
        outside={"cc_projection.weight": (768, 772), "cc_projection.bias": (768,)}),
    "sd21": Case("SD20", **SD2),
    "sd21_unclip_l": Case("SD21UnclipL", **SD2, **LABELS),
    "sd21_unclip_h": Case("SD21UnclipH", **SD2, **LABELS),
    "lotus": Case("LotusD", **SD, context_dim=1024),
    "sd_x4_upscaler": Case("SD_X4Upscaler", **UNET | levels(256, [1, 2, 2, 4], [0, 1, 1, 1], 1) | {"in_channels": 7}),
    "sdxl": Case("SDXL", **xl([0, 2, 10], 10)),
    "sdxl_pix2pix": Case("SDXL_instructpix2pix", **xl([0, 2, 10], 10) | {"in_channels": 8}),
    "sdxl_refiner": Case("SDXLRefiner", **UNET, **LABELS, **levels(384, [1, 2, 4, 4], [0, 4, 4, 0], 4)),
    "ssd_1b": Case("SSD1B", **xl([0, 2, 4], -1) | {"transformer_depth_output": [0, 0, 0, 1, 1, 2, 10, 4, 4]}),
    "segmind_vega": Case("Segmind_Vega", **xl([0, 1, 2], -1)),
    "koala_700m": Case("KOALA_700M", **xl([0, 2, 5], -2, res_blocks=1)),
    "koala_1b": Case("KOALA_1B", **xl([0, 2, 6], 6, res_blocks=1)),
    "svd": Case("SVD_img2vid", **SVD),
    "sv3d_u": Case("SV3D_u", **SVD),
    "sv3d_p": Case("SV3D_p", **SVD),
    "cascade_c": Case("Stable_Cascade_C", IN_PROJ),
    "cascade_c_lite": Case("Stable_Cascade_C", IN_PROJ, marks={"clf.1.weight": (), "clip_txt_mapper.weight": (1536,)}),
    "cascade_b": Case("Stable_Cascade_B", IN_PROJ),
    "cascade_b_lite": Case("Stable_Cascade_B", IN_PROJ,
        marks={"clf.1.weight": (), "clip_mapper.weight": (), "down_blocks.1.0.channelwise.0.weight": (576,)}),
}
# fmt: on
