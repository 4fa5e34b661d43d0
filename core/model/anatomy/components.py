"""Splitting a checkpoint into its diffusion model, text encoders and VAE."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from ...basics import limits
from ...families import Family, detect_family
from ..prefixes import checkpoint_prefix, encoder_prefix, lone_model_prefix


@dataclass(frozen=True, eq=False)
class Component:
    kind: str  # diffusion, text, vae, lora, ema or other
    prefix: str
    family: Family
    keys: tuple[str, ...]

    def bare(self, key: str) -> str:
        return key[len(self.prefix) :]

    @cached_property
    def model_prefix(self) -> str:
        """Where the network itself begins."""
        return encoder_prefix(self.prefix, self.keys) if self.prefix and self.kind == "text" else self.prefix

    def standalone(self, key: str) -> str:
        """A key as it is spelled in a file that holds only this component."""
        return key.removeprefix(self.model_prefix if key.startswith(self.model_prefix) else self.prefix)

    def __str__(self) -> str:
        return f"{self.kind} ({self.prefix})" if self.prefix else self.kind


def find_components(keys: list[str], learned: frozenset[str]) -> list[Component]:
    family = detect_family(keys, "lora")
    if family.is_known:
        return [Component("lora", "", family, tuple(keys))]

    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for key in keys:
        groups[checkpoint_prefix(key)].append(key)
    limits.enforce(len(groups), limits.COMPONENTS, "components", "The model")
    loose = groups.pop(("", ""), [])
    components = [
        Component(kind, prefix, detect_family([key[len(prefix) :] for key in members], kind), tuple(members))
        for (kind, prefix), members in groups.items()
    ]
    weights = [key for key in loose if key in learned]
    if weights and not any(component.kind == "diffusion" for component in components):
        components.insert(0, _unprefixed(loose, weights))
        loose = [key for key in loose if not key.startswith(components[0].prefix)]
    if loose:
        components.append(Component("other", "", detect_family([], "other"), tuple(loose)))
    return components


def _unprefixed(keys: list[str], weights: list[str]) -> Component:
    """A model on its own. If no family claims it, it is taken for a diffusion model."""
    prefix = lone_model_prefix(weights)
    family = detect_family([key[len(prefix) :] for key in weights], None)
    if family.kind == "text":  # there, `model.` is part of the name
        prefix = ""
    return Component(family.kind, prefix, family, tuple(key for key in keys if key.startswith(prefix)))
