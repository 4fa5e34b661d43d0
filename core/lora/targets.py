"""Where a LoRA's modules belong in a model, under every spelling that trainers use."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..families import FAMILIES
from ..families.family import Spelling, within
from ..families.translation import Translation
from ..families.unet_names import diffusers_names
from ..model.anatomy import Component
from ..model.anatomy.lora_names import flat_name
from ..model.state_dict import StateDict

_OPEN_CLIP_BLOCK = {
    "attn.in_proj": tuple(f"self_attn.{letter}_proj" for letter in "qkv"),
    "attn.out_proj": "self_attn.out_proj",
    **within("mlp", "mlp", {"c_fc": "fc1", "c_proj": "fc2"}),
    "ln_1": "layer_norm1",
    "ln_2": "layer_norm2",
}
_OPEN_CLIP = Spelling(within("transformer.resblocks.N", "text_model.encoder.layers.N", _OPEN_CLIP_BLOCK))


@dataclass(frozen=True)
class Home:
    """Some rows of a tensor: all of them, unless it fuses several modules."""

    component: Component
    module: str  # its name, without the component's prefix
    key: str
    first_row: int
    shape: tuple[int, ...]
    swaps_halves: bool = False

    @property
    def span(self) -> tuple[int, int]:
        start = self.first_row * math.prod(self.shape[1:])
        return start, start + math.prod(self.shape)


def homes_in(state_dict: StateDict, component: Component) -> Iterator[tuple[Home, bool]]:
    """Each tensor under its own name, then under the other library's; and whether it is a bias."""
    twins = (it.spelling for it in FAMILIES if it.name == component.family.name and it.spelling)
    spelling = _OPEN_CLIP if component.kind == "text" else next(twins, None)
    translation = Translation(spelling) if spelling and not component.family.diffusers_names else None
    modules = {
        key: re.sub(r"[._](weight|bias)$|(?<=norm)\.scale$", "", component.standalone(key)) for key in component.keys
    }
    unet = diffusers_names(set(modules.values())) if "input_blocks.0.0" in modules.values() else {}
    for key, module in modules.items():
        if key not in state_dict.anatomy.learned:
            continue
        shape, is_bias = state_dict.tensors[key].shape, key.endswith("bias")
        yield Home(component, module, key, 0, shape), is_bias
        names, swaps = translation.sources(module) if translation else ([unet[module]] if module in unet else [], False)
        # Flux's single blocks fuse q, k and v with a wider fourth layer.
        rows = sum(shape[:1]) // (7 if len(names) == 4 else len(names) or 1)
        for position, name in enumerate(names):
            height = rows if position + 1 < len(names) else sum(shape[:1]) - position * rows
            yield Home(component, name, key, position * rows, (height, *shape[1:]) if shape else (), swaps), is_bias


class Homes:
    def __init__(self, state_dict: StateDict) -> None:
        self._texts = text_encoders(state_dict)
        self._models = state_dict.anatomy.of_kind("diffusion")
        self._homes: dict[tuple[Component, str, bool], Home] = {}
        for component in (*self._models, *self._texts):
            for home, is_bias in homes_in(state_dict, component):
                self._homes.setdefault((component, _comparable(home.module.replace(".", "_")), is_bias), home)

    def find(self, module: str, is_bias: bool) -> list[Home]:
        """The likeliest first. Trainers number text encoders in different ways, so the shape has the last word."""
        name, prefix = flat_name(module)
        components = self._texts if prefix["text"] else self._models or self._texts
        number = int(prefix["number"] or prefix["ordinal"] or 1)
        named = [it for it in components if it.prefix and module.startswith(it.prefix)]
        ordered = [*named, *components[number - 1 : number], *components]
        name = _comparable(re.sub(r"_processor_to_out$", "_to_out_0", name).replace("_processor_", "_"))
        return [self._homes[it, name, is_bias] for it in ordered if (it, name, is_bias) in self._homes]


def text_encoders(state_dict: StateDict) -> list[Component]:
    """In the order in which trainers count them: CLIP-L, CLIP-G, then the rest."""

    def rank(component: Component) -> tuple[bool, int]:
        return component.family.name != "CLIP", sum(state_dict.tensors[key].numel for key in component.keys)

    return sorted(state_dict.anatomy.of_kind("text"), key=rank)


def _comparable(flat: str) -> str:
    return re.sub(r"^((text_)?model_|transformer_(?!blocks_))+", "", flat)
