"""Telling weights from bookkeeping, and linear layers from other tables."""

import re

from ..tensor import LazyTensor, PlainTensor

PREDICTION_MARKER = re.compile(r"v_pred|ztsnr|edm_\w+(\.\w+)?")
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


def is_learned(key: str, tensor: LazyTensor) -> bool:
    """False for integers, empty markers, noise schedules and the like."""
    if isinstance(tensor, PlainTensor) and not tensor.dtype.is_real and tensor.dtype.bits >= 8:
        return False
    if key.endswith(".alpha") and not tensor.shape:  # a LoRA's scaling constant
        return False
    return tensor.numel > 0 and not _NOT_LEARNED.search(key)


def is_linear(key: str, tensor: LazyTensor) -> bool:
    """Two dimensions prove nothing: embeddings and tables have two as well."""
    *_, module, leaf = ["", *key.split(".")]
    if len(tensor.shape) != 2:
        return False
    return leaf == "in_proj_weight" or (leaf == "weight" and not _NOT_LINEAR.search(module.lower()))


def is_integer_matrix(tensor: LazyTensor) -> bool:
    return tensor.encoding in ("int8", "uint8") and sum(size > 1 for size in tensor.shape) > 1
