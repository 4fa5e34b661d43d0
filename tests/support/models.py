"""Tiny random models that ComfyUI detects and samples on a CPU."""

import math

import torch

from weightloom.cli.demo.random_wan import wan_shapes


def random_tensors(shapes, seed=0, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for key, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        if not key.endswith((".weight", ".scale")):
            tensors[key] = 0.05 * noise
        else:
            tensors[key] = noise / math.sqrt(math.prod(shape[1:])) if len(shape) > 1 else 1 + 0.02 * noise
    return {key: tensor.to(dtype) for key, tensor in tensors.items()}


def layers(prefix="", bias=True, **shapes):
    """`a__b=(4, 2)` is the weight and bias of the layer `a.b`."""
    named = {prefix + name.replace("__", "."): shape for name, shape in shapes.items()}
    biases = {f"{name}.bias": shape[:1] for name, shape in named.items() if bias}
    return {f"{name}.weight": shape for name, shape in named.items()} | biases


def prefixed(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}


def wan(seed=0, depth=4, vace=0, dtype=torch.bfloat16):
    shapes = wan_shapes(depth, 128, 256)
    if vace:
        block = {key.removeprefix("blocks.0."): it for key, it in shapes.items() if key.startswith("blocks.0.")}
        shapes |= layers(vace_patch_embedding=(128, 96, 1, 2, 2), vace_blocks__0__before_proj=(128, 128))
        for index in range(vace):
            shapes |= prefixed(f"vace_blocks.{index}.", block | layers(after_proj=(128, 128)))
    return random_tensors(shapes, seed, dtype)


def flux(seed=0, double=2, single=3, dtype=torch.bfloat16):
    d, norms = 128, {"norm.query_norm.scale": (128,), "norm.key_norm.scale": (128,)}
    shapes = layers(img_in=(d, 64), txt_in=(d, 32), final_layer__linear=(64, d))
    shapes |= layers(final_layer__adaLN_modulation__1=(2 * d, d))
    for name, width in (("time_in.", 256), ("guidance_in.", 256), ("vector_in.", 16)):
        shapes |= layers(name, in_layer=(d, width), out_layer=(d, d))
    for stream in (f"double_blocks.{index}.{side}_" for index in range(double) for side in ("img", "txt")):
        shapes |= layers(stream, mod__lin=(6 * d, d), attn__qkv=(3 * d, d), attn__proj=(d, d))
        shapes |= layers(stream, mlp__0=(4 * d, d), mlp__2=(d, 4 * d)) | prefixed(stream + "attn.", norms)
    for block in (f"single_blocks.{index}." for index in range(single)):
        shapes |= layers(block, linear1=(7 * d, d), linear2=(d, 5 * d), modulation__lin=(3 * d, d))
        shapes |= prefixed(block, norms)
    return random_tensors(shapes, seed, dtype)


def pixart_diffusers(seed=0, depth=1, d=1152, dtype=torch.float16):
    """ComfyUI loads it only at the full width."""
    shapes = layers(pos_embed__proj=(d, 4, 2, 2), proj_out=(32, d), adaln_single__linear=(6 * d, d))
    shapes |= layers("caption_projection.", linear_1=(d, 4096), linear_2=(d, d)) | {"scale_shift_table": (2, d)}
    shapes |= layers("adaln_single.emb.timestep_embedder.", linear_1=(d, 256), linear_2=(d, d))
    for block in (f"transformer_blocks.{index}." for index in range(depth)):
        shapes |= layers(block, ff__net__0__proj=(4 * d, d), ff__net__2=(d, 4 * d))
        shapes[block + "scale_shift_table"] = (6, d)
        for attention in ("attn1.", "attn2."):
            shapes |= layers(block + attention, to_q=(d, d), to_k=(d, d), to_v=(d, d), to_out__0=(d, d))
    return random_tensors(shapes, seed, dtype)


def unet(seed=0, channels=4, c=320, dtype=torch.float16):
    """One level of SD 1.5. ComfyUI loads it only at the full width."""
    shapes = layers(time_embed__0=(4 * c, c), time_embed__2=(4 * c, 4 * c), out__0=(c,), out__2=(4, c, 3, 3))
    shapes |= layers(input_blocks__0__0=(c, channels, 3, 3))
    for block, width in (("input_blocks.1.0.", c), ("output_blocks.0.0.", 2 * c), ("output_blocks.1.0.", 2 * c)):
        shapes |= layers(block, in_layers__0=(width,), in_layers__2=(c, width, 3, 3), emb_layers__1=(c, 4 * c))
        shapes |= layers(block, out_layers__0=(c,), out_layers__3=(c, c, 3, 3))
        shapes |= layers(block, skip_connection=(c, width, 1, 1)) if width != c else {}
    shapes |= layers("input_blocks.1.1.", norm=(c,), proj_in=(c, c, 1, 1), proj_out=(c, c, 1, 1))
    block = "input_blocks.1.1.transformer_blocks.0."
    shapes |= layers(block, ff__net__0__proj=(8 * c, c), ff__net__2=(c, 4 * c), norm1=(c,), norm2=(c,), norm3=(c,))
    for attention, width in ((block + "attn1.", c), (block + "attn2.", 768)):
        shapes |= layers(attention, bias=False, to_q=(c, c), to_k=(c, width), to_v=(c, width))
        shapes |= layers(attention, to_out__0=(c, c))
    return random_tensors(shapes, seed, dtype)


def clip(seed=0, depth=2, d=8, words=16, dtype=torch.float16):
    """CLIP-L is depth 12, width 768 and 49408 words."""
    shapes = layers("embeddings.", bias=False, token_embedding=(words, d), position_embedding=(77, d))
    shapes |= layers(final_layer_norm=(d,))
    for block in (f"encoder.layers.{index}." for index in range(depth)):
        shapes |= layers(block, mlp__fc1=(4 * d, d), mlp__fc2=(d, 4 * d), layer_norm1=(d,), layer_norm2=(d,))
        shapes |= layers(block + "self_attn.", q_proj=(d, d), k_proj=(d, d), v_proj=(d, d), out_proj=(d, d))
    return prefixed(
        "text_model.", random_tensors(shapes, seed, dtype) | {"embeddings.position_ids": torch.arange(77)[None]}
    )


def t5(seed=0, depth=3, d=8, words=32, heads=2, dtype=torch.bfloat16):
    """T5-base is depth 12, width 768, 32128 words and 12 heads."""
    shapes = layers(bias=False, shared=(words, d), encoder__final_layer_norm=(d,))
    for block in (f"encoder.block.{index}.layer." for index in range(depth)):
        shapes |= layers(block + "0.SelfAttention.", bias=False, q=(d, d), k=(d, d), v=(d, d), o=(d, d))
        shapes |= layers(block + "1.DenseReluDense.", bias=False, wi=(4 * d, d), wo=(d, 4 * d))
        shapes |= {f"{block}0.layer_norm.weight": (d,), f"{block}1.layer_norm.weight": (d,)}
    shapes["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"] = (32, heads)
    return random_tensors(shapes, seed, dtype)


def vae(seed=0, dtype=torch.float16):
    """Enough to be told for one; it decodes nothing."""
    return random_tensors(layers(encoder__conv_in=(8, 3, 3, 3), decoder__conv_in=(8, 4, 3, 3)), seed, dtype)


def checkpoint(seed=0, channels=4, c=8):
    return (
        prefixed("model.diffusion_model.", unet(seed, channels, c))
        | prefixed("cond_stage_model.transformer.", clip(seed))
        | prefixed("first_stage_model.", vae(seed))
        | {"alphas_cumprod": torch.linspace(0.9991, 0.0047, 1000)}
    )


def loadable_checkpoint():
    """The smallest that ComfyUI opens whole: its CLIP and its VAE have their real sizes."""
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    with torch.device("meta"):
        network = AutoencoderKL(block_out_channels=[128, 256, 512, 512], layers_per_block=2, **blocks)
    return (
        prefixed("model.diffusion_model.", unet())
        | prefixed("cond_stage_model.transformer.", clip(depth=12, d=768, words=49408))
        | prefixed("first_stage_model.", random_tensors({key: it.shape for key, it in network.state_dict().items()}))
    )


def full_unet(levels, middle, seed=0, c=8):
    """Every block of a UNet, each as narrow as the next. `levels` gives the depth of attention at each resolution."""

    def resnet(prefix, skips=False):
        shapes = layers(prefix, in_layers__0=(c,), in_layers__2=(c, c, 3, 3), emb_layers__1=(c, c))
        shapes |= layers(prefix, out_layers__0=(c,), out_layers__3=(c, c, 3, 3))
        return shapes | (layers(prefix, skip_connection=(c, c, 1, 1)) if skips else {})

    def transformer(prefix, depth):
        shapes = layers(prefix, norm=(c,), proj_in=(c, c), proj_out=(c, c)) if depth else {}
        for block in (f"{prefix}transformer_blocks.{index}." for index in range(depth)):
            shapes |= layers(block, ff__net__0__proj=(c, c), ff__net__2=(c, c), norm1=(c,), norm2=(c,), norm3=(c,))
            for attention in (block + "attn1.", block + "attn2."):
                shapes |= layers(attention, bias=False, to_q=(c, c), to_k=(c, c), to_v=(c, c))
                shapes |= layers(attention, to_out__0=(c, c))
        return shapes

    shapes = layers(time_embed__0=(c, c), time_embed__2=(c, c), out__0=(c,), out__2=(4, c, 3, 3))
    shapes |= layers(input_blocks__0__0=(c, 4, 3, 3))
    shapes |= resnet("middle_block.0.") | transformer("middle_block.1.", middle) | resnet("middle_block.2.")
    for level, depth in enumerate(levels):
        down, up = 3 * level, 3 * (len(levels) - 1 - level)
        for block in (f"input_blocks.{down + step}." for step in (1, 2)):
            widens = block in ("input_blocks.4.", "input_blocks.7.")
            shapes |= resnet(block + "0.", skips=widens) | transformer(block + "1.", depth)
        for block in (f"output_blocks.{up + step}." for step in range(3)):
            shapes |= resnet(block + "0.", skips=True) | transformer(block + "1.", depth)
        if level:
            shapes |= layers(f"input_blocks.{down}.0.", op=(c, c, 3, 3))
            shapes |= layers(f"output_blocks.{up + 2}.{2 if depth else 1}.", conv=(c, c, 3, 3))
    return random_tensors(shapes, seed, torch.float16)


def sd15(seed=0, c=8):
    return full_unet((1, 1, 1, 0), 1, seed, c)


def sdxl(seed=0, c=8):
    labels = random_tensors(layers(label_emb__0__0=(c, c), label_emb__0__2=(c, c)), seed, torch.float16)
    return full_unet((0, 2, 10), 10, seed, c) | labels
