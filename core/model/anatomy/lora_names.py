"""Reading a LoRA's keys with no model at hand. Names are compared with `_` for every dot, as kohya writes them."""

import re
from collections import defaultdict
from collections.abc import Iterable

_PREFIX = re.compile(
    r"""(base_model_model_)?(
        (?P<text> lora_(prior_)?te(?P<number>\d)?_ | text_encoder_(?:(?P<ordinal>\d)_)?
          | text_encoders_(?:[a-z0-9_]+?_)??transformer_ )
        | lora_(prior_)?unet_+ | lora_transformer_ | lycoris_ | (model_)?diffusion_model_
        | unet_(base_model_model_)? | transformer:
    )?""",
    re.VERBOSE,
)
_BLOCK = re.compile(r"(?:blocks?|layers|refiner)_([0-9]{1,4})_")


def flat_name(module: str) -> tuple[str, re.Match[str]]:
    """A LoRA's module without its trainer's prefix, and that prefix."""
    marked = re.sub(r"^transformer\.", "transformer:", module)  # not to be taken for `transformer_blocks`
    flat = marked.replace(".", "_")
    prefix = _PREFIX.match(flat)
    assert prefix
    return flat[prefix.end() :], prefix


def lora_stacks(keys: Iterable[str]) -> dict[str, dict[str, slice]]:
    """For each stack, where in each of its keys the block number stands."""
    stacks: dict[str, dict[str, slice]] = defaultdict(dict)
    for key in keys:
        flat, prefix = flat_name(key)
        for match in _BLOCK.finditer(flat):
            name = ("text_" if prefix["text"] and not flat.startswith("text_") else "") + flat[: match.start(1) - 1]
            stacks[name][key] = slice(prefix.end() + match.start(1), prefix.end() + match.end(1))
    return dict(sorted(stacks.items()))


def with_number(key: str, place: slice, block: int) -> str:
    return f"{key[: place.start]}{block}{key[place.stop :]}"
