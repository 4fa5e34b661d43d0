"""An alpha that stands only in a LoRA's metadata. diffusers follows its own entry there, and ComfyUI follows none.

We compute as ComfyUI does, and keep the note true, so that a result is as strong as its source in either program.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from ..basics.errors import WeightloomError
from ..basics.json_text import parse_object
from ..model.state_dict import StateDict
from .adapters import Adapter
from .peft import config_of, has_scale
from .peft_config import PeftConfig

DIFFUSERS_ENTRY = "lora_adapter_metadata"
ALPHA_ENTRIES = ("alpha", "lora_alpha", "network_alpha", "ss_network_alpha")
_DIFFUSERS_PREFIXES = ("transformer.", "unet.", "text_encoder.", "text_encoder_2.")


def noted_configs(lora: StateDict) -> Iterator[tuple[str, PeftConfig]]:
    """The configs in the metadata, each with its modules' prefix. Alpha tensors or a config file overrule them."""
    if config_of(lora) or any(key.endswith(".alpha") for key in lora.tensors):
        return
    if DIFFUSERS_ENTRY in lora.metadata:
        fields = {}
        with suppress(WeightloomError):
            fields = parse_object(lora.metadata[DIFFUSERS_ENTRY], lora.name)
        prefixes = {it.removesuffix(end) for it in fields for end in ("lora_alpha", "peft_type") if it.endswith(end)}
        for prefix in sorted(prefixes or {""}):
            own = {name.removeprefix(prefix): it for name, it in fields.items() if name.startswith(prefix)}
            yield prefix, PeftConfig(own, f"The metadata of {lora.name}")
        return
    if text := next((lora.metadata[name] for name in ALPHA_ENTRIES if name in lora.metadata), None):
        with suppress(ValueError):  # such as "Dynamic"
            yield "", PeftConfig({"lora_alpha": float(text)}, f"The metadata of {lora.name}")


def noted_scales(lora: StateDict, adapters: Sequence[Adapter]) -> dict[str, float]:
    """For each key of an adapter, the factor by which the metadata makes it stronger than its tensors say."""
    return {
        key: config.scale(adapter.module.spelled.removeprefix(prefix), adapter.rank)
        for prefix, config in noted_configs(lora)
        for adapter in adapters
        if adapter.module.spelled.startswith(prefix) and (adapter.rank or (has_scale(adapter) and "r" in config.fields))
        for key in adapter.keys
    }


def noting(source: StateDict, scaled: Sequence[tuple[Adapter, float]]) -> dict[str, str]:
    """Metadata that gives each adapter its scale, in the entries that the source has where those can say it."""
    scaled = [(adapter, scale) for adapter, scale in scaled if has_scale(adapter)]
    if all(scale == 1 for _, scale in scaled):
        return {}
    configs = dict(noted_configs(source))
    alphas = {scale * (it.rank or 0) for it, scale in scaled}
    if DIFFUSERS_ENTRY not in source.metadata and len(alphas) == 1:
        return dict.fromkeys(source.metadata.keys() & ALPHA_ENTRIES, f"{alphas.pop():.9g}")
    groups: dict[str, dict[str, tuple[int, float]]] = defaultdict(dict)
    for adapter, scale in scaled:
        name = adapter.module.spelled
        prefix = next(it for it in (*configs, *_DIFFUSERS_PREFIXES, "") if name.startswith(it))
        groups[prefix][name.removeprefix(prefix)] = adapter.rank or 1, scale
    fields: dict[str, object] = {}
    for prefix, modules in groups.items():
        is_lora = all("up" in adapter.parts for adapter, _ in scaled)  # Resize makes one of any kind
        config = configs.get(prefix)
        if config is None or (is_lora and config.type != "LORA"):
            config = PeftConfig({}, "")
        fields |= {prefix + name: value for name, value in config.for_modules(modules).items()}
    return {DIFFUSERS_ENTRY: json.dumps(fields)}


def without_notes(metadata: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in metadata.items() if name not in (DIFFUSERS_ENTRY, *ALPHA_ENTRIES)}
