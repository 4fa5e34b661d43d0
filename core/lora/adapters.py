"""A LoRA file as a set of adapters: the tensors that together change one weight."""

import math
import re
from dataclasses import dataclass, field

from ..basics.errors import WeightloomError
from ..basics.json_text import parse_object
from ..basics.report import Report
from ..model.config import PEFT_CONFIG
from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor

_PART = re.compile(
    r"""(?P<up> (\.lora_|[._]lora\.|\.lora_linear_layer\.)up\.weight | \.lora_B(\.default)?(\.weight)? )$
      | (?P<down> (\.lora_|[._]lora\.|\.lora_linear_layer\.)down\.weight | \.lora_A(\.default)?(\.weight)? )$
      | (?P<mid> \.lora_mid\.weight )$
      | (?P<magnitude> \.lora_magnitude_vector(\.default)?(\.weight)? )$
      | (?P<diff> \.(diff|w_norm) )$
      | (?P<bias> \.(diff_b|b_norm) )$
      | \.(?P<named> alpha | dora_scale | hada_(w[12]_[ab]|t[12]) | lokr_(w[12](_[ab])?|t2) )$""",
    re.VERBOSE,
)


@dataclass
class Adapter:
    module: str  # as the LoRA spells it
    is_for_bias: bool
    parts: dict[str, LazyTensor] = field(default_factory=dict)


def read_adapters(lora: StateDict) -> tuple[list[Adapter], list[str]]:
    """The adapters, and the keys that belong to none that we know."""
    adapters: dict[tuple[str, str], Adapter] = {}
    strangers = []
    for key, tensor in lora.tensors.items():
        if not (match := _PART.search(key)):
            strangers.append(key)
            continue
        module, part = key[: match.start()], match["named"] or match.lastgroup or ""
        slot = part if part in ("diff", "bias") else "factors"
        adapter = adapters.setdefault((module, slot), Adapter(module, part == "bias"))
        if adapter.parts.setdefault("diff" if part == "bias" else part, tensor) is not tensor:
            strangers.append(f"{key} (a second one for its module)")
    return [adapter for adapter in adapters.values() if adapter.parts.keys() != {"alpha"}], strangers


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
