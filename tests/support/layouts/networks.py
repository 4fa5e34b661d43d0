"""Each key's shape in a network that is built on the meta device, where it takes no memory."""

import json
from functools import cache
from importlib import import_module
from pathlib import Path

import torch

from support.comfy import find_comfy, printed_in
from support.models import layers

# ComfyUI looks for a GPU when it is imported, unless it has been told to read its flags.
LAUNCH = "import comfy.options, runpy, sys; comfy.options.enable_args_parsing(); runpy.run_path(sys.argv.pop(1))"


@cache
def _comfy_networks():
    script = Path(__file__).with_name("in_comfy.py")
    return json.loads(printed_in(find_comfy(), "-c", LAUNCH, script, "--cpu", "--disable-api-nodes")[-1])


def from_comfy(name):
    return _comfy_networks()[name]


def _shapes(build):
    with torch.device("meta"):
        return {key: list(it.shape) for key, it in build().state_dict().items()}


@cache
def from_diffusers(name, **config):
    network = getattr(import_module("diffusers"), name)  # late, for it takes seconds and most tests have no use for it
    return _shapes(lambda: network(**config))


@cache
def from_transformers(name, **config):
    network = getattr(import_module("transformers"), name)
    return _shapes(lambda: network(network.config_class(**config)))


def without(shapes, part):
    return {key: shape for key, shape in shapes.items() if part not in key}


def with_scales(name):
    """As released. ComfyUI renames the norms' `scale` when it loads them."""
    return {key.replace("_norm.weight", "_norm.scale"): shape for key, shape in from_comfy(name).items()}


def flux():
    return with_scales("flux")


def flux_diffusers():
    return from_diffusers("FluxTransformer2DModel", guidance_embeds=True)


def sdxl_diffusers():
    return from_diffusers(
        "UNet2DConditionModel",
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )


def wan_diffusers(**config):
    return from_diffusers("WanTransformer3DModel", **config)


def _clip(width, depth):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
    shapes = from_transformers("CLIPTextModel", num_hidden_layers=depth, **sizes)
    # Released files have this prefix, which newer versions of transformers drop.
    return {"text_model." + key.removeprefix("text_model."): shape for key, shape in shapes.items()}


def clip_l():
    return _clip(768, 12)


def clip_g():
    return _clip(1280, 32)


def open_clip_g(d=1280):
    """By hand, because ComfyUI has no class with OpenCLIP's names."""
    shapes = {"token_embedding.weight": (49408, d), "positional_embedding": (77, d)} | layers(ln_final=(d,))
    for block in (f"transformer.resblocks.{index}." for index in range(32)):
        shapes |= {f"{block}attn.in_proj_weight": (3 * d, d), f"{block}attn.in_proj_bias": (3 * d,)}
        shapes |= layers(block, attn__out_proj=(d, d), mlp__c_fc=(4 * d, d), mlp__c_proj=(d, 4 * d))
        shapes |= layers(block, ln_1=(d,), ln_2=(d,))
    return shapes | {"text_projection": (d, d), "logit_scale": ()}


def t5xxl(name="T5EncoderModel", words=32128):
    sizes = {"d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
    return from_transformers(name, vocab_size=words, feed_forward_proj="gated-gelu", **sizes)


def umt5xxl():
    return without(t5xxl("UMT5EncoderModel", 256384), "embed_tokens")


def llama():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    return from_transformers("LlamaForCausalLM", vocab_size=128256, num_hidden_layers=32, **sizes)
