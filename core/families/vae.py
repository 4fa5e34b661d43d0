"""VAEs. Those that share their keys and shapes cannot be told apart, such as SD 1.5's and SDXL's."""

from dataclasses import replace
from typing import Any

from .family import Family

_VAE = Family("vae", "VAE", ("^decoder.conv_in|^decoder.conv1|^decoder.conv_out",), "vae", honours_scales=False)


def _vae(latents: str, name: str, *marks: str, id: str = "", **facts: Any) -> Family:
    """Derive a VAE family. Its marks replace the generic ones, since not all VAEs have a `decoder.conv_in`."""
    return replace(
        _VAE, id=f"{id or latents}_vae", name=name, marks=marks, variant_of=("vae",), latents=latents, **facts
    )


def _by_channels(latents: str, name: str, layer: str, *shape: int | None, **facts: Any) -> Family:
    return _vae(latents, name, f"^{layer}", shapes={f"{layer}.weight": (None, *shape)}, **facts)


_IN, _CAUSAL_IN = "decoder.conv_in", "decoder.conv_in.conv"
_OOBLECK = _vae("stable_audio", "Stable Audio or ACE-Step 1.5 VAE", "^decoder.layers.N.layers.N.beta")
_TAESD = _vae("", "TAESD", "^taesd_decoder", id="taesd")
_TAEHV = _vae("", "TAEHV", "^decoder.N.conv.N", "^decoder.N.bias", id="taehv")
FAMILIES = (
    _VAE,
    _by_channels("sd", "SD or SDXL VAE", _IN, 4, 3, 3),
    _by_channels("flux", "Flux or SD3 VAE", _IN, 16, 3, 3),
    _by_channels("hunyuan_image", "HunyuanImage 2.1 VAE", _IN, 64, 3, 3),
    _by_channels("hunyuan_image_refiner", "HunyuanImage 2.1 Refiner VAE", _IN, 32, 3, 3, 3),
    _by_channels("hunyuan_video", "HunyuanVideo VAE", _CAUSAL_IN, 16, 3, 3, 3),
    _by_channels("hunyuan_video15", "HunyuanVideo 1.5 VAE", _CAUSAL_IN, 32, 3, 3, 3),
    _by_channels("ltxv", "LTX VAE", _CAUSAL_IN, 128, 3, 3, 3),
    _by_channels("wan21", "Wan 2.1 or Qwen-Image VAE", "decoder.conv1", 16, 3, 3, 3),
    _by_channels("wan22", "Wan 2.2 VAE", "decoder.conv1", 48, 3, 3, 3),
    _by_channels("qwen_image21", "Qwen-Image 2.1 VAE", "decoder.conv1", 64, None, 3, 3, is_untried=True),
    _vae("flux2", "Flux.2 VAE", "^bn.running_mean", "^decoder.conv_in"),
    _vae("flux2", "Mage VAE", "^student.dconv_encoder", id="mage"),
    _vae("ltxv", "LTX diffusion decoder", "^decoder.conv_in_x_t", id="ltx_diffusion"),
    _vae(
        "cogvideox", "CogVideoX VAE", "^decoder.mid_block.resnets.N.norm1.norm_layer", wins_over=("hunyuan_video_vae",)
    ),
    _vae("seedvr2", "SeedVR2 VAE", "^decoder.up_blocks.N.upsamplers.N.upscale_conv"),
    _vae("cosmos", "Cosmos VAE", "^decoder.unpatcher3d"),
    _vae("mochi", "Mochi VAE", "blocks.N.blocks.N.stack.N|layers.N.layers.N.attn_block.attn.qkv"),
    _vae(
        "minimax_h3",
        "MiniMax H3 VAE",
        "^decoder.transformer_blocks.N.scale1",
        honours_scales=True,
        no_scales=("encoder", "quant_conv", "post_quant_conv", "x_embedder", "proj_out"),
        spared=("decoder",),  # quantizing a checkpoint leaves its VAE alone
    ),
    _vae("cascade_a", "Stable Cascade stage A", "^vquantizer.codebook"),
    _vae(
        "cascade_c",
        "Stable Cascade's encoder or previewer",
        "backbone.N.N.block.N.N.num_batches_tracked|^blocks.N.num_batches_tracked",
    ),
    _vae("pixels", "pixel space VAE", "^pixel_space_vae"),
    _vae("hunyuan3d", "Hunyuan3D VAE", "^geo_decoder.cross_attn_decoder"),
    _vae("triposplat", "TripoSplat decoder", "^gs.base_offset_scale", "^octree"),
    _vae("trellis2", "Trellis 2 VAE", "^shape_dec.blocks|^txt_dec.blocks", is_untried=True),
    _OOBLECK,
    _OOBLECK.variant(
        "yue2_vae", "YuE2 VAE", shapes={"decoder.layers.6.layers.0.beta": (None,)}, is_untried=True, latents="yue2"
    ),
    _vae("stable_audio3", "Stable Audio 3 VAE", "^decoder.layers.N.transformers.N.pre_norm"),
    _vae("ace_step", "ACE-Step VAE", "^vocoder.backbone.channel_layers"),
    _vae("minimax_music3", "MiniMax Music 3 decoder", "^dec_in_proj", "^decoder.model"),
    _vae("minimax_h3_audio", "MiniMax H3 audio VAE", "^pre_block.attn.zero_k_bias"),
    _vae("mmaudio", "MMAudio VAE", "^vocoder.activation_post.downsample"),
    _vae("ltx_audio", "LTX-2 audio VAE", "^audio_vae.decoder", "^vocoder"),
    _TAESD,
    _TAESD.variant(
        "taesd_sd_vae", "TAESD for SD or SDXL", shapes={"taesd_decoder.1.weight": (64, 4, 3, 3)}, latents="sd"
    ),
    _TAESD.variant(
        "taef1_vae", "TAESD for Flux or SD3", shapes={"taesd_decoder.1.weight": (64, 16, 3, 3)}, latents="flux"
    ),
    _TAEHV,
    _TAEHV.variant("taew22_vae", "TAEHV for Wan 2.2", shapes={"decoder.1.weight": (None, 48, 3, 3)}, latents="wan22"),
)
