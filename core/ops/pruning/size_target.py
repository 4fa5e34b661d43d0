"""A size for the saved file, as in `8GB` or `fit 8 GB in fp8`."""

import re
from contextlib import suppress
from dataclasses import dataclass

from ...basics.errors import WeightloomError
from ...basics.wording import parse_size, require_choice, size_text
from ...model.state_dict import StateDict
from ...quant import FORMAT_CHOICES, format_name
from ..cast import cast
from ..file_size import file_sizes, recipe_room
from ..quantizing.quantize import quantize

_NAMES = ("bf16", "fp16", *FORMAT_CHOICES)
_WIDEST_FIRST = ("bf16", "fp8_e4m3fn_scaled", "Q6_K", "Q5_K_M", "Q4_K_M")


@dataclass(frozen=True)
class SizeTarget:
    nbytes: int
    format: str  # that a later node will give the model, if any

    @classmethod
    def of(cls, text: str) -> "SizeTarget":
        size, *formats = re.split(r"\s(?:in|as)\s", text.strip().lower().removeprefix("fit "), maxsplit=1)
        name = "".join(format_name(it.strip()) for it in formats)
        if name:
            require_choice("format in `target`", name, _NAMES)
        return cls(parse_size(size, "`target`"), name)

    @property
    def room(self) -> int:
        return self.nbytes - recipe_room(self.nbytes)

    def sizes(self, state_dict: StateDict) -> dict[str, int]:
        if not self.format:
            return file_sizes(state_dict)
        return file_sizes((quantize if self.format in FORMAT_CHOICES else cast)(state_dict, self.format))

    def advice(self, state_dict: StateDict) -> str:
        """A hint that names the widest format in which the whole model meets the target, if there is one."""
        for name in _WIDEST_FIRST:
            with suppress(WeightloomError):
                if (nbytes := sum(SizeTarget(self.nbytes, name).sizes(state_dict).values())) <= self.room:
                    return (
                        f"{'Quantize' if name in FORMAT_CHOICES else 'Cast'} to {name} alone would make it "
                        f"{size_text(nbytes)}. That usually costs far less quality than pruning."
                    )
        return ""
