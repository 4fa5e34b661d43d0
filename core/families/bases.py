"""The published models for which people train LoRAs. With these, a LoRA's names can be read without its model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from . import BY_ID, Family, Shapes


@dataclass(frozen=True, eq=False)
class Base:
    family_id: str
    name: str
    width: int  # the number of inputs of some layer in its blocks, that no other size of the family has
    depths: Mapping[str, int]
    words: str = ""  # the segments of its layers' names that its family's tables do not spell out
    shapes: Shapes = field(default_factory=dict)  # what a table that depends on the model must see of it
    loads_diffusers_names: bool = True  # ComfyUI's LoRA loader accepts diffusers' names for this base
    lacks: str = ""  # segments in its family's tables that none of its layers have
    # False if its files differ in which layers are fused. Only a LoRA's own names then load on all of them.
    is_respelled: bool = True

    @property
    def family(self) -> Family:
        return BY_ID[self.family_id]


def _streams(double: int, single: int) -> dict[str, int]:
    return {"double_blocks": double, "single_blocks": single}


def _unet(id: str, name: str, context: int, levels: int, attending: range) -> Base:
    down = [f"down_blocks.{level}.resnets.{n}" for level in range(levels) for n in range(2)]
    up = [f"up_blocks.{level}.resnets.{n}" for level in range(levels) for n in range(3)]
    attention = [f"down_blocks.{it}.attentions" for it in attending]
    attention += [f"up_blocks.{levels - 1 - it}.attentions.2" for it in attending]
    depths = {"input_blocks": 3 * levels, "middle_block": 3, "output_blocks": 3 * levels}
    words = f"attn1 attn2 norm1 norm2 norm3 {_ATTENTION} {_FEED_FORWARD}"
    return Base(id, name, context, depths, words, dict.fromkeys((*down, *up, *attention), ()))


def _sd3(name: str, depth: int) -> Base:
    last = {f"joint_blocks.{depth - 1}.context_block.adaLN_modulation.1.weight": (2, 1)}
    return Base("sd3", name, 64 * depth, {"joint_blocks": depth}, shapes=last)


_ATTENTION, _FEED_FORWARD = "to_q to_k to_v to_out", "ff net proj"
_EMBEDDERS = "timestep_embedder linear linear_1 linear_2"
_QWEN = (
    f"{_ATTENTION} {_EMBEDDERS} attn add_q_proj add_k_proj add_v_proj to_add_out norm_q norm_k norm_added_q "
    "norm_added_k img_mod txt_mod img_mlp txt_mlp net proj"
)
_LTX = f"{_FEED_FORWARD} {_EMBEDDERS} emb"
_LTX2 = f"{_LTX} audio_attn1 audio_attn2 audio_ff audio_to_video_attn video_to_audio_attn to_gate_logits"
_PREDICT2 = (
    "self_attn cross_attn q_proj k_proj v_proj output_proj mlp layer1 layer2 adaln_modulation_self_attn "
    "adaln_modulation_cross_attn adaln_modulation_mlp"
)
_HIDREAM = (
    f"{_ATTENTION} block attn1 to_q_t to_k_t to_v_t to_out_t ff_i ff_t experts shared_experts w1 w2 w3 "
    "adaLN_modulation caption_projection linear"
)
_QWEN21 = (
    f"{_ATTENTION} {_EMBEDDERS} attn img_mlp gate_up gate_layer proj out img_in txt_in in_layer out_layer "
    "time_text_embed modulation norm_out proj_out"
)
_FLUX3 = (
    "content_mode_blocks image image_cond txt qkv q_proj k_proj v_proj attn_out mlp_in mlp_out emb_in txt_in time_in "
    "in_layer out_layer early_stream_modulations single_stream_modulations lin final_layer linear adaLN_modulation"
)
_MOSS = (
    "proj qkv q k v o ffn_up_gate ffn_down text_embedder blocks ffn_gate ffn_up video_embedder time_embedding "
    "shared_block_modulation video_head_modulation final_linear_video"
)
_FIBO2 = (
    "attention qkv out feed_forward w13 w1 w2 w3 adaLN_modulation cross_attention to_q to_kv to_out noise_refiner "
    "perceiver self_attention ffn x_embedder t_embedder mlp final_layer linear"
)
_MINIMAX_H3 = "token_refiner attn qkv_proj out_proj mlp fc1 fc2 adaln_proj linear"
_MODULATIONS = "img_mod txt_mod modulation norm1 norm1_context"  # of each block
# Convert LoRA lists the families in this order, so new ones go at the end.
BASES = (
    _unet("sd", "SD 1.5", 768, 4, range(3)),
    _unet("sd2", "SD 2", 1024, 4, range(3)),
    _unet("sdxl", "SDXL", 2048, 3, range(1, 3)),
    _sd3("SD3 Medium", 24),
    _sd3("SD3.5 Large", 38),
    Base("flux", "Flux", 3072, _streams(19, 38)),
    Base("chroma", "Chroma", 3072, _streams(19, 38), lacks=_MODULATIONS),
    Base("longcat_image", "LongCat-Image", 3072, _streams(10, 20)),
    Base("flux2", "Flux.2 klein 4B", 3072, _streams(5, 20), lacks=_MODULATIONS),
    Base("flux2", "Flux.2 klein 9B", 4096, _streams(8, 24), lacks=_MODULATIONS),
    Base("flux2", "Flux.2 dev", 6144, _streams(8, 48), lacks=_MODULATIONS),
    Base("qwen_image", "Qwen-Image", 3072, {"transformer_blocks": 60}, _QWEN),
    Base("z_image", "Z-Image", 3840, {"layers": 30}, "w1 w2 w3 mlp linear"),
    Base("lumina2", "Lumina 2", 2304, {"layers": 26}, loads_diffusers_names=False),
    Base("pixart", "PixArt", 1152, {"blocks": 28}),
    Base("auraflow", "AuraFlow", 3072, {"double_layers": 4, "single_layers": 32}),
    Base("krea2", "Krea 2", 6144, {"blocks": 28}),
    Base("hidream", "HiDream-I1", 2560, {"double_stream_blocks": 16, "single_stream_blocks": 32}, _HIDREAM),
    Base("anima", "Anima or Cosmos Predict2 2B", 2048, {"blocks": 28}, _PREDICT2),
    Base("wan", "Wan 1.3B", 1536, {"blocks": 30}, loads_diffusers_names=False),
    Base("wan", "Wan 14B", 5120, {"blocks": 40}, loads_diffusers_names=False),
    Base("wan22_5b", "Wan 2.2 5B", 3072, {"blocks": 30}, loads_diffusers_names=False),
    Base("hunyuan_video", "HunyuanVideo", 3072, _streams(20, 40), loads_diffusers_names=False),
    Base("hunyuan_video15", "HunyuanVideo 1.5", 2048, {"double_blocks": 54}, loads_diffusers_names=False),
    Base("ltxv", "LTXV 2B", 2048, {"transformer_blocks": 28}, _LTX),
    Base("ltxv", "LTXV 13B", 4096, {"transformer_blocks": 48}, _LTX),
    Base("ltx2", "LTX-2", 4096, {"transformer_blocks": 48}, _LTX2),
    Base("minimax_h3", "MiniMax H3", 5376, {"blocks": 50}, _MINIMAX_H3),
    Base("qwen_image21", "Qwen-Image 2.1", 4096, {"transformer_blocks": 32}, _QWEN21, is_respelled=False),
    Base("flux3", "Flux 3", 3072, {"txt_mode_blocks": 5, "single_blocks": 28}, _FLUX3, is_respelled=False),
    Base("moss_image", "MOSS-Image", 3072, {"layers": 42}, _MOSS, is_respelled=False),
    Base("fibo2", "Fibo 2", 3584, {"layers": 44}, _FIBO2, is_respelled=False),
)
