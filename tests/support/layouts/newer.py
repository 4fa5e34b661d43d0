"""Small models of the families that came after ComfyUI 0.33, whose classes are not at hand. Each gives its shapes."""

from support.layouts.networks import from_diffusers
from support.models import layers, prefixed

D = 32


def _square(prefix, names):
    return {f"{prefix}{name}.weight": (D, D) for name in names.split()}


def _norms(prefix, names):
    return {f"{prefix}{name}.weight": (D,) for name in names.split()}


def _stack(name, depth, block):
    return {f"{name}.{index}.{key}": shape for index in range(depth) for key, shape in block.items()}


def _fused(shapes, pieces, whole):
    """The same model with these layers joined row after row."""
    result = {key: shape for key, shape in shapes.items() if not any(f".{piece}." in key for piece in pieces)}
    for key, (rows, columns) in ((key, shape) for key, shape in shapes.items() if f".{pieces[0]}." in key):
        result[key.replace(f".{pieces[0]}.", f".{whole}.")] = (len(pieces) * rows, columns)
    return result


def qwen_image21():
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "context_in_dim": D, "axes_dims_rope": (4, 6, 6)}
    return from_diffusers("QwenImage21Transformer2DModel", num_layers=3, **sizes)


def flux3():
    block = _square("", "q_proj k_proj v_proj attn_out mlp_in mlp_out") | _norms("norm.", "query_norm key_norm")
    shapes = _square("", "emb_in.image txt_in single_stream_modulations.txt.lin final_layer.image.linear")
    for stack in ("content_mode_blocks.image", "content_mode_blocks.image_cond", "txt_mode_blocks", "single_blocks"):
        shapes |= _stack(stack, 3, block)
    return shapes


def moss_image():
    block = _square("proj.", "q k v o ffn_up_gate ffn_down") | _norms("", "norm1 norm2 q_norm k_norm")
    text = _stack("text_embedder.blocks", 2, _square("", "qkv proj ffn_gate ffn_up ffn_down"))
    return _square("", "video_embedder shared_block_modulation") | text | _stack("layers", 3, block)


# The layers that some files fuse, in the order of their rows.
FUSED = {
    qwen_image21: (("img_mlp.gate_layer", "img_mlp.proj"), "img_mlp.gate_up"),
    flux3: (("q_proj", "k_proj", "v_proj"), "qkv"),
    moss_image: (("proj.q", "proj.k", "proj.v"), "proj.qkv"),
}


def fused(build):
    return _fused(build(), *FUSED[build])


def _like_z_image():
    return _square("", "attention.qkv attention.out feed_forward.w2") | _norms("", "attention.k_norm ffn_norm1")


def fibo2():
    shapes = _stack("layers", 3, _like_z_image()) | _stack("noise_refiner", 2, _like_z_image())
    shapes |= _square("layers.1.cross_attention.", "to_q to_kv to_out") | {"layers.1.cross_attn_gate": (1,)}
    shapes |= _stack("perceiver.layers", 2, _square("", "self_attention.to_q ffn.w2"))
    return shapes | _square("", "x_embedder") | {"perceiver.latent_queries": (8, D)}


def ming_image():
    shapes = _stack("layers", 3, _like_z_image()) | _stack("noise_refiner", 2, _like_z_image())
    return shapes | layers(cap_embedder__1=(3840, D))


def sensenova():
    block = {}
    for twin in ("", "_mot_gen"):
        block |= _square("self_attn.", f"q_proj{twin} k_proj{twin} v_proj{twin} o_proj{twin}")
        block |= _square(f"mlp{twin}.", "gate_proj up_proj down_proj")
        block |= _norms("", f"self_attn.q_norm{twin} input_layernorm{twin}")
    model = _stack("layers", 3, block) | {"embed_tokens.weight": (151936, 4096)}
    return prefixed("language_model.model.", model) | _square("fm_modules.timestep_embedder.mlp.", "0 2")


def _yue2_layers():
    return _stack("model.layers", 3, _square("", "self_attn.qkv_proj self_attn.o_proj mlp.gate_up_proj mlp.down_proj"))


def yue2():
    return _yue2_layers() | _square("", "vae2llm llm2vae time_embedder.mlp.0")


def trellis2():
    block = _square("", "self_attn.to_qkv cross_attn.to_kv mlp.mlp.0") | _norms("", "norm2") | {"modulation": (6 * D,)}
    stage = _stack("blocks", 3, block) | _square("", "t_embedder.mlp.0 input_layer")
    return prefixed("img2shape.", stage) | prefixed("structure_model.", stage)


def yue2_encoder():
    return _yue2_layers() | {"model.embed_tokens.weight": (184704, 2048), "yue2_tokenizer_json": (9,)}


def ming_encoder():
    block = _square("", "attention.query_key_value attention.dense mlp.gate.proj mlp.image_gate.proj")
    return _stack("thinker.layers", 3, block) | {"thinker.embed_tokens.weight": (157184, 2048), "tokenizer_json": (9,)}


def qwen_image21_vae():
    return layers(decoder__conv1=(D, 64, 1, 3, 3), encoder__conv1=(D, 4, 1, 3, 3))


def yue2_vae():
    """It has a sixth stage where Stable Audio's has its last activation."""
    return {f"decoder.layers.{stage}.layers.0.beta": (D,) for stage in range(1, 7)}


def trellis2_vae():
    return _square("shape_dec.blocks.1.16.", "to_subdiv")
