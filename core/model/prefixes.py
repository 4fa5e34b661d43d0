"""All that may stand before a layer's own name: a checkpoint's prefixes, programs' wrappers and trainers' prefixes."""

import re
from collections.abc import Collection, Mapping

DIFFUSION, PEFT = "model.diffusion_model.", "base_model.model."

_IN_CHECKPOINTS = re.compile(
    r"""(?P<diffusion> model\.diffusion_model\. )
      | (?P<vae> first_stage_model\. | vae\. | pretransform\.model\. | conditioner\.embedders\.1\.encoder\. )
      | (?P<text> cond_stage_model\.(?:(?!model\.)\w+\.(?=transformer\.|logit_scale))? | conditioner\.embedders\.\d+\.
          | text_encoders\.(?:(?=model\.)|[^.]+\.) | text_encoder\.clip_g\. )
      | (?P<ema> model_ema\. )""",
    re.VERBOSE,
)
_WRAPPERS = ("diffusion_model", "model", "module", "transformer", "_orig_mod")
_AROUND_A_MODEL = [f"{name}." for name in ("model.model", *_WRAPPERS, "net", "unet")]
_AROUND_AN_ENCODER = ("transformer.", "model.")
_ANY_WRAPPER = "|".join((*_WRAPPERS, "text_model", "bert"))
_WRAPPED = {".": re.compile(rf"^(({_ANY_WRAPPER})\.)+"), "_": re.compile(rf"^(({_ANY_WRAPPER})_(?!blocks_))+")}
_IN_LORAS = re.compile(
    r"""(base_model_model_)?(
        (?P<text> lora_(prior_)?te(?P<number>\d)?_ | text_encoder_(?:(?P<ordinal>\d)_)?
          | text_encoders_(?:[a-z0-9_]+?_)??transformer_ )
        | lora_(prior_)?unet_+ | lora_transformer_ | lycoris_ | (model_)?diffusion_model_
        | unet_(base_model_model_)? | transformer:
    )?""",
    re.VERBOSE,
)


def checkpoint_prefix(key: str) -> tuple[str, str]:
    """The kind of component that a key's prefix stands for, and that prefix. Both are empty if it has none."""
    match = _IN_CHECKPOINTS.match(key)
    return (match.lastgroup or "", match[0]) if match else ("", "")


def lone_model_prefix(weights: Collection[str]) -> str:
    """The wrapper that every weight has as its prefix, or "". A conditioner beside the model does not count."""
    weights = [key for key in weights if not key.startswith("conditioner.")] or weights
    return next((wrapper for wrapper in _AROUND_A_MODEL if all(key.startswith(wrapper) for key in weights)), "")


def encoder_prefix(prefix: str, keys: Collection[str]) -> str:
    """Extend a text encoder's prefix in a checkpoint by the wrapper that most of its keys have next."""
    longer = (prefix + wrapper for wrapper in _AROUND_AN_ENCODER)
    if any(key.startswith(f"{prefix}model.layers.") for key in keys):  # a language model's own name
        return prefix
    return next((it for it in longer if 2 * sum(key.startswith(it) for key in keys) > len(keys)), prefix)


def tokenizer_prefix(encoder: str) -> str:
    """Where ComfyUI looks for an encoder's tokenizer: beside all encoders, or for mT5 under its own name."""
    return encoder.removesuffix("transformer.") if ".mt5xl." in encoder else encoder.partition(".")[0] + "."


def with_start_replaced(key: str, starts: Mapping[str, str]) -> str:
    old = max((start for start in starts if key.startswith(start)), key=len, default=None)
    return key if old is None else starts[old] + key.removeprefix(old)


def trainer_prefix(module: str) -> tuple[int, int | None]:
    """The length of a LoRA module's prefix; and if that names a text encoder, its number, from 1."""
    marked = re.sub(r"^transformer\.", "transformer:", module)  # not to be taken for `transformer_blocks`
    prefix = _IN_LORAS.match(marked.replace(".", "_"))
    assert prefix
    return prefix.end(), int(prefix["number"] or prefix["ordinal"] or 1) if prefix["text"] else None


def without_wrappers(name: str, separator: str = ".") -> str:
    """Strip leading wrappers such as `model.`, so that names compare equal. kohya's separator is `_`."""
    return _WRAPPED[separator].sub("", name)
