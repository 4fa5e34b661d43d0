from collections.abc import Iterable

from .family import Family

_FACTORS = "lora_up|lora_down|lora_A|lora_B|lora.up|lora.down|lora_linear_layer|qkv_lora1|qkv_lora|to_q_lora"
_OTHERS = "hada_w1_a|lokr_w1|lokr_w1_a|oft_blocks|diff|diff_b|w_norm|set_weight"
_PEFT_AND_LYCORIS = "lora_embedding_A|oft_R|ia3_l|on_input"
# Adapters whose change we cannot work out, by a segment of their keys. All but the last are PEFT's.
_UNREAD = {
    "adamss_A": "AdaMSS",
    "adaption_prompt": "adaption prompt",
    "beft_bias": "BEFT",
    "boft_R": "PEFT's BOFT",
    "c3a_kernel": "C3A",
    "deft_P": "DEFT",
    "delora_A": "DeLoRA",
    "fourierft_spectrum": "FourierFT",
    "frod_lambda_l": "FRoD",
    "glora_A": "PEFT's GLoRA",
    "gralora_A": "GraLoRA",
    "hira_A": "HiRA",
    "hra_u": "HRA",
    "lily_A": "Lily",
    "ln_tuning_layers": "LN tuning",
    "miss_block": "MiSS",
    "oft_r": "PEFT's early OFT",
    "osf_svd_params": "OSF",
    "paca_delta": "PaCA",
    "peanut_A": "PEANuT",
    "poly_lora_A": "Poly",
    "^prompt_embeddings": "prompt tuning",
    "psoft_R": "PSOFT",
    "pvera_lambda_b": "PVeRA",
    "randlora_lambda": "RandLoRA",
    "road_theta": "RoAd",
    "shadow_update_gate": "Shadow",
    "shira_weight": "SHiRA",
    "supertuning_values": "Supertuning",
    "tinylora_P": "TinyLoRA",
    "trainable_tokens_delta": "trainable tokens",
    "unilora_theta_d": "UniLoRA",
    "vblora_vector_bank": "VB-LoRA",
    "vera_lambda_b": "VeRA",
    "waveft_spectrum": "WaveFT",
    "internal_xlora_classifier": "X-LoRA",
    "lambda_layer": "T-LoRA",
}

LORA = Family(
    "lora", "LoRA", ("|".join([_FACTORS, _OTHERS, _PEFT_AND_LYCORIS, *_UNREAD]),), "lora", honours_scales=False
)
FAMILIES = (
    LORA,
    Family("glora", "LoRA", ("a1.weight", "a2.weight", "b1.weight"), "lora", wins_over=("lora",), honours_scales=False),
)


def unread_kind(keys: Iterable[str]) -> str:
    """The name of a kind of adapter that these keys show and that we cannot read, if any."""
    segments = {segment for key in keys for segment in (*key.split("."), f"^{key}")}
    return next((name for mark, name in _UNREAD.items() if mark in segments), "")
