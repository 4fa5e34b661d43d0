"""A LoRA file as a set of adapters: the tensors that together change one weight."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from ..engine import Step
from ..model.anatomy.lora_names import ModuleName, split_part
from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor, PlainTensor
from ..steps.casts import widened
from ..steps.sums import WeightedSum
from .kinds import KINDS, Kind

# How ComfyUI and kohya end a part's key, where that is not the part's own name; and how PEFT does.
_ENDINGS = {
    "up": "lora_up.weight",
    "down": "lora_down.weight",
    "mid": "lora_mid.weight",
    "magnitude": "lora_magnitude_vector",
    "oft_R": "oft_R.weight",
    **{name: f"{name}.weight" for name in ("a1", "a2", "b1", "b2")},
}
_PEFT_ENDINGS = _ENDINGS | {"up": "lora_B.weight", "down": "lora_A.weight"}
_BIAS_ENDINGS = {"diff": "diff_b", "set_weight": "bias.set_weight"}
_BIAS_PARTS = {"bias": "diff", "set_bias": "set_weight"}
_PROPORTIONAL = ("up", "hada_w1_a", "lokr_w1", "lokr_w1_a", "diff")  # the change grows with each of these parts
_DORA = frozenset({"dora_scale", "magnitude"})
BESIDE_FACTORS = _DORA | {"reshape_weight"}  # parts that say what to do with the base


@dataclass(frozen=True)
class Adapter:
    module: ModuleName
    parts: Mapping[str, LazyTensor]
    is_for_bias: bool = False
    scale: float = 1.0  # multiplies its change, on top of its own alpha
    is_peft: bool = False  # its factors are called `lora_A` and `lora_B`
    keys: tuple[str, ...] = ()  # the LoRA's keys that it was made from
    is_lycoris: bool = False  # trained by LyCORIS, so its OFT and its DoRA follow that trainer's formulas
    settings: Mapping[str, Any] = field(default_factory=dict)  # further arguments of its kind's function

    @cached_property
    def kind(self) -> Kind | None:
        def shows(kind: Kind, name: str, part: LazyTensor) -> bool:
            return name.startswith(kind.sign) and kind.dimensions in (None, len(part.shape))

        return next((kind for kind in KINDS if any(shows(kind, *part) for part in self.parts.items())), None)

    @property
    def kind_name(self) -> str:
        if self.parts.keys() & _DORA:
            return "DoRA"
        return self.kind.name if self.kind else "unknown"

    @property
    def is_plain(self) -> bool:
        """True for an ordinary LoRA: two factors, and perhaps an alpha."""
        return self.parts.keys() - {"alpha"} == {"up", "down"}

    @property
    def lengths(self) -> LazyTensor | None:
        """The magnitude vector, if this is a DoRA."""
        return self.parts.get("magnitude") or self.parts.get("dora_scale")

    @property
    def needs_base(self) -> bool:
        """True if its change depends on the base weight."""
        return bool(self.parts.keys() & BESIDE_FACTORS or (self.kind and self.kind.needs_base))

    @property
    def rank(self) -> int | None:
        factors = (self.parts[name] for name in ("down", "hada_w1_b", "lokr_w2_b", "lokr_w1_b") if name in self.parts)
        return next((factor.rows for factor in factors), None)

    @cached_property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of its change, with LyCORIS's kernels flat. None if the parts misfit or only the base can tell."""
        if "alpha" in self.parts and self.parts["alpha"].numel != 1:
            return None
        if {"up", "down"} <= self.parts.keys() and "mid" not in self.parts:  # meta tensors are slow
            up, down = self.parts["up"].shape, self.parts["down"].shape
            return (up[0], *down[1:]) if min(len(up), len(down)) > 1 and math.prod(up[1:]) == down[0] > 0 else None
        try:
            return tuple(self.kind.delta(self.hollow_parts).shape) if self.kind else None
        except (RuntimeError, LookupError, TypeError, ValueError):
            return None

    @property
    def hollow_parts(self) -> dict[str, torch.Tensor]:
        return {name: torch.empty(part.shape, device="meta") for name, part in self.parts.items()}

    @cached_property
    def steps(self) -> list[Step]:
        """The steps that give its parts in fp32, even an alpha that is stored as an integer."""
        return [widened(it.data) if isinstance(it, PlainTensor) else it.values for it in self.parts.values()]

    def shaped(self, flats: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Give the flat results of `steps` their parts' names and shapes."""
        return {name: flat.view(part.shape) for (name, part), flat in zip(self.parts.items(), flats, strict=True)}

    @property
    def delta(self) -> Callable[..., torch.Tensor]:
        assert self.kind
        if self.is_lycoris and "oft_blocks" in self.parts:
            return partial(self.kind.delta, **self.settings, is_limit_per_row=True)
        return partial(self.kind.delta, **self.settings)


def read_lora(lora: StateDict) -> tuple[list[Adapter], list[str]]:
    """Group a LoRA's tensors into adapters. Also return the keys that duplicate a part."""
    groups: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    doubled = []
    for key in lora.tensors:
        if not (found := split_part(key)):
            continue
        module, part = found
        keys = groups[module, part if part in ("diff", "set_weight", *_BIAS_PARTS) else "factors"]
        if keys.setdefault(_BIAS_PARTS.get(part, part), key) != key:
            doubled.append(key)
    adapters = [
        Adapter(
            ModuleName.of(module),
            {part: lora.tensors[key] for part, key in keys.items()},
            is_for_bias=role in _BIAS_PARTS,
            is_peft=any(".lora_B" in key for key in keys.values()),
            keys=tuple(keys.values()),
        )
        for (module, role), keys in groups.items()
    ]
    return [adapter for adapter in adapters if adapter.parts.keys() != {"alpha"}], doubled


def extra_keys(lora: StateDict) -> list[str]:
    """The keys that belong to no adapter known to us or to the stock loader, such as bundled embeddings."""
    return [key for key in lora.tensors if not split_part(key)]


def unread_parts(lora: StateDict, adapters: Iterable[Adapter]) -> list[str]:
    """The extra keys that lie within an adapter's module. Ignoring them would give a wrong change."""
    modules = {adapter.module.spelled for adapter in adapters}
    return [key for key in extra_keys(lora) if modules.intersection(key.rsplit(".", count)[0] for count in (1, 2, 3))]


def with_scale_in_a_part(adapter: Adapter, label: str) -> Adapter:
    if adapter.scale == 1:
        return adapter
    name, part = next((name, adapter.parts[name]) for name in _PROPORTIONAL if name in adapter.parts)
    scaled = part.with_values(WeightedSum([(part.values, adapter.scale)], label))
    return replace(adapter, parts={**adapter.parts, name: scaled}, scale=1.0)


def spell_lora(adapters: Iterable[Adapter]) -> dict[str, LazyTensor]:
    """The inverse of `read_lora`, with endings that the stock loader reads."""

    def ending(adapter: Adapter, part: str) -> str:
        endings = _BIAS_ENDINGS if adapter.is_for_bias else _PEFT_ENDINGS if adapter.is_peft else _ENDINGS
        return endings.get(part, part)

    return {f"{it.module.spelled}.{ending(it, part)}": tensor for it in adapters for part, tensor in it.parts.items()}
