"""Where a LoRA's modules belong in a model, under every spelling that trainers use."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..families.spellings.translation import Piece, Translation
from ..model.anatomy import Component
from ..model.anatomy.lora_names import ModuleName
from ..model.prefixes import without_wrappers
from ..model.state_dict import StateDict


@dataclass(frozen=True)
class Target:
    """Some rows of a tensor: all of them, unless it fuses several modules."""

    module: str  # its name, without the component's prefix
    key: str
    first_row: int
    shape: tuple[int, ...]
    swaps_halves: bool = False

    @property
    def is_bias(self) -> bool:
        return self.key.endswith("bias")

    @property
    def span(self) -> tuple[int, int]:
        start = self.first_row * math.prod(self.shape[1:])
        return start, start + math.prod(self.shape)


def targets_in(state_dict: StateDict, component: Component) -> Iterator[Target]:
    """Each tensor under its own name, then under the other library's."""
    family = component.family
    shapes = {component.standalone(key): state_dict.tensors[key].shape for key in component.keys}
    translation = Translation(family.spelling, shapes) if family.spelling and not family.diffusers_names else None
    modules = {
        key: re.sub(r"[._](weight|bias)$|(?<=norm)\.scale$", "", component.standalone(key)) for key in component.keys
    }
    for key, module in modules.items():
        if key not in state_dict.anatomy.learned:
            continue
        tensor = state_dict.tensors[key]
        others = translation.pieces(module, tensor.rows) if translation else []
        for piece in (Piece(module, range(tensor.rows)), *others):
            shape = (len(piece.rows), *tensor.shape[1:]) if tensor.shape else ()
            yield Target(piece.name, key, piece.rows.start, shape, piece.swaps_halves)


class Targets:
    def __init__(self, state_dict: StateDict) -> None:
        self._texts = text_encoders(state_dict)
        self._models = state_dict.anatomy.of_kind("diffusion")
        self._targets: dict[tuple[Component, str, bool], Target] = {}
        for component in (*self._models, *self._texts):
            for target in targets_in(state_dict, component):
                name = without_wrappers(target.module.replace(".", "_"), "_")
                self._targets.setdefault((component, name, target.is_bias), target)

    def find(self, module: ModuleName, is_bias: bool) -> list[Target]:
        """The likeliest first. Trainers number text encoders in different ways, so the shape has the last word."""
        components = (self._models or self._texts) if module.text_encoder is None else self._texts
        number = module.text_encoder or 1
        named = [it for it in components if it.prefix and module.spelled.startswith(it.prefix)]
        ordered = [*named, *components[number - 1 : number], *components]
        name = re.sub(r"_processor_to_out$", "_to_out_0", module.canonical).replace("_processor_", "_")
        places = ((component, without_wrappers(name, "_"), is_bias) for component in ordered)
        return [self._targets[place] for place in places if place in self._targets]


def text_encoders(state_dict: StateDict) -> list[Component]:
    """In the order in which trainers count them: CLIP-L, CLIP-G, then the rest."""

    def rank(component: Component) -> tuple[bool, int]:
        return not component.family.is_a("clip"), sum(state_dict.tensors[key].numel for key in component.keys)

    return sorted(state_dict.anatomy.of_kind("text"), key=rank)
