"""A VAE for each branch of `comfy.sd.VAE`, at its real size and without data. Runs in ComfyUI's Python.

A case gives the host the few keys that select a branch, and takes the tensors of the network that it then builds.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import comfy.sd
import torch

from weightloom.host.comfy.versions import without_dynamic_vram

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Case:
    host_class: str
    latent_channels: int
    latent_dim: int
    seeds: dict[str, tuple[int, ...]]
    respell: Callable[[Tensors], Tensors] = dict  # from the network's names to the file's
    metadata: dict = field(default_factory=dict)  # what the loader must be given with the tensors
    lacks: tuple[str, ...] = ()  # prefixes of what the host misses in a sound file
    device: str = "meta"  # a few constructors compute with their own buffers

    @without_dynamic_vram()  # where layers have no weights to take shapes from
    def build(self) -> Tensors:
        seeds = {key: torch.empty(shape, device="meta") for key, shape in self.seeds.items()}
        vae = comfy.sd.VAE.__new__(comfy.sd.VAE)
        with torch.device(self.device), suppress(RuntimeError):  # the seeds do not fit, but the network exists by then
            vae.__init__(sd=seeds, metadata=self.metadata)
        tensors = vae.first_stage_model.state_dict()
        return self.respell({key: torch.empty(it.shape, dtype=it.dtype, device="meta") for key, it in tensors.items()})


def _marks(*keys: str) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(keys, (1,))


def _renamed(*rules: tuple[str, str | Callable]) -> Callable[[Tensors], Tensors]:
    def rename(key: str) -> str:
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        return key

    return lambda tensors: {rename(key): tensor for key, tensor in tensors.items()}


def _part(prefix: str) -> Callable[[Tensors], Tensors]:
    return lambda tensors: {key.removeprefix(prefix): it for key, it in tensors.items() if key.startswith(prefix)}


def _halved(tensors: Tensors) -> Tensors:
    return {key: tensor.half() for key, tensor in tensors.items()}


def _with_wavelets(tensors: Tensors) -> Tensors:
    """The host knows the file by a buffer that its own network does not save."""
    return tensors | {_WAVELETS: torch.empty(2, device="meta")}


def _diffusers(tensors: Tensors) -> Tensors:
    named = _renamed(
        (r"\.up\.(\d)\.", lambda level: f".up_blocks.{3 - int(level[1])}."),
        (r"\.down\.", ".down_blocks."),
        (r"\.block\.", ".resnets."),
        (r"\.(up|down)sample\.", r".\1samplers.0."),
        (r"mid\.block_(\d)", lambda block: f"mid_block.resnets.{int(block[1]) - 1}"),
        (r"attn_1\.([qkv])\.", r"attn_1.to_\1."),
        (r"attn_1\.proj_out", "attn_1.to_out.0"),
        (r"attn_1\.norm", "attn_1.group_norm"),
        (r"mid\.attn_1", "mid_block.attentions.0"),
        ("nin_shortcut", "conv_shortcut"),
        ("norm_out", "conv_norm_out"),
    )(tensors)
    return {key: it.flatten(1) if ".to_" in key and it.ndim > 2 else it for key, it in named.items()}


def _kl(channels: int, *marks: str, width: int = 512, quant_conv: bool = True) -> dict[str, tuple[int, ...]]:
    seeds = {"decoder.conv_in.weight": (width, channels, 3, 3), **_marks(*marks)}
    return seeds | ({"post_quant_conv.weight": (channels, channels, 1, 1)} if quant_conv else {})


def _taehv(channels: int, outputs: int) -> dict[str, tuple[int, ...]]:
    return {"decoder.1.weight": (256, channels, 3, 3), "decoder.22.bias": (outputs,)}


def _wan21(colours: int) -> dict[str, tuple[int, ...]]:
    shapes = {"decoder.head.0.gamma": (96,), "encoder.conv1.weight": (96, colours), "decoder.head.2.weight": (colours,)}
    return _marks(_WAN) | shapes


def _ltx_audio(vocoder: dict) -> dict[str, str]:
    sizes = {"ch": 128, "ch_mult": [1, 2, 4], "num_res_blocks": 2, "z_channels": 8, "mel_bins": 64, "resolution": 256}
    kinds = {"attn_resolutions": [], "mid_block_add_attention": False, "norm_type": "pixel", "causality_axis": "height"}
    coder = {"in_channels": 2, "out_ch": 2, **sizes, **kinds}
    return {"config": json.dumps({"audio_vae": {"model": {"params": {"ddconfig": coder}}}, "vocoder": vocoder})}


_WEIGHT_NORM = _renamed(
    (r"parametrizations\.weight\.original0", "weight_g"), (r"parametrizations\.\w+\.\w+", "weight_v")
)
_NESTED_QUANT_CONV = _renamed(("^post_quant", "decoder.post_quant"), ("^quant", "encoder.quant"))
_MAGE = _renamed(("^dconv_encoder", "student.dconv_encoder"), ("^decoder_model", "pipeline"))
_LTX_AUDIO = _renamed(("^autoencoder", "audio_vae"))
_WIDE_BAND = {
    "vocoder": {"resblock": "AMP1"},
    "bwe": {"resblock": "AMP1", "input_sampling_rate": 16000, "output_sampling_rate": 48000}
    | {"hop_length": 80, "n_fft": 512, "num_mels": 64},
}

_DEEP, _BN = "decoder.up.3.upsample.conv.weight", "bn.running_mean"
_CASCADE = _marks("encoder.backbone.1.0.block.0.1.num_batches_tracked")
_MOCHI = _marks("decoder.blocks.2.blocks.3.stack.5.weight")
_LTXV, _CAUSAL = "decoder.up_blocks.0.res_blocks.0.conv1.conv.weight", "decoder.conv_in.conv.weight"
_HUNYUAN = {_CAUSAL: (512, 16), "post_quant_conv.weight": (16, 16)}
_COG = {
    _CAUSAL: (512, 16),
    "encoder.conv_out.conv.weight": (32,),
    "decoder.mid_block.resnets.0.norm1.norm_layer.weight": (1,),
}
_WAN, _OOBLECK = "decoder.middle.0.residual.0.gamma", _marks("decoder.layers.1.layers.0.beta")
_SA3, _WAVELETS = "decoder.layers.3.transformers.0.pre_norm.alpha", "decoder.unpatcher3d.wavelets"
_KL, _ENGINE = "AutoencoderKL", "AutoencodingEngine"

# fmt: off
CASES: dict[str, Case] = {
    "sd": Case(_KL, 4, 2, _kl(4, _DEEP)),
    "sd_diffusers": Case(_KL, 4, 2, _kl(4, _DEEP), _diffusers),
    "sd_x4": Case(_KL, 4, 2, _kl(4)),
    "svd": Case(_ENGINE, 4, 2, _marks("decoder.mid.block_1.mix_factor")),
    "flux": Case(_ENGINE, 16, 2, _kl(16, _DEEP, quant_conv=False)),
    "flux_diffusers": Case(_ENGINE, 16, 2, _kl(16, _DEEP, quant_conv=False), _diffusers),
    "flux2": Case(_KL, 128, 2, _kl(32, _DEEP, _BN), _NESTED_QUANT_CONV),
    "flux2_diffusers": Case(_KL, 128, 2, _kl(32, _DEEP, _BN), _diffusers),
    "flux2_small_decoder": Case(_KL, 128, 2, _kl(32, _DEEP, _BN, width=384)),
    "mage": Case("MageVAE", 128, 2, _marks("student.dconv_encoder.proj_out.weight"), _MAGE),
    "pixel_space": Case("PixelspaceConversionVAE", 3, 2, _marks("pixel_space_vae")),
    "taesd": Case("TAESD", 4, 2, {"taesd_decoder.1.weight": (64, 4)}),
    "taef1": Case("TAESD", 16, 2, {"taesd_decoder.1.weight": (64, 16)}),
    # No header holds this number: the stock node adds it when it joins two files of that name.
    "taef2": Case("TAESD", 128, 2, _marks("taesd_decoder.1.weight"), metadata={"tae_latent_channels": 128}),
    "cascade_a": Case("StageA", 4, 2, _marks("vquantizer.codebook.weight")),
    "cascade_c": Case("StageC_coder", 16, 2, _CASCADE),
    "cascade_effnet": Case("StageC_coder", 16, 2, _CASCADE, _part("encoder."), lacks=("previewer.",)),
    "cascade_previewer": Case("StageC_coder", 16, 2, _CASCADE, _part("previewer."), lacks=("encoder.",)),
    "hunyuan_image": Case(_ENGINE, 64, 2, {"decoder.conv_in.weight": (1024, 64, 3, 3)}),
    "hunyuan_image_refiner": Case(_ENGINE, 32, 3, {"decoder.conv_in.weight": (1024, 32, 3, 3, 3)}),
    "hunyuan_video": Case(_KL, 16, 3, _HUNYUAN),
    "hunyuan_video_diffusers": Case(_KL, 16, 3, _HUNYUAN, _diffusers),
    "hunyuan_video15": Case(_ENGINE, 32, 3, {_CAUSAL: (1024, 32)}),
    "cogvideox": Case("AutoencoderKLCogVideoX", 16, 3, _COG),
    "seedvr2": Case("VideoAutoencoderKLWrapper", 16, 3, _marks("decoder.up_blocks.2.upsamplers.0.upscale_conv.weight")),
    "mochi": Case("VideoVAE", 12, 3, _MOCHI),
    "mochi_decoder": Case("VideoVAE", 12, 3, _MOCHI, _part("decoder."), lacks=("encoder.",)),
    "mochi_encoder": Case("VideoVAE", 12, 3, _MOCHI, _part("encoder."), lacks=("decoder.",)),
    "ltxv_090": Case("VideoVAE", 128, 3, {_LTXV: (512,)}),
    "ltxv_091": Case("VideoVAE", 128, 3, {_LTXV: (1024,)}),
    "ltxv_095": Case("VideoVAE", 128, 3, {_LTXV: (1024,)} | _marks("encoder.down_blocks.1.conv.conv.bias")),
    "ltx24_diffusion": Case("CausalDiffusionVAE", 128, 3, {"decoder.conv_in.weight": (1, 128)}
                            | _marks("decoder.conv_in_x_t.weight")),
    "cosmos": Case("CausalContinuousVideoTokenizer", 16, 3, _marks(_WAVELETS), _with_wavelets, device="cpu"),
    "wan21": Case("WanVAE", 16, 3, _wan21(3)),
    "wan21_rgba": Case("WanVAE", 16, 3, _wan21(4)),
    "wan22": Case("WanVAE", 48, 3, _marks(_WAN, "decoder.upsamples.0.upsamples.0.residual.2.weight")),
    "minimax_h3": Case("MiniMaxH3VideoVAE", 24, 3, _marks("decoder.transformer_blocks.0.scale1",
                                                          "encoder.down.5.block.0.conv1.weight")),
    "taehv": Case("TAEHV", 16, 3, _taehv(16, 3), _halved),  # only its dtype tells it from the next
    "taew21": Case("TAEHV", 16, 3, _taehv(16, 3)),
    "taew22": Case("TAEHV", 48, 3, _taehv(48, 12)),
    "taehv15": Case("TAEHV", 32, 3, _taehv(32, 12)),
    "taeltx2": Case("TAEHV", 128, 3, _taehv(128, 48)),
    "taeh3": Case("TAEHV", 24, 3, _taehv(24, 12)),
    "stable_audio": Case("AudioOobleckVAE", 64, 1, _OOBLECK, _WEIGHT_NORM),
    "stable_audio_resaved": Case("AudioOobleckVAE", 64, 1, _OOBLECK),
    "ace15": Case("AudioOobleckVAE", 64, 1, _OOBLECK | {"decoder.layers.2.layers.1.weight_v": (12,)}, _WEIGHT_NORM),
    "stable_audio3_small": Case("SA3AudioVAE", 256, 1, _marks(_SA3)),
    "stable_audio3": Case("SA3AudioVAE", 256, 1, _marks(_SA3,
                                                        "decoder.layers.3.transformers.11.self_attn.to_out.weight")),
    "ace": Case("MusicDCAE", 8, 2, _marks("vocoder.backbone.channel_layers.0.0.bias"), _WEIGHT_NORM, device="cpu"),
    "mmaudio": Case("AudioAutoencoder", 20, 1, _marks("vocoder.activation_post.downsample.lowpass.filter")),
    "ltx2_audio": Case("AudioVAE", 8, 2, _marks("vocoder.resblocks.0.convs1.0.weight"), _LTX_AUDIO, _ltx_audio({})),
    "ltx23_audio": Case("AudioVAE", 8, 2, _marks("vocoder.vocoder.resblocks.0.convs1.0.weight"), _LTX_AUDIO,
                        _ltx_audio(_WIDE_BAND)),
    "minimax_h3_audio": Case("MiniMaxH3AudioVAE", 32, 2, _marks("pre_block.attn.zero_k_bias")),
    "minimax_music3": Case("MiniMaxMusic3DAV", 128, 1, _marks("dec_in_proj.weight", "decoder.model.0.weight_g"),
                           _WEIGHT_NORM),
    # Its latents have 64 channels, but the host leaves its default here.
    "hunyuan3d": Case("ShapeVAE", 4, 1, _marks("geo_decoder.cross_attn_decoder.ln_1.bias")),
    "triposplat": Case("OctreeGaussianDecoder", 16, 1, _marks("gs.base_offset_scale", "octree.out_proj.weight")),
}
# fmt: on

# By the text that `vae_oracle.branches` gives.
EXCEPTIONS = {"AutoencoderKL(**config['params'])": "chosen by the `config` argument, which no stock loader passes"}
