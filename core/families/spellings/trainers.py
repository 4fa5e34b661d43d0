"""Further names that trainers give to layers, and that the stock LoRA loader reads. No model is converted to these."""

from . import flux, flux2
from .table import Spelling, within

_LINEAR1 = "single_blocks.N.linear1"


def _only_qkv(name: str, mlp_share: int) -> Spelling:
    return Spelling(
        {_LINEAR1: (f"single_blocks.N.{name}", "single_blocks.N.mlp")}, row_shares={_LINEAR1: (3, mlp_share)}
    )


_XLABS_STREAMS = {
    "img_attn.qkv": "qkv_lora1",
    "txt_attn.qkv": "qkv_lora2",
    "img_attn.proj": "proj_lora1",
    "txt_attn.proj": "proj_lora2",
}
_XLABS = Spelling(
    {**within("double_blocks.N", "double_blocks.N", _XLABS_STREAMS), "single_blocks.N.linear2": "single_blocks.N.proj"}
)
FLUX = (flux2.SPELLING, flux.SPELLING, _only_qkv("linear1_qkv", 4), _only_qkv("qkv", 4), _XLABS)


def _with_gated_mlp(mlp_share: int) -> tuple[Spelling, ...]:
    """Flux's tables for a model with a gated MLP, whose `linear1` has more rows than Flux's names cover."""
    pieces = (*flux.SPELLING.modules[_LINEAR1], "single_transformer_blocks.N.mlp")
    shares = {_LINEAR1: (1, 1, 1, 4, mlp_share - 4)}
    whole = Spelling({**flux.SPELLING.modules, _LINEAR1: pieces}, flux.SWAPPED, shares)
    return whole, _only_qkv("linear1_qkv", mlp_share)


FLUX2 = _with_gated_mlp(6)
OVIS = (*_with_gated_mlp(8), flux2.SPELLING)
UNET = tuple(
    Spelling(within("label_emb.0", name, {"0": "linear_1", "2": "linear_2"}))
    for name in ("add_embedding", "class_embedding")
)

_TENCENT_STREAM = {"mod.lin": "mod.linear", "mlp.0": "mlp.fc1", "mlp.2": "mlp.fc2"}
_TENCENT_MLP = {"mlp.0": "mlp.fc1", "mlp.2": "mlp.fc2"}
_REFINER = "txt_in.individual_token_refiner.blocks.N"
HUNYUAN_VIDEO = (
    Spelling(
        {
            **{
                f"double_blocks.N.{side}_{native}": f"double_blocks.N.{side}_{name}"
                for side in ("img", "txt")
                for native, name in _TENCENT_STREAM.items()
            },
            "single_blocks.N.modulation.lin": "single_blocks.N.modulation.linear",
            **within(_REFINER, _REFINER, _TENCENT_MLP),
        }
    ),
)

_AURA_MLP = {"c_fc1": "linear_1", "c_fc2": "linear_2", "c_proj": "out_projection"}
_AURA_IMAGE = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0"}
_AURA_TEXT = {"q": "add_q_proj", "k": "add_k_proj", "v": "add_v_proj", "o": "to_add_out"}
_AURA_DOUBLE = {
    **{f"attn.w2{letter}": f"attn.{name}" for letter, name in _AURA_IMAGE.items()},
    **{f"attn.w1{letter}": f"attn.{name}" for letter, name in _AURA_TEXT.items()},
    **within("mlpX", "ff", _AURA_MLP),
    **within("mlpC", "ff_context", _AURA_MLP),
    "modX.1": "norm1.linear",
    "modC.1": "norm1_context.linear",
}
_AURA_SINGLE = {
    **{f"attn.w1{letter}": f"attn.{name}" for letter, name in _AURA_IMAGE.items()},
    **within("mlp", "ff", _AURA_MLP),
    "modCX.1": "norm1.linear",
}
AURAFLOW = (
    Spelling(
        {
            **within("double_layers.N", "joint_transformer_blocks.N", _AURA_DOUBLE),
            **within("single_layers.N", "single_transformer_blocks.N", _AURA_SINGLE),
            **within("t_embedder.mlp", "time_step_proj", {"0": "linear_1", "2": "linear_2"}),
            "cond_seq_linear": "context_embedder",
            "init_x_linear": "pos_embed.proj",
            "final_linear": "proj_out",
            "modF.1": "norm_out.linear",
        },
        ("modF.1",),
    ),
)


def _krea(output: str) -> Spelling:
    attention = {"wq": "to_q", "wk": "to_k", "wv": "to_v", "gate": "to_gate", "wo": output}
    block = {**within("attn", "attn", attention), **{f"mlp.{name}": f"ff.{name}" for name in ("gate", "up", "down")}}
    return Spelling(
        {
            **within("blocks.N", "transformer_blocks.N", block),
            **within("txtfusion.layerwise_blocks.N", "text_fusion.layerwise_blocks.N", block),
            **within("txtfusion.refiner_blocks.N", "text_fusion.refiner_blocks.N", block),
            **within("tmlp", "time_embed", {"0": "linear_1", "2": "linear_2"}),
            **within("txtmlp", "txt_in", {"1": "linear_1", "3": "linear_2"}),
            "first": "img_in",
            "tproj.1": "time_mod_proj",
            "txtfusion.projector": "text_fusion.projector",
            "last.linear": "final_layer.linear",
        }
    )


KREA2 = (_krea("to_out.0"), _krea("to_out"))


def _fused(stacks: str, layer: str, *pieces: str) -> tuple[Spelling, ...]:
    """Tables for a layer that only some files of a model fuse. Its LoRAs name the pieces."""
    return tuple(Spelling(within(f"{stack}.N", f"{stack}.N", {layer: pieces})) for stack in stacks.split())


QWEN_IMAGE21 = _fused("transformer_blocks", "img_mlp.gate_up", "img_mlp.gate_layer", "img_mlp.proj")
MOSS_IMAGE = _fused("layers", "proj.qkv", "proj.q", "proj.k", "proj.v")
_FLUX3_STACKS = "single_blocks txt_mode_blocks content_mode_blocks.image content_mode_blocks.image_cond"
FLUX3 = _fused(_FLUX3_STACKS, "qkv", "q_proj", "k_proj", "v_proj")
