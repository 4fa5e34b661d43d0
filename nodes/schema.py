"""Inputs and outputs, declared once for ComfyUI and for the command line."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..core import WeightloomError
from ..core.basics.wording import require_choice
from ..core.ratios.rules import LIMIT
from ..core.steps.devices import DEVICES

STATE_DICT = "WEIGHTLOOM_STATE_DICT"
PROFILE = "WEIGHTLOOM_PROFILE"
BLOCK_WEIGHTS = "WEIGHTLOOM_BLOCK_WEIGHTS"
WEIGHT = f"FLOAT,{BLOCK_WEIGHTS}"


@dataclass(frozen=True)
class Input:
    type: str | tuple[str, ...] | Callable[[], list[str]]  # a type's name, or the choices
    tooltip: str
    default: Any = None
    is_required: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    our_name: Callable[[str], str] | None = None  # for a choice that may be typed under other names

    @property
    def is_widget(self) -> bool:
        return self.default is not None or callable(self.type)

    @property
    def takes_text(self) -> bool:
        return self.is_widget and not isinstance(self.default, int | float)

    def declared(self) -> tuple[Any, dict[str, Any]]:
        kind = self.type if isinstance(self.type, str) else self.type() if callable(self.type) else list(self.type)
        default = {} if self.default is None else {"default": self.default}
        return kind, {"tooltip": self.tooltip, **default, **self.options}

    def accepted(self, name: str, value: Any) -> Any:
        """A widget's value as its type. ComfyUI leaves linked values unchecked, and API workflows may hold text."""
        if isinstance(self.type, tuple):
            value = self.our_name(value) if self.our_name else value
            require_choice(name, value, self.type)
        if not self.is_widget or not isinstance(value, str | int | float | list | dict | None):
            return value
        try:
            return self._converted(value)
        except (TypeError, ValueError, KeyError, OverflowError):
            bounds = f" from {self.options['min']} to {self.options['max']}" if "min" in self.options else ""
            kinds = {bool: "true or false", int: "a whole number", float: "a number with a decimal point"}
            wanted = kinds.get(type(self.default), "text")
            raise WeightloomError(f"`{name}` is {str(value)[:80]!r}. It must be {wanted}{bounds}.") from None

    def _converted(self, value: Any) -> Any:
        if isinstance(self.default, bool):
            return {"true": True, "1": True, "false": False, "0": False}[str(value).strip().lower()]
        if isinstance(self.default, int | float):
            number = value if isinstance(value, int) else float(value)
            if not math.isfinite(number) or not self.options["min"] <= number <= self.options["max"]:
                raise ValueError
            if isinstance(self.default, int) and number != int(number):
                raise ValueError
            return type(self.default)(number)
        if isinstance(value, list | dict | None):
            raise TypeError
        return str(value)


@dataclass(frozen=True)
class Output:
    name: str
    type: str
    tooltip: str
    is_list: bool = False


class _Anything(str):
    """A type that equals every other, which is how ComfyUI 0.3.64 lets a wire into any input."""

    def __ne__(self, other: object) -> bool:
        return False


ANY = _Anything("*")


def state_dict(tooltip: str, is_required: bool = True) -> Input:
    return Input(STATE_DICT, tooltip, is_required=is_required)


def profile(tooltip: str) -> Input:
    return Input(PROFILE, tooltip)


def text(tooltip: str, default: str = "", multiline: bool = False) -> Input:
    return Input("STRING", tooltip, default, options={"multiline": True} if multiline else {})


def switch(tooltip: str, default: bool) -> Input:
    return Input("BOOLEAN", tooltip, default)


def choice(tooltip: str, choices: Iterable[str]) -> Input:
    """A drop-down whose first choice is the default."""
    names = tuple(choices)
    return Input(names, tooltip, names[0])


def number(tooltip: str, default: float, low: float, high: float) -> Input:
    if isinstance(default, int):
        return Input("INT", tooltip, default, options={"min": low, "max": high})
    return Input("FLOAT", tooltip, default, options={"min": low, "max": high, "step": 0.0001})


def weight(tooltip: str, default: float) -> Input:
    """A number that also takes a wire from Block Weights."""
    plain = number(f"{tooltip} Block Weights plugs in here.", default, -LIMIT, LIMIT)
    return replace(plain, type=WEIGHT, options={"widgetType": "FLOAT", **plain.options})


def keys(what: str) -> Input:
    return text(
        f"{what} For example `attn1`, `blocks.0-9`, `*.bias`, `@diffusion`, `@text`, `@vae`, `@linear`, "
        "`@entry`, `@exit`. A comma means or, a space means and, `!` takes away."
    )


DEVICE = choice("Where the heavy work runs. `auto` takes a CUDA or ROCm GPU if there is one.", DEVICES)
