"""Text encoders. Most are told by the vocabulary and the width of their embedding."""

from typing import Any

from .family import Family
from .spellings import open_clip
from .stack_facts import StackFacts

_BY_DEPTH = StackFacts(
    "*",
    caution="ComfyUI recognises text encoders by their depth, so it will load this one wrongly. "
    "Libraries that read config.json will load it",
)
_TIED = {f"{half}.embed_tokens.weight": "shared.weight" for half in ("encoder", "decoder")}
_SPIECE, _TEKKEN, _JSON = "spiece_model", "tekken_model", "tokenizer_json"
_HEAD = {"lm_head.": "model.lm_head."}
_VISION = {"model.language_model.": "model.", "model.": "model.", "model.visual.": "visual.", **_HEAD}

_CLIP = Family(
    "clip",
    "CLIP",
    ("token_embedding", "encoder.layers.N|resblocks.N"),
    "text",
    lacks=("text_model.head",),  # SigLIP's
    wins_over=("language_model",),
    stacks=(_BY_DEPTH,),
    honours_scales=False,
    spelling=open_clip.SPELLING,
    in_gguf="t5",
)
_T5 = Family(
    "t5",
    "T5",
    ("block.N.layer.N.SelfAttention",),
    "text",
    wins_over=("language_model",),
    stacks=(_BY_DEPTH, StackFacts("*", first_block_needs="relative_attention_bias")),
    tied=_TIED,
    in_gguf="t5encoder",
)
_LANGUAGE_MODEL = Family(
    "language_model",
    "language model",
    ("embed_tokens|embed_tokens_prefill|wte|word_embeddings|token_embedding",),
    "text",
    lacks=("timestep_embedder|time_embedder|t_embedder",),  # a diffusion model that is built on a language model
    stacks=(_BY_DEPTH,),
    no_scales=("lm_head", "mlp.router", "embed_tokens_per_layer", "embed_tokens_prefill", "embed_tokens_audio"),
    tied=_TIED,
    in_checkpoints=_HEAD,
    in_gguf="qwen3",
    no_blocks=("mlp.router", "vision_model", "audio_model"),
)


def _clip(id: str, name: str, width: int) -> Family:
    return _CLIP.variant(id, name, shapes={"token_embedding.weight": (None, width)})


def _t5(id: str, name: str, *embedding: int, **facts: Any) -> Family:
    return _T5.variant(id, name, shapes={"shared.weight": embedding}, **facts)


def _llm(id: str, name: str, embedding: tuple[int | None, ...], *marks: str, **facts: Any) -> Family:
    return _LANGUAGE_MODEL.variant(id, name, *marks, shapes={"embed_tokens.weight": embedding}, **facts)


FAMILIES = (
    _CLIP,
    _clip("clip_l", "CLIP-L", 768),
    _clip("clip_h", "CLIP-H", 1024),
    _clip("clip_g", "CLIP-G", 1280),
    _T5,
    _t5("t5xxl", "T5-XXL", 32128, 4096),
    _t5("umt5xxl", "UMT5-XXL", 256384, 4096, tokenizer=_SPIECE, clip_type="wan"),
    _T5.variant("t5xxl_old", "T5-11B", shapes={"DenseReluDense.wi.weight": (65536, 1024)}, clip_type="cosmos"),
    _t5("pile_t5xl", "Pile-T5-XL", 32128, 2048, honours_scales=False),
    _t5("mt5xl", "mT5-XL", 250112, 2048, honours_scales=False, tokenizer=_SPIECE, clip_type=""),
    _t5("t5_base", "T5-base", 32128, 768, honours_scales=False),
    _t5("umt5_base", "UMT5-base", 256384, 768, honours_scales=False, tokenizer=_SPIECE),
    _t5("byt5_small", "ByT5-small", 1510, 1472, honours_scales=False, clip_type=""),
    _LANGUAGE_MODEL,
    _llm("t5gemma", "T5Gemma", (256000, 768), honours_scales=False, tokenizer=_SPIECE),
    _llm("llama", "Llama 3 (LLaVA)", (128320, 4096), clip_type=""),
    _llm("llama3_8b", "Llama 3.1 8B", (128256, 4096), clip_type="hidream"),
    _llm("gemma2_2b", "Gemma 2 2B", (256000, 2304), "post_feedforward_layernorm", tokenizer=_SPIECE),
    _llm("gemma3", "Gemma 3", (262208, None), wins_over=("ltx2_projection",), tokenizer=_SPIECE),
    _llm("gemma4", "Gemma 4", (262144, None), "multi_modal_projector", wins_over=("ltx2_projection",), tokenizer=_JSON),
    _llm("mistral3_24b", "Mistral 3 24B", (131072, 5120), tokenizer=_TEKKEN),
    _llm("ministral3_3b", "Ministral 3 3B", (131072, 3072), tokenizer=_TEKKEN),
    _llm("gpt_oss", "GPT-OSS 20B", (201088, 2880), tokenizer=_JSON, in_gguf=""),
    _llm("qwen25_3b", "Qwen 2.5 VL 3B", (151936, 2048), "k_proj.bias"),
    _llm("qwen25_7b", "Qwen 2.5 VL 7B", (152064, 3584), "k_proj.bias"),
    _llm("qwen3_06b", "Qwen 3 0.6B", (151936, 1024), "q_norm"),
    _llm("qwen3_2b", "Qwen 3 1.7B", (151936, 2048), "q_norm"),
    _llm("qwen3_4b", "Qwen 3 4B", (151936, 2560), "q_norm"),
    _llm("qwen3_8b", "Qwen 3 8B", (151936, 4096), "q_norm"),
    _llm("qwen3vl_4b", "Qwen 3 VL 4B", (151936, 2560), "visual", wins_over=("qwen3_4b",), in_checkpoints=_VISION),
    _llm("qwen3vl_8b", "Qwen 3 VL 8B", (151936, 4096), "visual", wins_over=("qwen3_8b",), in_checkpoints=_VISION),
    _llm("qwen3vl_32b", "Qwen 3 VL 32B", (151936, 5120), "visual", clip_type="minimax"),
    _llm("qwen35", "Qwen 3.5", (248320, None), in_checkpoints=_VISION),
    _llm(
        "ming_encoder",
        "Ming-Image's encoder",
        (157184, 2048),
        "thinker.layers.N.mlp.image_gate",
        is_untried=True,
        spared=("mlp.gate", "mlp.image_gate"),
        tokenizer=_JSON,
    ),
    _llm(
        "yue2_encoder",
        "YuE2's encoder",
        (184704, 2048),
        "qkv_proj",
        is_untried=True,
        tokenizer="yue2_tokenizer_json",
        clip_type="yue2",
    ),
    # Whether ComfyUI keeps the scales of these depends on the order in which a loader is given them.
    _llm("ace_qwen3_06b", "ACE-Step's Qwen 3 0.6B", (151669, 1024), honours_scales=False, clip_type=""),
    _llm("ace_qwen3_2b", "ACE-Step's Qwen 3 1.7B", (217204, 2048), honours_scales=False, clip_type=""),
    _llm("ace_qwen3_4b", "ACE-Step's Qwen 3 4B", (217204, 2560), honours_scales=False, clip_type=""),
    _LANGUAGE_MODEL.variant(
        "music3_encoder", "MiniMax Music 3's encoder", "audio_decoder.projection", tokenizer=_JSON, clip_type="minimax"
    ),
    _LANGUAGE_MODEL.variant(
        "jina_clip2", "Jina CLIP 2", "mixer.Wqkv", honours_scales=False, tokenizer=_SPIECE, clip_type=""
    ),
    _LANGUAGE_MODEL.variant(
        "hydit_clip",
        "HunyuanDiT's BERT",
        shapes={"word_embeddings.weight": (47020, 1024)},
        honours_scales=False,
        clip_type="",
    ),
    Family(
        "ltx2_projection",
        "LTX-2's text projection",
        ("^text_embedding_projection",),
        "text",
        honours_scales=False,
        clip_type="",
        no_blocks=("text_embedding_projection",),
        in_gguf="qwen3",
    ),
)
