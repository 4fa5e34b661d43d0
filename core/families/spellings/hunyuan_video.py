from .flux import EMBEDDER, ROW_SHARES, SWAPPED, TRUNK
from .table import Spelling, qkv, same, within

_REFINER_BLOCK = {
    **same("norm1", "norm2"),
    "self_attn.qkv": qkv("attn"),
    "self_attn.proj": "attn.to_out.0",
    "mlp.0": "ff.net.0.proj",
    "mlp.2": "ff.net.2",
    "adaLN_modulation.1": "norm_out.linear",
}
_TEXT_INPUT = {
    "input_embedder": "proj_in",
    **within("t_embedder", "time_text_embed.timestep_embedder", EMBEDDER),
    **within("c_embedder", "time_text_embed.text_embedder", EMBEDDER),
    **within("individual_token_refiner.blocks.N", "token_refiner.refiner_blocks.N", _REFINER_BLOCK),
}
_VERSION_1 = {**TRUNK, **within("txt_in", "context_embedder", _TEXT_INPUT)}
_VERSION_1_5 = {
    **_VERSION_1,
    **within("time_in", "time_embed.timestep_embedder", EMBEDDER),
    **within(
        "byt5_in", "context_embedder_2", {"layernorm": "norm", "fc1": "linear_1", "fc2": "linear_2", "fc3": "linear_3"}
    ),
    **within("vision_in.proj", "image_embedder", {"0": "norm_in", "1": "linear_1", "3": "linear_2", "4": "norm_out"}),
    "cond_type_embedding": "cond_type_embed",
}
SPELLING = Spelling(_VERSION_1, SWAPPED, ROW_SHARES)
SPELLING_1_5 = Spelling(_VERSION_1_5, SWAPPED, ROW_SHARES)

# Tencent's own names, which ComfyUI changes as it loads a file.
FROM_TENCENT = {
    "_mod.linear.": "_mod.lin.",
    ".modulation.linear.": ".modulation.lin.",
    "_attn_qkv.": "_attn.qkv.",
    "_attn_proj.": "_attn.proj.",
    **{
        f"{before}{letter}_norm.": f"{after}norm.{name}_norm."
        for before, after in (("_attn_", "_attn."), (".", "."))
        for letter, name in (("q", "query"), ("k", "key"))
    },
    **{
        f"{embedder}.{old}.": f"{embedder}.{new}."
        for embedder, olds in (
            ("_in", "mlp.0 mlp.2"),
            ("t_embedder", "mlp.0 mlp.2"),
            ("c_embedder", "linear_1 linear_2"),
        )
        for old, new in zip(olds.split(), ("in_layer", "out_layer"), strict=True)
    },
    "mlp.fc1.": "mlp.0.",
    "mlp.fc2.": "mlp.2.",
}
