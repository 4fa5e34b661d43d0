"""PEFT keeps a LoRA's scale outside its tensors: in a file beside them, or in diffusers' metadata."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..basics.errors import WeightloomError

_LITERAL = re.compile(r"\^?([\w.-]|\\\.)+")
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class PeftConfig:
    fields: Mapping[str, Any]
    where: str

    @property
    def base_change(self) -> str:
        """The method, if training began by taking a part out of the base model."""
        method = str(self.fields.get("init_lora_weights")).lower()
        return method if method.startswith(_CHANGES_THE_BASE) else ""

    def scale(self, module: str, rank: int) -> float:
        """Ranks come from the tensors, so `rank_pattern` is not needed."""
        patterns = self.fields.get("alpha_pattern") or {}
        if self.fields.get("fan_in_fan_out"):
            raise self._unreadable("sets fan_in_fan_out")
        if not isinstance(patterns, dict) or not all(map(_LITERAL.fullmatch, patterns)):  # they are a stranger's
            raise self._unreadable("has a regular expression in alpha_pattern")
        alphas = (alpha for pattern, alpha in patterns.items() if _names(pattern.replace("\\", ""), module))
        alpha = next(alphas, self.fields.get("lora_alpha"))
        if not isinstance(alpha, int | float) or not abs(alpha) < 1e30:
            raise self._unreadable("has no number for `lora_alpha`")
        return alpha / (math.sqrt(rank) if self.fields.get("use_rslora") else rank)

    def _unreadable(self, cause: str) -> WeightloomError:
        return WeightloomError(
            f"{self.where} {cause}, which Weightloom cannot follow. Merge this adapter with PEFT itself."
        )


def _names(pattern: str, module: str) -> bool:
    return module == pattern[1:] if pattern.startswith("^") else f".{module}".endswith(f".{pattern}")
