import re

from .table import Shapes, Spelling, same, within

_EMBEDDER = {"mlp.0": "linear_1", "mlp.2": "linear_2"}
_MLP = {"fc1": "net.0.proj", "fc2": "net.2"}
_ATTENTION = {"qkv": ("to_q", "to_k", "to_v"), "proj": "to_out.0", "ln_q": "norm_q", "ln_k": "norm_k"}
_CONTEXT_ATTENTION = {
    "qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "proj": "to_add_out",
    "ln_q": "norm_added_q",
    "ln_k": "norm_added_k",
}
_BLOCK = {
    "x_block.adaLN_modulation.1": "norm1.linear",
    **within("x_block.attn", "attn", _ATTENTION),
    **within("x_block.attn2", "attn2", _ATTENTION),
    **within("x_block.mlp", "ff", _MLP),
    "context_block.adaLN_modulation.1": "norm1_context.linear",
    **within("context_block.attn", "attn", _CONTEXT_ATTENTION),
    **within("context_block.mlp", "ff_context", _MLP),
}
_MODULES = {
    **same("context_embedder"),
    "pos_embed": "pos_embed.pos_embed",
    "x_embedder.proj": "pos_embed.proj",
    **within("t_embedder", "time_text_embed.timestep_embedder", _EMBEDDER),
    **within("y_embedder", "time_text_embed.text_embedder", _EMBEDDER),
    **within("joint_blocks.N", "transformer_blocks.N", _BLOCK),
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
}
_CONTEXT_MODULATION = re.compile(r"\w+\.([0-9]+)\.(context_block\.adaLN_modulation\.1|norm1_context\.linear)\.weight")


def spelling(shapes: Shapes) -> Spelling:
    """Build SD3's table. The last block modulates its context by only a scale and a shift, which swap places."""
    modules, swapped = dict(_MODULES), ["final_layer.adaLN_modulation.1"]
    for key, shape in shapes.items():
        if (match := _CONTEXT_MODULATION.fullmatch(key)) and len(shape) == 2 and shape[0] == 2 * shape[1]:
            native = f"joint_blocks.{match[1]}.context_block.adaLN_modulation.1"
            modules[native] = f"transformer_blocks.{match[1]}.norm1_context.linear"
            swapped.append(native)
    return Spelling(modules, tuple(swapped))
