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

_LEAF = re.compile(r"[._](weight|bias)$|((?<=[._]norm)|(?<=norms\.[0-9]))\.scale$")


@dataclass(frozen=True)
class Target:
    """The rows of a tensor that a LoRA's module changes: all of them, unless the tensor fuses several modules."""

    module: str  # its name, without the component's prefix
    key: str
    first_row: int
    shape: tuple[int, ...]
    swaps_halves: bool = False
    is_transposed: bool = False  # in the file; `shape` is as a LoRA sees it

    @property
    def is_bias(self) -> bool:
        return self.key.endswith("bias")

    @property
    def span(self) -> tuple[int, int]:
        start = self.first_row * math.prod(self.shape[1:])
        return start, start + math.prod(self.shape)


def targets_in(state_dict: StateDict, component: Component) -> Iterator[Target]:
    """A target for each name of each tensor, with ComfyUI's name first."""
    family = component.family
    shapes = {component.standalone(key): state_dict.tensors[key].shape for key in component.keys}
    spellings = () if family.diffusers_names else (family.spelling, *family.lora_spellings)
    translations = [Translation(it, shapes) for it in spellings if it]
    for key in filter(state_dict.anatomy.learned.__contains__, component.keys):
        tensor, name = state_dict.tensors[key], component.standalone(key)
        module, loaded = (_LEAF.sub("", it) for it in (name, family.as_loaded(name)))
        if name == "text_projection":  # OpenCLIP multiplies from the other side
            yield Target(module, key, 0, tensor.shape[::-1], is_transposed=True)
            continue
        aliases = [loaded, module, loaded.removeprefix(family.lora_root)]
        if name.endswith(".scale"):
            aliases.append(name)
        pieces = [Piece(alias, range(tensor.rows)) for alias in dict.fromkeys(aliases)]
        pieces += [piece for translation in translations for piece in translation.pieces(loaded, tensor.rows)]
        for piece in (*pieces, *_as_comfy_builds_it(module, tensor.rows)):
            shape = (len(piece.rows), *tensor.shape[1:]) if tensor.shape else ()
            yield Target(piece.name, key, piece.rows.start, shape, piece.swaps_halves)


def _as_comfy_builds_it(module: str, rows: int) -> list[Piece]:
    """The q, k and v pieces into which ComfyUI splits torch's fused `in_proj` as it loads."""
    if not module.endswith(".in_proj") or rows % 3:
        return []
    thirds = [range(n * rows // 3, (n + 1) * rows // 3) for n in range(3)]
    stem = module.removesuffix("in_proj")
    return [
        Piece(stem + name.format(it), third)
        for name in ("to_{}", "{}_proj")
        for it, third in zip("qkv", thirds, strict=True)
    ]


class Targets:
    def __init__(self, state_dict: StateDict) -> None:
        self._texts = text_encoders(state_dict)
        self._models = state_dict.anatomy.of_kind("diffusion")
        self._targets: dict[tuple[Component, str, bool], Target] = {}
        for component in (*self._models, *self._texts):
            own: dict[str, Target] = {}
            targets = list(targets_in(state_dict, component))
            for target in targets:
                own.setdefault(target.key, target)
            for target in (*own.values(), *targets):  # a layer's own name counts before any other layer's alias
                name = without_wrappers(target.module.replace(".", "_").replace("_processor_", "_"), "_")
                self._targets.setdefault((component, name, target.is_bias), target)

        # A layer of another component, such as LTX-2's text projection, goes by its whole key.
        others = (key for it in state_dict.anatomy.components if it.kind in ("other", "vae") for key in it.keys)
        whole = (Target(_LEAF.sub("", key), key, 0, state_dict.tensors[key].shape) for key in others)
        learned = state_dict.anatomy.learned
        self._outside = {(it.module.replace(".", "_"), it.is_bias): it for it in whole if it.key in learned}

    def has_place_for(self, module: ModuleName) -> bool:
        """False for a text encoder's module if there is no text encoder at all."""
        return module.text_encoder is None or bool(self._texts)

    def find(self, module: ModuleName, is_bias: bool) -> list[Target]:
        """A module's possible targets, likeliest first. Trainers number text encoders differently, so shapes decide."""
        components = (self._models or self._texts) if module.text_encoder is None else self._texts
        number = module.text_encoder or 1
        named = [it for it in components if it.prefix and module.spelled.startswith(it.prefix)]
        if module.prefix == "text_encoders.transformer.":  # it names none: ComfyUI takes its last, the largest
            named = components[::-1]
        ordered = [*named, *components[number - 1 : number], *components]
        places = ((component, module.layer, is_bias) for component in ordered)
        found = [self._targets[place] for place in places if place in self._targets]
        outside = self._outside.get((module.canonical, is_bias))
        return found or ([outside] if outside else [])


def text_encoders(state_dict: StateDict) -> list[Component]:
    """The text encoders in the order in which trainers count them: CLIP-L, CLIP-G, then the rest."""

    def rank(component: Component) -> tuple[bool, int]:
        return not component.family.is_a("clip"), sum(state_dict.tensors[key].numel for key in component.keys)

    return sorted(state_dict.anatomy.of_kind("text"), key=rank)
