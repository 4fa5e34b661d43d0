"""A file for each text encoder that ComfyUI loads, at its real size and without data. Runs in ComfyUI's Python."""

import base64
import importlib
import io
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import comfy.ops
import sentencepiece
import torch
from comfy.ldm.minimax_music.prompt import SPECIAL_TOKEN_IDS

from weightloom.host.comfy.versions import without_dynamic_vram

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Case:
    host_kind: str | None  # the member of `TEModel`; None for a file that the host takes only by its `type`
    maker: str | None  # a class in `comfy`
    uses: str  # `TYPE` alone, or `TYPE+case+case` with the other files of the same loader
    tokenizer: str | None = None  # the key of the blob
    respell: Callable[[Tensors], Tensors] = dict  # from the network's names to the file's
    arguments: dict = field(default_factory=dict)
    lacks: tuple[str, ...] = ()  # what the host misses in a sound file

    @property
    def loads(self) -> list[tuple[str, tuple[str, ...]]]:
        """Each name of a `CLIPType`, with the cases that are loaded beside this one."""
        return [(clip_type, tuple(others)) for clip_type, *others in (use.split("+") for use in self.uses.split())]

    @property
    def clip_types(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(clip_type for clip_type, _ in self.loads))

    @without_dynamic_vram()  # where layers have no weights to take shapes from
    def build(self) -> Tensors:
        if self.maker is None:
            return self.respell({})
        module, name = self.maker.rsplit(".", 1)
        maker = getattr(importlib.import_module(f"comfy.{module}"), name)
        with torch.device("meta"):
            model = maker(device="meta", dtype=torch.bfloat16, **self.arguments)
        tensors = self.respell(_tensors(getattr(model, "transformer", model)))
        if self.tokenizer:
            tensors[self.tokenizer] = torch.frombuffer(bytearray(_TOKENIZERS[self.tokenizer]()), dtype=torch.uint8)
        return tensors


def _blank(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def _tensors(network: torch.nn.Module) -> Tensors:
    shapes = {key: tensor.shape for key, tensor in network.named_parameters(remove_duplicate=False)}
    for name, layer in network.named_modules():
        if hasattr(layer, "_orig_shape"):  # a mixed-precision layer has no weight until it is loaded
            shapes[f"{name}.weight"] = layer._orig_shape
    shapes |= {key: tensor.shape for key, tensor in network.state_dict().items()}
    return {key: _blank(*shape) for key, shape in shapes.items()}


@cache
def _sentencepiece() -> bytes:
    model, lines = io.BytesIO(), iter(["a quick brown fox jumps over the lazy dog"])
    options = {"model_type": "char", "vocab_size": 30, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, **options)
    return model.getvalue()


def _tekken() -> bytes:
    special = [{"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>"])]
    vocab = [{"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)]
    config = {"default_num_special_tokens": 3, "default_vocab_size": 259, "pattern": r"\S+|\s+"}
    return json.dumps({"config": config, "vocab": vocab, "special_tokens": special}).encode()


def _tokenizer_json() -> bytes:
    words = {"<unk>": 0, **SPECIAL_TOKEN_IDS}  # MiniMax Music 3 checks these numbers; the others take any
    model = {"type": "WordLevel", "vocab": words, "unk_token": "<unk>"}
    return json.dumps({"version": "1.0", "model": model}).encode()


_TOKENIZERS = {"spiece_model": _sentencepiece, "tekken_model": _tekken, "tokenizer_json": _tokenizer_json}


def _edited(*renames: tuple[str, str], drop: str = "^$", add: dict | None = None) -> Callable[[Tensors], Tensors]:
    def rename(key: str) -> str:
        for pattern, replacement in renames:
            key = re.sub(pattern, replacement, key)
        return key

    def edit(tensors: Tensors) -> Tensors:
        kept = {rename(key): tensor for key, tensor in tensors.items() if not re.search(drop, key)}
        return kept | {key: _blank(*shape) for key, shape in (add or {}).items()}

    return edit


def _open_clip(tensors: Tensors) -> Tensors:
    """Its q, k and v are one matrix, which the host splits."""
    named = _edited(
        (r"^text_model\.encoder\.layers", "transformer.resblocks"),
        (r"^text_model\.embeddings\.position_embedding\.weight", "positional_embedding"),
        (r"^text_model\.embeddings\.", ""),
        (r"^text_model\.final_layer_norm", "ln_final"),
        (r"^text_projection\.weight", "text_projection"),
        *(("layer_norm", "ln_"), ("self_attn", "attn"), ("fc1", "c_fc"), ("fc2", "c_proj"), (r"q_proj\.", "in_proj_")),
        drop=r"\.[kv]_proj\.",
    )(tensors)
    return {key: _blank(3 * len(it), *it.shape[1:]) if "in_proj" in key else it for key, it in named.items()}


def _projection(hidden: int, **outputs: int) -> dict[str, tuple[int, ...]]:
    """LTX-2 projects the outputs of the embedding and all 48 layers at once."""
    names = {f"text_embedding_projection.{name}": rows for name, rows in outputs.items()}
    biases = {f"{name}.bias": (rows,) for name, rows in names.items()} if len(names) > 1 else {}
    return {f"{name}.weight": (rows, hidden * 49) for name, rows in names.items()} | biases


_HEAD = (r"^model\.lm_head\.", "lm_head.")
_LLM = _edited(_HEAD)
_VL = _edited(_HEAD, (r"^model\.", "model.language_model."), (r"^visual\.", "model.visual."))
_VL_FLAT = _edited(_HEAD, (r"^visual\.", "model.visual."))  # FLUX2 takes only this spelling
_LTX2 = _projection(3840, aggregate_embed=3840)
_LTX23 = _projection(3840, video_aggregate_embed=4096, audio_aggregate_embed=2048)
_SPIECE, _TEKKEN, _JSON = _TOKENIZERS
_TE = "text_encoders."
_ANY = "STABLE_DIFFUSION"  # the loader's default, for an encoder whose class does not depend on the type
_MUSIC, _MERGED = _TE + "minimax_music.MiniMaxMusic3TEModel", ("qkv", "mlp")


def _qwen(kind: str, maker: str, uses: str, respell: Callable[[Tensors], Tensors] = _VL) -> Case:
    return Case(kind, _TE + maker, uses, respell=respell, arguments={"model_type": kind.lower()})


def _gemma4(kind: str, uses: str, respell: Callable[[Tensors], Tensors] = dict) -> Case:
    arguments = {"config_dict": {}, "operations": comfy.ops.manual_cast}
    return Case(f"GEMMA_4_{kind}", f"{_TE}gemma4.Gemma4_{kind}", uses, _JSON, respell, arguments)


# fmt: off
CASES: dict[str, Case] = {
    "clip_l": Case("CLIP_L", "sd1_clip.SDClipModel",
                   "STABLE_DIFFUSION SD3 HIDREAM STABLE_DIFFUSION+clip_g SD3+clip_g FLUX+t5xxl "
                   "HUNYUAN_VIDEO+llava_llama3 KANDINSKY5+qwen25_7b KANDINSKY5_IMAGE+qwen25_7b"),
    "clip_l_unprojected": Case("CLIP_L", "sd1_clip.SDClipModel", "STABLE_DIFFUSION FLUX+t5xxl",
                               respell=_edited(drop="^text_projection"), lacks=("text_projection.weight",)),
    "long_clip_l": Case("CLIP_L", "sd1_clip.SDClipModel", "STABLE_DIFFUSION FLUX+t5xxl",
                        respell=_edited(add={"text_model.embeddings.position_embedding.weight": (248, 768)})),
    "clip_h": Case("CLIP_H", _TE + "sd2_clip.SD2ClipHModel", _ANY),
    "clip_h_open_clip": Case("CLIP_H", _TE + "sd2_clip.SD2ClipHModel", _ANY, respell=_open_clip),
    "clip_g": Case("CLIP_G", "sdxl_clip.SDXLClipG",
                   "STABLE_DIFFUSION STABLE_CASCADE SD3 HIDREAM STABLE_DIFFUSION+clip_l SD3+clip_l+t5xxl"),
    "t5xxl": Case("T5_XXL", _TE + "sd3_clip.T5XXLModel",
                  "SD3 MOCHI LTXV PIXART CHROMA HIDREAM COGVIDEOX FLUX+clip_l SD3+clip_l SD3+clip_l+clip_g "
                  "HIDREAM+llama3_8b HIDREAM+clip_l+clip_g+llama3_8b",
                  respell=_edited(add={"encoder.embed_tokens.weight": (32128, 4096)})),
    "umt5xxl": Case("T5_XXL", _TE + "wan.UMT5XXlModel", "WAN", _SPIECE),
    "t5xxl_old": Case("T5_XXL_OLD", _TE + "cosmos.T5XXLModel", "COSMOS"),
    "pile_t5xl": Case("T5_XL", _TE + "aura_t5.PT5XlModel", _ANY),
    "mt5xl": Case("T5_XL", _TE + "hydit.MT5XLModel", "", _SPIECE),
    "hydit_bert": Case(None, _TE + "hydit.HyditBertModel", ""),
    "t5_base": Case("T5_BASE", _TE + "sa_t5.T5BaseModel", "STABLE_AUDIO"),
    "umt5_base": Case("T5_BASE", _TE + "ace.UMT5BaseModel", "ACE", _SPIECE),
    "byt5_small": Case("BYT5_SMALL_GLYPH", _TE + "hunyuan_image.ByT5SmallModel",
                       "HUNYUAN_IMAGE+qwen25_7b HUNYUAN_VIDEO_15+qwen25_7b"),
    "t5gemma": Case("T5_GEMMA", _TE + "sa3.T5GemmaSDClipModel", "STABLE_AUDIO", _SPIECE),
    "jina_clip2": Case("JINA_CLIP_2", _TE + "jina_clip_2.JinaClip2TextModel", "NEWBIE+gemma3_4b", _SPIECE),
    "llama3_8b": Case("LLAMA3_8", _TE + "hunyuan_video.LLAMAModel", "HIDREAM HIDREAM+t5xxl HIDREAM+clip_l+clip_g+t5xxl",
                      arguments={"model_options": {"vocab_size": 128256}}),
    "llava_llama3": Case("LLAMA3_8", _TE + "hunyuan_video.LLAMAModel", "HUNYUAN_VIDEO+clip_l"),
    "gemma2_2b": Case("GEMMA_2_2B", _TE + "lumina2.Gemma2_2BModel", "LUMINA2 PIXELDIT", _SPIECE),
    "gemma3_4b": Case("GEMMA_3_4B", _TE + "lumina2.Gemma3_4BModel", "LUMINA2 NEWBIE+jina_clip2", _SPIECE),
    "gemma3_4b_vision": Case("GEMMA_3_4B_VISION", _TE + "lumina2.Gemma3_4B_Vision_Model", "LUMINA2 NEWBIE+jina_clip2",
                             _SPIECE),
    "gemma3_12b": Case("GEMMA_3_12B", _TE + "lt.Gemma3_12BModel", "LTXV LTXV+ltx2_projection LTXV+ltx23_projection",
                       _SPIECE),
    "ltx2_projection": Case(None, None, "LTXV+gemma3_12b", respell=_edited(add=_LTX2)),
    "ltx23_projection": Case(None, None, "LTXV+gemma3_12b", respell=_edited(add=_LTX23)),
    "gemma4_e2b": _gemma4("E2B", _ANY),
    "gemma4_e4b": _gemma4("E4B", _ANY),
    "gemma4_12b": _gemma4("12B", _ANY + " LTXV+ltx23_projection"),
    "gemma4_12b_ltx": _gemma4("12B", "LTXV", _edited(add=_LTX23)),
    "gemma4_31b": _gemma4("31B", _ANY),
    "mistral3_24b": Case("MISTRAL3_24B", _TE + "flux.Mistral3_24BModel", "FLUX2", _TEKKEN),
    "mistral3_pruned": Case("MISTRAL3_24B_PRUNED_FLUX2", _TE + "flux.Mistral3_24BModel", "FLUX2", _TEKKEN,
                            arguments={"model_options": {"num_layers": 30}}),
    "ministral3_3b": Case("MINISTRAL_3_3B", _TE + "ernie.Ministral3_3BModel", "FLUX2", _TEKKEN),
    "gpt_oss_20b": Case("GPT_OSS_20B", _TE + "gpt_oss.LensGptOssClipModel", "LENS", _JSON),
    "qwen25_3b": Case("QWEN25_3B", _TE + "omnigen2.Qwen25_3BModel", "OMNIGEN2"),
    "qwen25_7b": Case("QWEN25_7B", _TE + "qwen_image.Qwen25_7BVLIModel",
                      "QWEN_IMAGE HUNYUAN_IMAGE LONGCAT_IMAGE HUNYUAN_IMAGE+byt5_small HUNYUAN_VIDEO_15+byt5_small "
                      "KANDINSKY5+clip_l KANDINSKY5_IMAGE+clip_l",
                      respell=_edited(_HEAD, add={"lm_head.weight": (152064, 3584)})),
    "qwen3_06b": Case("QWEN3_06B", _TE + "anima.Qwen3_06BModel", _ANY),
    "qwen3_06b_ace15": Case("QWEN3_06B", _TE + "ace15.Qwen3_06BModel", "ACE+qwen3_2b_ace15 ACE+qwen3_4b_ace15"),
    "qwen3_2b": Case("QWEN3_2B", _TE + "ovis.Ovis25_2BModel", "OVIS"),
    "qwen3_2b_ace15": Case("QWEN3_2B", _TE + "ace15.Qwen3_2B_ACE15", "ACE+qwen3_06b_ace15"),
    "qwen3_4b": Case("QWEN3_4B", _TE + "z_image.Qwen3_4BModel", "LUMINA2 FLUX2"),
    "qwen3_4b_ace15": Case("QWEN3_4B", _TE + "ace15.Qwen3_4B_ACE15", "ACE+qwen3_06b_ace15"),
    "qwen3_8b": Case("QWEN3_8B", _TE + "flux.Qwen3_8BModel", "FLUX2 IDEOGRAM4", respell=_LLM),
    "qwen3vl_4b": _qwen("QWEN3VL_4B", "qwen3vl.Qwen3VLClipModel", _ANY + " KREA2 MAGE"),
    "qwen3vl_4b_flat": _qwen("QWEN3VL_4B", "qwen3vl.Qwen3VLClipModel", "KREA2 FLUX2", _VL_FLAT),
    "qwen3vl_8b": _qwen("QWEN3VL_8B", "qwen3vl.Qwen3VLClipModel", _ANY + " IDEOGRAM4 BOOGU JOYIMAGE"),
    "qwen3vl_32b": Case("QWEN3VL_32B", _TE + "minimax.MiniMaxH3ClipModel", "MINIMAX"),
    **{f"qwen35_{size.lower()}": _qwen(f"QWEN35_{size}", "qwen35.Qwen35ClipModel", _ANY)
       for size in ("08B", "2B", "4B", "9B", "27B")},
    "minimax_music3": Case("QWEN3_8B", _MUSIC, "MINIMAX", _JSON, _edited(drop="_prefill|_tokens_audio|_pruned")),
    "minimax_music3_pruned": Case(
        "QWEN3_8B", _MUSIC, "MINIMAX", _JSON, _edited(drop=r"\.(embed_tokens|lm_head)\."),
        {"projection_config": {f"{part}merged_{layer}": True for part in ("", "decoder_") for layer in _MERGED}}),
}
# fmt: on

# Every member of `TEModel` has a case. This is a member of `CLIPType`.
EXCEPTIONS = {
    "HUNYUAN_DIT": "the loader never passes on mT5's tokenizer, so `mt5xl` and `hydit_bert` load only in a checkpoint",
}
