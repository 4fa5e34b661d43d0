"""Prints the shapes of ComfyUI's networks as JSON. `networks.py` runs it with ComfyUI's own Python."""

import json

import torch
from comfy.ldm.flux.model import Flux
from comfy.ldm.hunyuan_video.model import HunyuanVideo
from comfy.ldm.lightricks.model import LTXVModel
from comfy.ldm.lumina.model import NextDiT
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.modules.diffusionmodules.mmdit import MMDiT
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.ldm.wan.model import VaceWanModel, WanModel
from comfy.ops import disable_weight_init

# fmt: off
UNET = {"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 320, "num_res_blocks": 2,
        "use_spatial_transformer": True, "legacy": False}
SD15 = dict(UNET, channel_mult=[1, 2, 4, 4], context_dim=768, num_heads=8, transformer_depth=[1] * 6 + [0] * 2,
            transformer_depth_middle=1, transformer_depth_output=[1] * 9 + [0] * 3)
SDXL = dict(UNET, channel_mult=[1, 2, 4], context_dim=2048, num_head_channels=64, use_linear_in_transformer=True,
            num_classes="sequential", adm_in_channels=2816, transformer_depth=[0, 0, 2, 2, 10, 10],
            transformer_depth_middle=10, transformer_depth_output=[0, 0, 0, 2, 2, 2, 10, 10, 10])
SD3 = {"in_channels": 16, "depth": 24, "adm_in_channels": 2048, "num_patches": 192**2, "pos_embed_max_size": 192,
       "context_embedder_config": {"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 1536}}}
STREAMS = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 4096, "hidden_size": 3072,
           "mlp_ratio": 4, "num_heads": 24, "axes_dim": [16, 56, 56], "qkv_bias": True, "guidance_embed": True}
FLUX = dict(STREAMS, depth=19, depth_single_blocks=38, theta=10_000, patch_size=2, txt_ids_dims=[])
HUNYUAN = dict(STREAMS, depth=20, depth_single_blocks=40, theta=256, patch_size=[1, 2, 2], byt5=False, meanflow=False,
               use_cond_type_embedding=False, vision_in_dim=None, meanflow_sum=False)
WAN_14B = {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 40}
Z_IMAGE = {"in_channels": 16, "dim": 3840, "cap_feat_dim": 2560, "n_layers": 30, "n_heads": 30, "n_kv_heads": 30,
           "qk_norm": True, "axes_dims": [32, 48, 48], "ffn_dim_multiplier": 8 / 3, "z_image_modulation": True,
           "pad_tokens_multiple": 32}
VAE = {"double_z": True, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 128, "ch_mult": [1, 2, 4, 4],
       "num_res_blocks": 2, "attn_resolutions": []}
# fmt: on


def shapes(network, **config):
    with torch.device("meta"):
        return {key: list(it.shape) for key, it in network(**config).state_dict().items()}


def diffusion(network, **config):
    return shapes(network, operations=disable_weight_init, dtype=torch.float32, **config)


def vae(channels):
    return shapes(AutoencoderKL, embed_dim=channels, ddconfig=VAE | {"z_channels": channels})


networks = {
    "flux": diffusion(Flux, **FLUX),
    "hunyuanvideo": diffusion(HunyuanVideo, **HUNYUAN),
    "ltxv": diffusion(LTXVModel),
    "sd15": diffusion(UNetModel, **SD15),
    "sd3": diffusion(MMDiT, **SD3),
    "sdxl": diffusion(UNetModel, **SDXL),
    "vae_4": vae(4),
    "vae_16": vae(16),
    "wan_i2v_14b": diffusion(WanModel, model_type="i2v", in_dim=36, **WAN_14B),
    "wan_t2v_14b": diffusion(WanModel, **WAN_14B),
    "wan_t2v_1_3b": diffusion(WanModel, dim=1536, ffn_dim=8960, num_heads=12, num_layers=30),
    "wan_vace_14b": diffusion(VaceWanModel, vace_layers=8, vace_in_dim=96, **WAN_14B),
    "z_image": diffusion(NextDiT, **Z_IMAGE),
}
print(json.dumps(networks))
