"""Telling weights from bookkeeping, and linear layers from other tables."""

import re

from ..tensor import LazyTensor, PlainTensor

PREDICTION_MARKER = re.compile(r"v_pred|ztsnr|edm_\w+(\.\w+)?")
_SWITCH = re.compile(r"__\w+__")  # an empty key by which ComfyUI tells a variant, such as `__x0__`
_DERIVED = re.compile(
    r"""(^|\.)(
        freqs(_cis|_cos|_sin)? | (cos|sin)_cached | rope_(cos|sin|freqs) | (attn|causal|attention)_mask
        | pos_embed | y_embedding | logit_scale | relative_(position_index|coords_table)
        | dim_(spatial|temporal)_range | pos_embedder\.seq | accum_\w+ | _extra_state
    )$""",
    re.VERBOSE,
)
_NOT_LEARNED = re.compile(
    r"""(^|\.)(
        betas | \w*alphas_cumprod\w* | posterior_(variance|log_variance_clipped|mean_coef\d) | (log_)?sigmas
        | v_pred | ztsnr | edm_\w+(\.\w+)? | __\w+__
        | position_ids | inv_freq | masked_bias | model_ema\.decay
        | (input|k|v)_scale
    )$ | ^(logvar|scale_factor)$""",
    re.VERBOSE,
)
_NOT_LINEAR = re.compile(r"(embed(ding)?s?|_emb|_tokens|_positions|bias|table|norm\d*|^(shared|wte|wpe|emb))$")
_VOCABULARY = re.compile(r"(^|\.)(shared|embed_tokens\w*|token_embd)\.weight$")


def is_learned(key: str, tensor: LazyTensor) -> bool:
    """False for integers, empty markers, noise schedules and the like."""
    if isinstance(tensor, PlainTensor) and not tensor.dtype.is_real and tensor.dtype.bits >= 8:
        return False
    return tensor.numel > 0 and not _NOT_LEARNED.search(key)


def is_marker(name: str) -> bool:
    """True for a key, given without its component's prefix, that only signals a variant of the model."""
    return bool(PREDICTION_MARKER.fullmatch(name) or _SWITCH.fullmatch(name))


def is_derived(key: str, tensor: LazyTensor) -> bool:
    """True for a computed table that some tools save and others leave out. A model works without it."""
    is_causal_mask = key.endswith((".attn.bias", ".attention.bias")) and len(tensor.shape) == 4
    return is_causal_mask or bool(_DERIVED.search(key))


def is_linear(key: str, tensor: LazyTensor) -> bool:
    """True for a linear layer's weight. Embeddings and tables have two dimensions too, so the name decides."""
    *_, module, leaf = ["", *key.split(".")]
    if len(tensor.shape) != 2:
        return False
    return leaf == "in_proj_weight" or (leaf == "weight" and not _NOT_LINEAR.search(module.lower()))


def is_vocabulary(key: str, tensor: LazyTensor) -> bool:
    """True for the token embedding of a large text encoder."""
    return len(tensor.shape) == 2 and bool(_VOCABULARY.search(key))


def is_integer_matrix(tensor: LazyTensor) -> bool:
    return tensor.encoding in ("int8", "uint8") and sum(size > 1 for size in tensor.shape) > 1
