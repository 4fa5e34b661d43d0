"""Tensors whose shapes ggml's tools do not keep, with the number of dimensions that ComfyUI gives them.

Those tools drop leading sizes of 1. A pattern matches whole segments at the end of a key, and a family's entries hold
for its variants and for its diffusers names. A layer that has a bias needs no entry, since that tells its rows.
"""

import re

from .family import Family

_IN_ANY = {
    r"num_batches_tracked|logit_scale|timestep_scale_multiplier": 0,
    r"embeddings\.position_ids|token_type_embeddings\.weight": 2,
    r"(up|down)sample\.(lowpass\.)?filter|conv_post\.(weight|parametrizations\.weight\.original\d)": 3,
}
_Z_IMAGE = {r"\w+_pad_token": 2}
_WAN = {
    r"modulation|scale_shift_table|emb_pos|image_embedder\.pos_embed": 3,
    r"padding_tokens|casual_audio_encoder\.weights|net_app\.convs\.[\w.]*\d\.bias": 4,
}
_CASCADE = {r"channelwise\.\d\.(gamma|beta)": 4}
_SNAKE = {r"block\.\d+\.alpha|model\.\d+\.(alpha|weight_[gv])": 3}
_RANKS = {
    "wan": _WAN,
    "lumina2": _Z_IMAGE,
    "z_image": _Z_IMAGE,
    "cascade_b": _CASCADE,
    "cascade_c": _CASCADE,
    "sd3": {r"pos_embed|register": 3},
    "pixart": {r"pos_embed": 3},
    "pixel_dit": {r"y_pos_embedding": 3, r"log_alpha": 0},
    "auraflow": {r"positional_encoding|register_tokens": 3},
    "joyimage": {r"modulate_table": 3},
    "krea2": {r"txtfusion\.projector\.weight": 2},
    "hunyuan_dit": {r"style_embedder\.weight": 2},
    "ltxv": {r"keyframes_abs_pos_embedding": 2},
    "ace_step15": {r"null_condition_emb|scale_shift_table|special_tokens?": 3},
    "triposplat": {r"^shift_table": 3, r"\d\d*\.shift_table": 2},
    "rt_detr": {r"anchors|valid_mask": 3},
    "sam3": {
        r"(presence_token|cls_embed|iou_token|obj_score_token|not_a_point_embed|no_mask_embed)\.weight": 2,
        r"point_embeddings\.\d\.weight|no_obj_ptr": 2,
        r"^tracker\.no_obj_embed_spatial": 2,
        r"trunk\.pos_embed|\w*no_mem_(embed|pos_enc)": 3,
        r"\w*mask_downsample\.weight": 4,
    },
    "depth_anything3": {r"position_embeddings|cls_token|camera_token": 3, r"mask_token": 2},
    "gemma4": {r"(in|out)put_(min|max)": 0},
    "minimax_h3_vae": {r"register_tokens|mask_token": 3},
    "minimax_h3_audio_vae": _SNAKE,
    "minimax_music3_vae": _SNAKE,
    "mmaudio_vae": {r"data_(mean|std)": 3, r"learnable_gain": 0},
    "stable_audio3_vae": {r"new_tokens|bottleneck\.(bias|\w*scaling_factor)": 3},
    "taesd_vae": {r"vae_(scale|shift)": 0},
}
# stable-diffusion.cpp keeps these linear layers of SD 2 and SDXL as 1x1 convolutions, which they are in SD 1.5.
LINEAR_IN_LATER_UNETS = re.compile(r"\.proj_(in|out)\.weight$")
# The 3-D convolution that has no bias to tell its rows, and its input channels.
WITHOUT_BIAS = {"visual.patch_embed.proj.weight": 3}


def ranks_in(family: Family) -> list[tuple[re.Pattern[str], int]]:
    ids = (id.removesuffix(".diffusers") for id in (family.id, *family.variant_of))
    ranks = _IN_ANY | {pattern: rank for id in ids for pattern, rank in _RANKS.get(id, {}).items()}
    return [(re.compile(rf"(^|\.)({pattern})$"), rank) for pattern, rank in ranks.items()]
