"""Splitting a checkpoint into its diffusion model, text encoders and VAE."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from ...basics import limits
from ...families import Family, Shapes, detect_family
from ...families.lora import LORA
from ..prefixes import checkpoint_prefix, encoder_prefix, lone_model_prefix, tokenizer_prefix, with_start_replaced


@dataclass(frozen=True, eq=False)
class Component:
    kind: str  # diffusion, text, vae, lora, ema or other
    prefix: str
    family: Family
    keys: tuple[str, ...]

    def bare(self, key: str) -> str:
        """Strip the prefix from a key. A tokenizer's key may lie outside the prefix, and keeps its last segment."""
        return key.removeprefix(self.prefix) if key.startswith(self.prefix) else key.rpartition(".")[2]

    @cached_property
    def model_prefix(self) -> str:
        """The prefix of the network itself, which for a text encoder may include a wrapper."""
        return encoder_prefix(self.prefix, self.keys) if self.prefix and self.kind == "text" else self.prefix

    def standalone(self, key: str) -> str:
        """A key as it is spelled in a file that holds only this component."""
        if not (self.prefix and key.startswith(self.model_prefix)):
            return self.bare(key)
        in_files = {there: here for here, there in self.family.in_checkpoints.items()}
        return with_start_replaced(key.removeprefix(self.model_prefix), in_files)

    def __str__(self) -> str:
        return f"{self.kind} ({self.prefix})" if self.prefix else self.kind


def find_components(shapes: Shapes, learned: frozenset[str]) -> list[Component]:
    family = detect_family(shapes, "lora")
    if family.is_known or _is_newer_peft_adapter(shapes):
        return [Component("lora", "", family if family.is_known else LORA, tuple(shapes))]

    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for key in shapes:
        groups[checkpoint_prefix(key)].append(key)
    limits.enforce(len(groups), limits.COMPONENTS, "components", "The model")
    loose = groups.pop(("", ""), [])
    components = [_component(shapes, kind, prefix, keys) for (kind, prefix), keys in groups.items()]

    weights = [key for key in loose if key in learned]
    if weights and not any(component.kind == "diffusion" for component in components):
        main = _unprefixed(shapes, loose, weights)
        if main.kind == "vae" and list(groups) == [("vae", "vae.")]:  # MMAudio's has a part of that name
            return [replace(main, keys=tuple(shapes))]
        components.insert(0, main)
    components = [_with_tokenizer(component, loose) for component in components]
    taken = {key for component in components for key in component.keys}
    if others := tuple(key for key in loose if key not in taken):
        components.append(Component("other", "", detect_family({}, "other"), others))
    return components


def _is_newer_peft_adapter(shapes: Shapes) -> bool:
    """True if all keys have PEFT's prefix and none is a norm. A whole model with that prefix has norms."""
    return bool(shapes) and all(
        key.startswith("base_model.") and not (len(shape) == 1 and key.endswith((".weight", ".scale")))
        for key, shape in shapes.items()
    )


def _component(shapes: Shapes, kind: str, prefix: str, keys: list[str]) -> Component:
    return Component(kind, prefix, detect_family({key[len(prefix) :]: shapes[key] for key in keys}, kind), tuple(keys))


def _unprefixed(shapes: Shapes, keys: list[str], weights: list[str]) -> Component:
    """The component of a file that holds one model. If no family claims it, it is taken for a diffusion model."""
    prefix = lone_model_prefix(weights)
    family = detect_family({key[len(prefix) :]: shapes[key] for key in keys if key.startswith(prefix)}, None)
    if family.kind == "text":  # there, `model.` is part of the name
        prefix = ""
    return Component(family.kind, prefix, family, tuple(key for key in keys if key.startswith(prefix)))


def _with_tokenizer(component: Component, loose: list[str]) -> Component:
    if component.kind != "text" or not component.prefix or not component.family.tokenizer:
        return component
    key = tokenizer_prefix(component.prefix) + component.family.tokenizer
    return replace(component, keys=(*component.keys, key)) if key in loose else component
