"""diffusers' side: the weights, the inputs as ComfyUI's network takes them, and the output that it should give."""

from dataclasses import dataclass
from functools import cache
from importlib import import_module

import torch
from torch import ones, randn, tensor, zeros
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from support.models import random_tensors

TWINS = {}


@dataclass(frozen=True)
class Twin:
    network: torch.nn.Module
    inputs: dict
    output: torch.Tensor

    @property
    def weights(self):
        return dict(self.network.state_dict())


@cache
def twin(name):
    with torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(0)
        return TWINS[name]()


def _pair(build):
    TWINS[build.__name__] = build
    return build


def _network(name, **config):
    """Norms and biases are far from their usual values, so that two which change places show in the output."""
    network = getattr(import_module("diffusers"), name)(**config).eval()
    weights = random_tensors({key: it.shape for key, it in network.state_dict().items()}, 3, torch.float32)
    network.load_state_dict({key: it + 0.3 * randn(it.shape) if it.ndim == 1 else it for key, it in weights.items()})
    return network


def _tokens(image, patch=2):
    return pixel_unshuffle(image, patch).flatten(2).transpose(1, 2)


def _image(tokens, patch=2):
    return pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (4, 4)), patch)


def _grid(*sizes):
    return torch.cartesian_prod(*(torch.arange(float(size)) for size in sizes))


_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
_STREAMS = {**_HEADS, "num_layers": 2, "num_single_layers": 2}
_WAN = {**_HEADS, "num_layers": 2, "ffn_dim": 48, "text_dim": 24}


@_pair
def wan():
    network = _network("WanTransformer3DModel", image_dim=1280, added_kv_proj_dim=32, pos_embed_seq_len=6, **_WAN)
    # diffusers takes the last 512 tokens for the text, and joins two images into one context.
    x, t, context, images = randn(1, 16, 2, 8, 8), tensor([500.0]), randn(1, 512, 24), randn(2, 3, 1280)
    inputs = {"x": x, "timestep": t, "context": context, "clip_fea": images.view(1, 6, 1280)}
    return Twin(network, inputs, network(x, t, context, images).sample)


@_pair
def wan_vace():
    network = _network("WanVACETransformer3DModel", vace_layers=[0, 1], **_WAN)
    x, t, context, control = randn(1, 16, 2, 8, 8), tensor([500.0]), randn(1, 8, 24), randn(1, 96, 2, 8, 8)
    inputs = {"x": x, "timestep": t, "context": context, "vace_context": control[None], "vace_strength": [1.0]}
    return Twin(network, inputs, network(x, t, context, control_hidden_states=control).sample)


@_pair
def flux():
    sizes = {"joint_attention_dim": 24, "pooled_projection_dim": 20, "axes_dims_rope": (4, 6, 6)}
    network = _network("FluxTransformer2DModel", guidance_embeds=True, **sizes, **_STREAMS)
    x, t, context, y, guidance = randn(1, 16, 8, 8), tensor([0.5]), randn(1, 8, 24), randn(1, 20), tensor([0.35])
    output = network(_tokens(x), context, y, t, _grid(1, 4, 4), zeros(8, 3), guidance).sample
    return Twin(network, {"x": x, "timestep": t, "context": context, "y": y, "guidance": guidance}, _image(output))


@_pair
def longcat_image():
    network = _network("LongCatImageTransformer2DModel", axes_dims_rope=(4, 6, 6), **_STREAMS)
    x, t, context = randn(1, 16, 8, 8), tensor([0.5]), randn(1, 8, 3584)
    output = network(_tokens(x), context, t, _grid(1, 4, 4), zeros(8, 3)).sample
    return Twin(network, {"x": x, "timestep": t, "context": context}, _image(output))


@_pair
def flux2():
    network = _network("Flux2Transformer2DModel", joint_attention_dim=24, axes_dims_rope=(4, 4, 4, 4), **_STREAMS)
    x, t, context, guidance = randn(1, 128, 4, 4), tensor([0.5]), randn(1, 8, 24), tensor([0.35])
    output = network(_tokens(x, 1), context, t, _grid(1, 4, 4, 1), _grid(1, 1, 1, 8), guidance).sample
    return Twin(network, {"x": x, "timestep": t, "context": context, "guidance": guidance}, _image(output, 1))


@_pair
def chroma():
    sizes = {"joint_attention_dim": 24, "approximator_hidden_dim": 40, "approximator_layers": 2}
    depths = {"num_layers": 28, "num_single_layers": 2}  # the fewest blocks that use ComfyUI's fixed 344 modulations
    network = _network("ChromaTransformer2DModel", axes_dims_rope=(4, 6, 6), **sizes, **depths, **_HEADS)
    x, t, context = randn(1, 16, 8, 8), tensor([0.5]), randn(1, 8, 24)
    output = network(_tokens(x), context, t, _grid(1, 4, 4), zeros(8, 3)).sample
    return Twin(network, {"x": x, "timestep": t, "context": context, "guidance": zeros(1)}, _image(output))


@_pair
def hunyuan_video():
    sizes = {"text_embed_dim": 24, "pooled_projection_dim": 20, "rope_axes_dim": (4, 6, 6)}
    network = _network("HunyuanVideoTransformer3DModel", **sizes, **_STREAMS)
    x, t, context, y = randn(1, 16, 2, 8, 8), tensor([500.0]), randn(1, 8, 24), randn(1, 20)
    inputs = {"x": x, "timestep": t, "context": context, "y": y, "guidance": tensor([0.25])}
    return Twin(network, inputs, network(x, t, context, ones(1, 8), y, tensor([250.0])).sample)


@_pair
def hunyuan_video_1_5():
    sizes = {"text_embed_dim": 24, "image_embed_dim": 20, "rope_axes_dim": (4, 6, 6)}
    network = _network("HunyuanVideo15Transformer3DModel", num_layers=2, **sizes, **_HEADS)
    x, t, context = randn(1, 65, 2, 4, 4), tensor([500.0]), randn(1, 8, 24)
    glyphs, image = randn(1, 3, 1472), randn(1, 5, 20)
    inputs = {"x": x, "timestep": t, "context": context, "txt_byt5": glyphs, "clip_fea": image}
    return Twin(network, inputs, network(x, t, context, ones(1, 8), None, glyphs, ones(1, 3), image).sample)


@_pair
def ltxv():
    network = _network(
        "LTXVideoTransformer3DModel", num_layers=2, cross_attention_dim=32, caption_channels=24, **_HEADS
    )
    x, context = randn(1, 128, 2, 4, 4), randn(1, 8, 24)
    tokens = x.flatten(2).transpose(1, 2)
    output = network(tokens, context, tensor([500.0]), ones(1, 8), 2, 4, 4, (8 / 25, 32, 32)).sample
    inputs = {"x": x, "timestep": tensor([0.5]), "context": context, "attention_mask": None}
    return Twin(network, inputs, output.transpose(1, 2).reshape(x.shape))


@_pair
def pixart():
    sizes = {"num_attention_heads": 3, "attention_head_dim": 16, "cross_attention_dim": 48, "caption_channels": 24}
    network = _network(
        "PixArtTransformer2DModel", num_layers=2, sample_size=64, use_additional_conditions=True, **sizes
    )
    x, t, context = randn(1, 4, 64, 64), tensor([500.0]), randn(1, 8, 24)
    size, ratio = tensor([[512.0, 384.0]]), tensor([[0.75]])
    output = network(x, context, t, {"resolution": size, "aspect_ratio": ratio}).sample
    return Twin(network, {"x": x, "timesteps": t, "context": context, "c_size": size, "c_ar": ratio}, output[:, :4])


def _next_dit(network, x, context, output):
    """ComfyUI counts time the other way, and so predicts the opposite."""
    return Twin(network, {"x": x, "timesteps": tensor([0.75]), "context": context, "num_tokens": 32}, -output)


@_pair
def lumina2():
    sizes = {"hidden_size": 72, "num_attention_heads": 6, "num_kv_heads": 2, "axes_dim_rope": (4, 4, 4)}
    network = _network("Lumina2Transformer2DModel", num_layers=2, multiple_of=16, cap_feat_dim=24, **sizes)
    x, context = randn(1, 16, 8, 8), randn(1, 32, 24)
    return _next_dit(network, x, context, network(x, tensor([0.25]), context, ones(1, 32, dtype=torch.bool)).sample)


@_pair
def z_image():
    sizes = {"dim": 288, "n_heads": 6, "n_kv_heads": 6, "axes_dims": [16, 16, 16]}
    network = _network("ZImageTransformer2DModel", n_layers=2, cap_feat_dim=24, **sizes)
    network.t_embedder = type(network.t_embedder)(256, mid_size=288)  # in ComfyUI, it is no wider than the model
    x, context = randn(1, 16, 8, 8), randn(1, 8, 24)  # both are short enough to be padded
    (output,) = network([x[0, :, None]], tensor([0.25]), [context[0]]).sample
    return _next_dit(network, x, context, output.transpose(0, 1))


@_pair
def qwen_image():
    network = _network(
        "QwenImageTransformer2DModel", num_layers=2, joint_attention_dim=24, axes_dims_rope=(4, 6, 6), **_HEADS
    )
    x, t, context = randn(1, 16, 8, 8), tensor([0.5]), randn(1, 8, 24)
    output = network(_tokens(x), context, timestep=t, img_shapes=[[(1, 4, 4)]]).sample
    return Twin(network, {"x": x[:, :, None], "timestep": t, "context": context}, _image(output)[:, :, None])


def _sd3(**config):
    sizes = {"joint_attention_dim": 24, "pooled_projection_dim": 20, "caption_projection_dim": 192}
    network = _network(
        "SD3Transformer2DModel", num_layers=3, num_attention_heads=3, pos_embed_max_size=6, **sizes, **config
    )
    x, t, context, y = randn(1, 16, 8, 8), tensor([500.0]), randn(1, 8, 24), randn(1, 20)
    return Twin(network, {"x": x, "t": t, "context": context, "y": y}, network(x, context, y, t).sample)


@_pair
def sd3():
    return _sd3()


@_pair
def sd3_5_medium():
    return _sd3(qk_norm="rms_norm", dual_attention_layers=(0, 1))


def _unet(attention, **config):
    """`attention` says which levels have it."""
    kinds = ["CrossAttn" * has for has in attention]
    return _network(
        "UNet2DConditionModel",
        block_out_channels=(32, 64, 64, 64)[: len(kinds)],
        down_block_types=[f"{kind}DownBlock2D" for kind in kinds],
        up_block_types=[f"{kind}UpBlock2D" for kind in reversed(kinds)],
        cross_attention_dim=24,
        attention_head_dim=2,
        **config,
    )


def _unet_inputs():
    return {"x": randn(1, 4, 16, 16), "timesteps": tensor([500.0]), "context": randn(1, 8, 24)}


@_pair
def sd1():
    network, inputs = _unet((1, 1, 1, 0)), _unet_inputs()
    return Twin(network, inputs, network(*inputs.values()).sample)


@_pair
def sd2_unclip():
    """With one resnet a level, as distilled models have."""
    labels = {"class_embed_type": "projection", "projection_class_embeddings_input_dim": 20}
    network = _unet((1, 1, 0), layers_per_block=1, use_linear_projection=True, **labels)
    inputs, y = _unet_inputs(), randn(1, 20)
    return Twin(network, inputs | {"y": y}, network(*inputs.values(), class_labels=y).sample)


@_pair
def sdxl():
    labels = {"addition_embed_type": "text_time", "addition_time_embed_dim": 2}
    sizes = {"transformer_layers_per_block": (1, 2, 3), "projection_class_embeddings_input_dim": 20}
    network = _unet((0, 1, 1), use_linear_projection=True, **labels, **sizes)
    inputs, pooled, size = _unet_inputs(), randn(1, 8), randn(1, 6)
    output = network(*inputs.values(), added_cond_kwargs={"text_embeds": pooled, "time_ids": size}).sample
    y = torch.cat([pooled, network.add_time_proj(size[0]).view(1, -1)], 1)
    return Twin(network, inputs | {"y": y}, output)
