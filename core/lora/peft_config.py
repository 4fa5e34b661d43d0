"""PEFT's settings for an adapter. They lie outside its tensors: in a file beside them, or in diffusers' metadata."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..basics.errors import WeightloomError

_READ_TYPES = ("LORA", "LOHA", "LOKR", "ADALORA", "OFT", "IA3")
_UNREAD_SETTINGS = (
    *("fan_in_fan_out", "target_parameters", "layer_replication", "trainable_token_indices", "use_qalora"),
    *("use_bdlora", "arrow_config", "alora_invocation_tokens", "kasa_config", "monteclora_config", "velora_config"),
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_LITERAL = re.compile(r"\^?([\w.-]|\\\.)+\$?")
_MOST_TERMS = 64


@dataclass(frozen=True)
class PeftConfig:
    """A parsed PEFT config. It names modules as PEFT's model does, without the prefix of their keys."""

    fields: Mapping[str, Any]
    where: str

    @property
    def type(self) -> str:
        return str(self.fields.get("peft_type") or "LORA").upper()[:40]

    @property
    def is_read(self) -> bool:
        return self.type in _READ_TYPES

    @property
    def base_change(self) -> str:
        """The initialization method, such as PiSSA, if it changed the base model before training. Otherwise ""."""
        method = str(self.fields.get("init_lora_weights")).lower()[:40]
        return method if method.startswith(_CHANGES_THE_BASE) else ""

    def require_plain_settings(self) -> None:
        for name in _UNREAD_SETTINGS:
            if self.fields.get(name):
                raise self._unreadable(f"sets {name}")

    def rank(self, module: str, stored_rank: int | None) -> int:
        """The rank that divides the alpha. A LoKr's tensors need not show it, and AdaLoRA drops ranks as it trains."""
        if stored_rank and self.type != "ADALORA":
            return stored_rank
        rank = self.fields.get("init_r") if self.type == "ADALORA" else self._for_module("rank_pattern", "r", module)
        if not isinstance(rank, int | float) or not 1 <= rank < 1e9:
            raise self._unreadable("has no number for the rank")
        return int(rank)

    def scale(self, module: str, stored_rank: int | None) -> float:
        rank = self.rank(module, stored_rank)
        alpha = self._for_module("" if self.type == "ADALORA" else "alpha_pattern", self._alpha_field, module)
        if not isinstance(alpha, int | float) or not abs(alpha) < 1e30:
            raise self._unreadable(f"has no number for `{self._alpha_field}`")
        if self.type == "ADALORA":
            return alpha / rank if alpha > 0 else 1.0
        return alpha / (math.sqrt(rank) if self.fields.get("use_rslora") else rank)

    @property
    def oft_settings(self) -> dict[str, Any]:
        """The arguments of `kinds.peft_oft` that differ from its defaults, which are PEFT's."""
        settings: dict[str, Any] = {}
        terms = self.fields.get("num_cayley_neumann_terms", 5) if self.fields.get("use_cayley_neumann", True) else None
        limit = self.fields.get("eps", 6e-5) if self.fields.get("coft") else None
        if terms not in (None, *range(_MOST_TERMS)) or not isinstance(limit, int | float | None):
            raise self._unreadable("has no number for `num_cayley_neumann_terms` or `eps`")
        if terms != 5:
            settings["terms"] = terms and int(terms)
        if terms and "peft_version" not in self.fields:  # 0.18 began to record its version, and changed the series
            settings["halves_last_term"] = False
        return settings | ({"limit": limit} if limit is not None else {})

    def is_feedforward(self, module: str) -> bool:
        """True for a feed-forward layer. IA3 scales the inputs of those, and the outputs of all others."""
        names = self.fields.get("feedforward_modules") or []
        if not isinstance(names, list):
            raise self._unreadable("has a regular expression in feedforward_modules")
        return any(_matches(str(name), module) for name in names)

    def for_modules(self, ranks_and_scales: Mapping[str, tuple[int, float]]) -> dict[str, Any]:
        """The config's fields, rewritten for exactly these modules, ranks and scales."""
        ranks = {module: rank for module, (rank, _) in ranks_and_scales.items()}
        alphas = {module: round(rank * scale, 9) for module, (rank, scale) in ranks_and_scales.items()}
        fields = self.targeting(list(ranks)) | ({"use_rslora": False} if "use_rslora" in self.fields else {})
        for name, patterns, values in (("r", "rank_pattern", ranks), (self._alpha_field, "alpha_pattern", alphas)):
            ((usual, _),) = Counter(values.values()).most_common(1)
            fields[name] = int(usual) if usual == int(usual) else usual
            fields[patterns] = {f"^{module}": value for module, value in values.items() if value != usual}
        return fields

    def targeting(self, modules: list[str]) -> dict[str, Any]:
        """The config's fields, with this list of modules in place of any other way to choose them."""
        choices = ("layers_to_transform", "layers_pattern", "exclude_modules")
        return {**self.fields, "target_modules": sorted(modules)} | dict.fromkeys(self.fields.keys() & choices)

    @property
    def _alpha_field(self) -> str:
        return "alpha" if self.type in ("LOHA", "LOKR") else "lora_alpha"

    def _for_module(self, patterns_field: str, default_field: str, module: str) -> Any:
        patterns = self.fields.get(patterns_field) or {}
        if not isinstance(patterns, dict) or not all(map(_LITERAL.fullmatch, patterns)):  # a regex could hang
            raise self._unreadable(f"has a regular expression in {patterns_field}")
        values = (value for pattern, value in patterns.items() if _matches(pattern, module))
        return next(values, self.fields.get(default_field))

    def _unreadable(self, cause: str) -> WeightloomError:
        return WeightloomError(
            f"{self.where} {cause}, which Weightloom cannot follow. Merge this adapter with PEFT itself."
        )


def _matches(pattern: str, module: str) -> bool:
    name = pattern.replace("\\", "").removesuffix("$")
    return module == name[1:] if name.startswith("^") else f".{module}".endswith(f".{name}")
