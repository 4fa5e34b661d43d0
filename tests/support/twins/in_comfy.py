"""ComfyUI's side, run with its own Python. It answers the questions in the folder `TWINS`."""

import os
from importlib import import_module
from pathlib import Path

import torch
from comfy import supported_models
from comfy.ops import disable_weight_init

# fmt: off
WAN = {"dim": 32, "ffn_dim": 48, "num_heads": 2, "num_layers": 2, "text_dim": 24}
STREAMS = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 20, "context_in_dim": 24, "hidden_size": 32,
           "mlp_ratio": 4, "num_heads": 2, "axes_dim": [4, 6, 6], "qkv_bias": True, "guidance_embed": True,
           "depth": 2, "depth_single_blocks": 2, "theta": 10_000, "patch_size": 2, "txt_ids_dims": []}
FLUX2 = dict(STREAMS, in_channels=128, out_channels=128, vec_in_dim=None, mlp_ratio=3, axes_dim=[4] * 4, theta=2000,
             patch_size=1, txt_ids_dims=[3], qkv_bias=False, ops_bias=False, global_modulation=True, mlp_silu_act=True)
LONGCAT = dict(STREAMS, context_in_dim=3584, vec_in_dim=None, guidance_embed=False)
CHROMA = dict(STREAMS, in_channels=64, out_channels=64, in_dim=64, out_dim=32, hidden_dim=40, n_layers=2, depth=28)
HUNYUAN = dict(STREAMS, theta=256, patch_size=[1, 2, 2], byt5=False, meanflow=False, use_cond_type_embedding=False,
               vision_in_dim=None, meanflow_sum=False)
HUNYUAN_1_5 = dict(HUNYUAN, in_channels=65, out_channels=32, patch_size=[1, 1, 1], depth_single_blocks=0, byt5=True,
                   vec_in_dim=None, guidance_embed=False, use_cond_type_embedding=True, vision_in_dim=20)
LTXV = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16, "cross_attention_dim": 32,
        "caption_channels": 24}
PIXART = {"hidden_size": 48, "num_heads": 3, "depth": 2, "caption_channels": 24}
LUMINA = {"in_channels": 16, "dim": 72, "cap_feat_dim": 24, "n_layers": 2, "n_heads": 6, "n_kv_heads": 2,
          "qk_norm": True, "axes_dims": [4, 4, 4], "multiple_of": 16}
Z_IMAGE = dict(LUMINA, dim=288, n_kv_heads=6, axes_dims=[16, 16, 16], ffn_dim_multiplier=8 / 3, rope_theta=256.0,
               z_image_modulation=True, time_scale=1000.0, pad_tokens_multiple=32)
QWEN = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16, "joint_attention_dim": 24,
        "axes_dims_rope": (4, 6, 6)}
SD3 = {"in_channels": 16, "depth": 3, "adm_in_channels": 20, "num_patches": 36, "pos_embed_max_size": 6,
       "input_size": None,
       "context_embedder_config": {"target": "torch.nn.Linear", "params": {"in_features": 24, "out_features": 192}}}
SD1 = {"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 32, "num_res_blocks": 2, "num_heads": 2,
       "use_spatial_transformer": True, "legacy": False, "context_dim": 24, "channel_mult": [1, 2, 2, 2],
       "transformer_depth": [1] * 6 + [0] * 2, "transformer_depth_middle": 1,
       "transformer_depth_output": [1] * 9 + [0] * 3}
SDXL = dict(SD1, channel_mult=[1, 2, 2], use_linear_in_transformer=True, num_classes="sequential", adm_in_channels=20,
            transformer_depth=[0, 0, 2, 2, 3, 3], transformer_depth_middle=3,
            transformer_depth_output=[0, 0, 0, 2, 2, 2, 3, 3, 3])
UNCLIP = dict(SDXL, num_res_blocks=1, transformer_depth=[1, 1, 0], transformer_depth_middle=1,
              transformer_depth_output=[1, 1, 1, 1, 0, 0])
# fmt: on

MMDIT, UNET = "modules.diffusionmodules.mmdit.MMDiT", "modules.diffusionmodules.openaimodel.UNetModel"
# The supported model, which renames some keys as it loads; its network; and that one's sizes.
NETWORKS = {
    "wan": ("WAN21_I2V", "wan.model.WanModel", dict(WAN, model_type="i2v", flf_pos_embed_token_number=6)),
    "wan_vace": ("WAN21_Vace", "wan.model.VaceWanModel", dict(WAN, vace_layers=2, vace_in_dim=96)),
    "flux": ("Flux", "flux.model.Flux", STREAMS),
    "longcat_image": ("LongCatImage", "flux.model.Flux", LONGCAT),
    "flux2": ("Flux2", "flux.model.Flux", FLUX2),
    "chroma": ("Chroma", "chroma.model.Chroma", CHROMA),
    "hunyuan_video": ("HunyuanVideo", "hunyuan_video.model.HunyuanVideo", HUNYUAN),
    "hunyuan_video_1_5": ("HunyuanVideo15", "hunyuan_video.model.HunyuanVideo", HUNYUAN_1_5),
    "ltxv": ("LTXV", "lightricks.model.LTXVModel", LTXV),
    "pixart": ("PixArtAlpha", "pixart.pixartms.PixArtMS", PIXART),
    "lumina2": ("Lumina2", "lumina.model.NextDiT", LUMINA),
    "z_image": ("ZImage", "lumina.model.NextDiT", Z_IMAGE),
    "qwen_image": ("QwenImage", "qwen_image.model.QwenImageTransformer2DModel", QWEN),
    "sd3": ("SD3", MMDIT, SD3),
    "sd3_5_medium": ("SD3", MMDIT, dict(SD3, qk_norm="rms", x_block_self_attn_layers=[0, 1])),
    "sd1": ("SD15", UNET, SD1),
    "sd2_unclip": ("SD21UnclipL", UNET, UNCLIP),
    "sdxl": ("SDXL", UNET, SDXL),
}


def build(name):
    _, path, config = NETWORKS[name]
    module, _, network = f"comfy.ldm.{path}".rpartition(".")
    module = import_module(module)
    if params := getattr(module, f"{network}Params", None):  # their fields differ from version to version
        config = {field: value for field, value in config.items() if field in params.__annotations__}
    return getattr(module, network)(operations=disable_weight_init, dtype=torch.float32, **config).eval()


@torch.no_grad()
def forward(name, weights, inputs):
    network = build(name)
    weights = getattr(supported_models, NETWORKS[name][0]).process_unet_state_dict(None, weights)
    missing, unexpected = network.load_state_dict(weights, strict=False)
    return {"missing": missing, "unexpected": unexpected, "output": network(**inputs)}


def text_encoders(model, checkpoint):
    """The tensors that the loader hands to the encoders, under the names that they then have."""
    supported = getattr(supported_models, model)
    return supported.process_clip_state_dict(supported, checkpoint)


folder = Path(os.environ["TWINS"])
questions = torch.load(folder / "questions")
answers = {name: (forward if name in NETWORKS else text_encoders)(name, **it) for name, it in questions.items()}
torch.save(answers, folder / "answers")
