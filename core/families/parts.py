"""What each family's blocks are made of. A model that has a family's marks but other parts is not of that family."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from .family import Family

# A trainer may leave a few layers of its own behind: this many, or this share of the layers in blocks.
_STRAY_COUNT = 3
_STRAY_SHARE = 0.03
_WRAPPERS = frozenset({"N", "model", "transformer", "language_model", "module", "_orig_mod"})
# A number with nothing after it is a position in a small sequence, as in `time_embed.2`, unless it counts blocks.
_IN_A_BLOCK = re.compile(r"\.N\.(?!N(\.|$))|blocks\.N$")


@dataclass(frozen=True)
class _Parts:
    """The segments of keys that a family's blocks may have, separated by spaces."""

    within: str  # segments, mostly stacks, whose children are checked in turn
    modules: str  # segments that are accepted with everything under them


_NORMS = "norm norm1 norm2 norm3"
_FLUX = _Parts(
    "double_blocks single_blocks",
    "img_attn img_mlp img_mod txt_attn txt_mlp txt_mod linear1 linear2 modulation norm",
)
_JOINT = _Parts(
    "transformer_blocks single_transformer_blocks", "attn ff ff_context norm norm1 norm1_context proj_mlp proj_out"
)
_SANDWICH = "attention attention_norm1 attention_norm2 feed_forward ffn_norm1 ffn_norm2"
_LUMINA = _Parts("layers noise_refiner context_refiner siglip_refiner", f"{_SANDWICH} adaLN_modulation")
_OMNIGEN = _Parts("layers noise_refiner context_refiner", "attn feed_forward ffn_norm1 ffn_norm2 norm1 norm2")
_CROSS = _Parts("transformer_blocks", "attn1 attn2 ff")
_DECODER = "input_layernorm post_attention_layernorm self_attn mlp"
_TENCENT = " ".join(f"{side}_attn_{name}" for side in ("img", "txt") for name in ("qkv", "proj", "q_norm", "k_norm"))
_AUTOENCODER = _Parts(
    "encoder decoder up down up_blocks down_blocks mid_block block resnets norm1 norm2",
    "conv conv1 conv2 nin_shortcut conv_shortcut attn attentions upsample downsample upsamplers downsamplers "
    "time_stack time_mixer spatial_res_block temporal_res_block",
)

_LLAMA = (
    "input_layernorm post_attention_layernorm q_proj k_proj v_proj o_proj qkv_proj rotary_emb "
    "gate_proj up_proj down_proj gate_up_proj"
)
_GEMMA = f"{_LLAMA} pre_feedforward_layernorm post_feedforward_layernorm"
_QWEN3 = f"{_LLAMA} q_norm k_norm"
_LTX2_TEXT = "video_embeddings_connector audio_embeddings_connector"
_TOWERS = f"vision_model vision_tower audio_model audio_tower {_LTX2_TEXT}"


def _language_model(modules: str, within: str = "") -> _Parts:
    """Relatives differ inside their attention and their MLP, such as by having experts."""
    return _Parts(f"layers self_attn mlp {within}", modules)


# By the ids of the families. A variant has its parents' parts too. A family with no entry is told by its marks alone.
_BY_IDS = {
    "sd": _Parts(
        "input_blocks middle_block output_blocks",
        "conv emb_layers in_layers out_layers norm op proj_in proj_out skip_connection transformer_blocks",
    ),
    "svd": _Parts("", "time_mixer time_pos_embed time_stack"),
    "sd.diffusers sdxl.diffusers": _Parts(
        "down_blocks mid_block up_blocks attentions resnets transformer_blocks conv1 conv2",
        f"{_NORMS} attn1 attn2 ff conv_shortcut time_emb_proj proj_in proj_out downsamplers upsamplers",
    ),
    "cascade_b cascade_c": _Parts(
        "down_blocks up_blocks",
        "attention channelwise depthwise kv_mapper mapper mapper_crp mapper_sca down_downscalers up_upscalers",
    ),
    "flux flux2 hunyuan3d2": _FLUX,
    "chroma": _Parts(_FLUX.within, f"{_FLUX.modules} distilled_guidance_layer"),
    "chroma_radiance": _Parts("", "nerf_blocks"),
    "flux.diffusers flux2.diffusers longcat_image.diffusers": _JOINT,
    "chroma.diffusers": _Parts(_JOINT.within, f"{_JOINT.modules} distilled_guidance_layer"),
    "flux3": _Parts(
        "content_mode_blocks image image_cond txt_mode_blocks single_blocks",
        "qkv q_proj k_proj v_proj attn_out mlp_in mlp_out norm",
    ),
    "lumina2 z_image.diffusers ming_image.diffusers": _LUMINA,
    "z_image_pixels": _Parts("", "dec_net"),
    "lumina2.diffusers": _OMNIGEN,
    "omnigen2": _Parts(f"{_OMNIGEN.within} ref_image_refiner", _OMNIGEN.modules),
    "boogu": _Parts(
        f"{_OMNIGEN.within} ref_image_refiner single_stream_layers", f"{_OMNIGEN.modules} double_stream_layers"
    ),
    "fibo2": _Parts(
        "layers noise_refiner",
        f"{_LUMINA.modules} cross_attention cross_attn_norm1 cross_attn_norm2 perceiver",
    ),
    "sd3": _Parts("joint_blocks", "context_block x_block context_processor"),
    "sd3.diffusers": _Parts("transformer_blocks", "attn attn2 ff ff_context norm1 norm1_context"),
    "pixart": _Parts("blocks attn cross_attn mlp", "qkv proj q_linear kv_linear fc1 fc2 q_norm k_norm sr norm"),
    "pixart.diffusers ltxv ltxv.diffusers": _CROSS,
    "qwen_image": _Parts("transformer_blocks img_mlp", "attn img_mod txt_mod txt_mlp net"),
    "lens": _Parts("", "w1 w2 w3 img_norm1 img_norm2 txt_norm1 txt_norm2"),
    "qwen_image21": _Parts("transformer_blocks img_mlp", "attn gate_up gate_layer proj out"),
    "pixel_dit": _Parts("core net net_ema", "patch_blocks pixel_blocks lq_proj"),
    "auraflow": _Parts("double_layers single_layers", "attn mlp mlpC mlpX modC modX modCX"),
    "hidream": _Parts("double_stream_blocks single_stream_blocks", "block caption_projection"),
    "hidream_o1": _Parts("layers", f"{_DECODER} visual"),
    "sensenova": _Parts(
        "layers", f"{_DECODER} mlp_mot_gen input_layernorm_mot_gen post_attention_layernorm_mot_gen fm_modules"
    ),
    "joyimage": _Parts("double_blocks", "attn img_mlp img_mod txt_mlp txt_mod"),
    "ideogram4": _Parts("layers", f"{_SANDWICH} adaln_modulation"),
    "krea2": _Parts("blocks", "attn mlp mod prenorm postnorm txtfusion"),
    "ernie_image": _Parts("layers", "adaLN_mlp_ln adaLN_sa_ln mlp self_attention"),
    "moss_image": _Parts("layers", "norm1 norm2 q_norm k_norm proj text_embedder"),
    "wan": _Parts("blocks", "self_attn cross_attn ffn norm3 audio_cross_attn_wrapper control_adapter"),
    "wan_vace": _Parts("vace_blocks", "before_proj after_proj"),
    "wan_s2v": _Parts("", "audio_injector"),
    "wan_animate": _Parts("", "face_adapter motion_encoder"),
    "wan_dancer": _Parts("", "music_encoder music_injector"),
    "wan.diffusers": _Parts("blocks", "attn1 attn2 ffn norm2 condition_embedder"),
    "wan_vace.diffusers": _Parts("vace_blocks", "proj_in proj_out"),
    "hunyuan_video": _Parts(_FLUX.within, f"{_FLUX.modules} {_TENCENT} q_norm k_norm txt_in"),
    "hunyuan_video.diffusers hunyuan_video15.diffusers": _Parts(_JOINT.within, f"{_JOINT.modules} context_embedder"),
    "hunyuan_dit hunyuan3d21": _Parts(
        "blocks", f"{_NORMS} attn1 attn2 mlp moe default_modulation skip_linear skip_norm"
    ),
    "ltx2": _Parts("", f"audio_attn1 audio_attn2 audio_ff audio_to_video_attn video_to_audio_attn {_LTX2_TEXT}"),
    "cosmos_predict2": _Parts(
        "blocks",
        "self_attn cross_attn mlp adaln_modulation_self_attn adaln_modulation_cross_attn adaln_modulation_mlp "
        "t_embedder",
    ),
    "anima": _Parts("", "llm_adapter"),
    "cosmos1": _Parts("", "blocks t_embedder"),
    "minimax_h3": _Parts("blocks", "adaln_proj attn mlp norm1 norm2 token_refiner"),
    "kandinsky5": _Parts(
        "text_transformer_blocks visual_transformer_blocks",
        "self_attention cross_attention feed_forward text_modulation visual_modulation",
    ),
    "mochi": _Parts("blocks", "attn mlp_x mlp_y mod_x mod_y"),
    "cogvideox": _Parts("blocks", "q k v attn_out ff_proj ff_out norm1 norm2 norm_q norm_k"),
    "seedvr2": _Parts("blocks", "ada attn mlp"),
    "stable_audio": _Parts("layers", "self_attn cross_attn ff pre_norm cross_attend_norm ff_norm conditioner"),
    "stable_audio3": _Parts("", "to_local_embed"),
    "ace_step": _Parts("transformer_blocks", "attn cross_attn ff lyric_encoder"),
    "ace_step15": _Parts("", "encoder decoder tokenizer detokenizer"),
    "minimax_music3": _Parts("diffusion_transformer layers", "self_attn ff pre_norm ff_norm"),
    "yue2": _Parts("layers", _DECODER),
    "triposplat": _Parts(
        "blocks noise_refiner context_refiner", f"{_NORMS} attn mlp repo_layers noise_repo_layers context_repo_layers"
    ),
    "trellis2": _Parts("img2shape img2shape_512 shape2txt structure_model blocks", "self_attn cross_attn mlp norm2"),
    "rt_detr": _Parts("", "backbone encoder decoder"),
    "sam3": _Parts("", "detector tracker"),
    "depth_anything3": _Parts("", "backbone cam_enc head"),
    "llama llama3_8b mistral3_24b ministral3_3b": _language_model(f"{_LLAMA} vision_model vision_tower"),
    "gemma2_2b": _language_model(_GEMMA),
    "t5gemma": _language_model(f"{_GEMMA} pre_self_attn_layernorm post_self_attn_layernorm decoder", within="encoder"),
    "gemma3": _language_model(f"{_GEMMA} q_norm k_norm {_TOWERS}"),
    "gemma4": _language_model(
        f"{_GEMMA} q_norm k_norm per_layer_input_gate per_layer_projection post_per_layer_input_norm {_TOWERS}"
    ),
    "gpt_oss": _language_model(f"{_LLAMA} experts router"),
    "qwen25_3b qwen25_7b": _language_model(f"{_LLAMA} visual"),
    "qwen3_06b qwen3_2b qwen3_4b qwen3_8b ace_qwen3_06b ace_qwen3_2b ace_qwen3_4b yue2_encoder": _language_model(
        _QWEN3
    ),
    "qwen3vl_4b qwen3vl_8b qwen3vl_32b": _language_model(
        f"{_QWEN3} attn norm1 norm2 linear_fc1 linear_fc2 deepstack_merger_list", within="visual blocks"
    ),
    "qwen35": _language_model(f"{_QWEN3} linear_attn visual mtp"),
    # These VAEs are told by the shape of one layer, which many others share.
    "sd_vae flux_vae flux2_vae hunyuan_image_vae": _AUTOENCODER,
    "hunyuan_image_refiner_vae hunyuan_video_vae hunyuan_video15_vae": _AUTOENCODER,
}
PARTS = {id: parts for ids, parts in _BY_IDS.items() for id in ids.split()}


def layers_in_blocks(keys: Iterable[str]) -> Counter[str]:
    """How many blocks have each layer, with `N` for its numbers. Scales and biases count with their weight."""
    layers = {key.partition(".weight.")[0] if ".weight." in key else key.rpartition(".")[0] for key in keys}
    names = Counter(".".join("N" if it.isdecimal() else it for it in layer.split(".")) for layer in layers)
    return Counter({name: count for name, count in names.items() if _IN_A_BLOCK.search(name)})


def accounts_for(family: Family, layers: Counter[str]) -> bool:
    """True if the family knows nearly all of these layers. What a model lacks does not count, so a piece passes."""
    entries = [PARTS[id] for id in (family.id, *family.variant_of) if id in PARTS]
    within = _WRAPPERS.union(*(it.within.split() for it in entries))
    modules = {module for it in entries for module in it.modules.split()}

    def is_stray(layer: str) -> bool:
        first = next((segment for segment in layer.split(".") if segment not in within), None)
        return first is not None and first not in modules

    strays = sum(count for layer, count in layers.items() if is_stray(layer))
    return not entries or strays <= max(_STRAY_COUNT, _STRAY_SHARE * layers.total())
