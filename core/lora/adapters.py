"""A LoRA file as a set of adapters: the tensors that together change one weight."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..basics.errors import WeightloomError
from ..basics.json_text import parse_object
from ..basics.report import Report
from ..model.anatomy.lora_names import ModuleName, split_part
from ..model.config import PEFT_CONFIG
from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor
from .kinds import KINDS, Kind

# How ComfyUI and kohya end a part's key, where that is not the part's own name.
_ENDINGS = {
    "up": "lora_up.weight",
    "down": "lora_down.weight",
    "mid": "lora_mid.weight",
    "magnitude": "lora_magnitude_vector",
}


@dataclass(frozen=True)
class Adapter:
    module: ModuleName
    parts: Mapping[str, LazyTensor]
    is_for_bias: bool = False

    @property
    def kind(self) -> Kind | None:
        return next((kind for kind in KINDS if any(part.startswith(kind.sign) for part in self.parts)), None)

    @property
    def is_plain(self) -> bool:
        """Two factors, and perhaps an alpha."""
        return self.parts.keys() - {"alpha"} == {"up", "down"}


def read_lora(lora: StateDict) -> tuple[list[Adapter], list[str]]:
    """The adapters, and the keys that belong to none that we know."""
    groups: dict[tuple[str, str], dict[str, LazyTensor]] = defaultdict(dict)
    unknown = []
    for key, tensor in lora.tensors.items():
        if not (found := split_part(key)):
            unknown.append(key)
            continue
        module, part = found
        parts = groups[module, part if part in ("diff", "bias") else "factors"]
        if parts.setdefault("diff" if part == "bias" else part, tensor) is not tensor:
            unknown.append(f"{key} (a second one for its module)")
    adapters = [Adapter(ModuleName.of(module), parts, role == "bias") for (module, role), parts in groups.items()]
    return [adapter for adapter in adapters if adapter.parts.keys() != {"alpha"}], unknown


def spell_lora(adapters: Iterable[Adapter]) -> dict[str, LazyTensor]:
    """The inverse of `read_lora`, with the endings that the stock loader reads."""
    return {
        f"{adapter.module.spelled}.{'diff_b' if adapter.is_for_bias else _ENDINGS.get(part, part)}": tensor
        for adapter in adapters
        for part, tensor in adapter.parts.items()
    }


def peft_scale(lora: StateDict, report: Report) -> float:
    """PEFT keeps alpha in a file beside the weights."""
    if PEFT_CONFIG not in lora.side_files or any(key.endswith(".alpha") for key in lora.tensors):
        if "lora_adapter_metadata" in lora.metadata:
            report.warn("As in ComfyUI, the alpha in this LoRA's metadata is not used. Set `strength` to alpha / rank.")
        return 1.0
    config = parse_object(lora.side_file(PEFT_CONFIG), f"{PEFT_CONFIG} of {lora.name}")
    alpha, rank = config.get("lora_alpha"), config.get("r")
    unusual = [name for name in ("alpha_pattern", "rank_pattern", "fan_in_fan_out") if config.get(name)]
    if unusual or not isinstance(alpha, int | float) or not isinstance(rank, int) or rank < 1:
        raise WeightloomError(
            f"{PEFT_CONFIG} of {lora.name} {f'sets {unusual[0]}' if unusual else 'has no `lora_alpha` and `r`'}, "
            "which Bake LoRA cannot follow. Merge this adapter with PEFT itself."
        )
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    report.add("Alpha", f"{scale:.4g} times, from {PEFT_CONFIG}")
    return scale
