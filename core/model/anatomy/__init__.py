"""What keys and shapes tell about a model: its components, its stacks of blocks, and what each tensor is."""

from collections.abc import Mapping
from functools import cached_property

from ..tensor import LazyTensor
from .blocks import Block, is_exit, outer_blocks
from .components import Component, find_components
from .lora_bases import Reading, likeliest_readings
from .lora_names import lora_alphas, lora_stacks
from .roles import PREDICTION_MARKER, is_integer_matrix, is_learned, is_linear, is_marker
from .stacks import Stack, find_stacks

__all__ = ["Anatomy", "Block", "Component", "Stack"]


class Anatomy:
    def __init__(self, tensors: Mapping[str, LazyTensor], components: list[Component] | None = None) -> None:
        self._tensors, self._components = tensors, components

    @cached_property
    def learned(self) -> frozenset[str]:
        """The keys that may be merged or cast."""
        learned = frozenset(key for key, tensor in self._tensors.items() if is_learned(key, tensor))
        return learned - lora_alphas(self._tensors)

    @cached_property
    def integer_matrices(self) -> list[str]:
        """The keys of 8-bit integer matrices. They pass through unchanged, but may be weights in an unknown packing."""
        return [key for key, tensor in self._tensors.items() if is_integer_matrix(tensor)]

    @cached_property
    def integer_weights(self) -> list[str]:
        """The integer matrices that are surely codes: those named as a layer's weight, or as GPT-OSS's experts."""
        return [key for key in self.integer_matrices if key.endswith((".weight", "_proj_blocks"))]

    @cached_property
    def markers(self) -> list[str]:
        """The keys, outside any prefix, that tell a sampler what the diffusion model predicts."""
        return [key for key in self._tensors if PREDICTION_MARKER.fullmatch(key)]

    @cached_property
    def beside_diffusion(self) -> list[str]:
        """The keys that belong to the diffusion model but never take its prefix, markers included."""
        starts = tuple(start for component in self.of_kind("diffusion") for start in component.family.outside)
        return self.markers + [key for key in self._tensors if key.startswith(starts)]

    @cached_property
    def marker_names(self) -> frozenset[str]:
        """The names of all markers, including those inside the diffusion model, without its prefix."""
        inside = (component.bare(key) for component in self.of_kind("diffusion") for key in component.keys)
        return frozenset(filter(is_marker, (*self.markers, *inside)))

    @cached_property
    def components(self) -> list[Component]:
        return self._components or find_components({key: it.shape for key, it in self._tensors.items()}, self.learned)

    @cached_property
    def lora_readings(self) -> list[Reading]:
        return likeliest_readings(self._tensors) if self.of_kind("lora") else []

    @cached_property
    def component_of(self) -> dict[str, Component]:
        return {key: component for component in self.components for key in component.keys}

    @cached_property
    def stacks(self) -> list[Stack]:
        return [stack for component in self.components for stack in find_stacks(component, self._tensors)]

    @cached_property
    def numbers(self) -> dict[str, dict[str, int]]:
        """For each stack, the block that each of its keys is in. A LoRA's stacks go by their names without dots."""
        if self.of_kind("lora"):
            stacks = lora_stacks(self._tensors).items()
            return {name: {key: int(key[place]) for key, place in places.items()} for name, places in stacks}
        return {it.name: {key: block for block, keys in it.blocks.items() for key in keys} for it in self.stacks}

    @cached_property
    def blocks(self) -> list[Block]:
        """The outermost blocks, the diffusion model's first."""
        return outer_blocks(self.stacks)

    @cached_property
    def block_of(self) -> dict[str, Block]:
        return {key: block for block in self.blocks for key in block.keys}

    @cached_property
    def trunk(self) -> list[Block]:
        """The main component's blocks, less side branches such as refiners."""
        return [it for it in self.blocks if it.is_in_trunk and it.stack.component is self.blocks[0].stack.component]

    @cached_property
    def ends(self) -> dict[str, list[str]]:
        """`@entry` and `@exit`: the main component's weights before its blocks, and after them."""
        ends: dict[str, list[str]] = {"@entry": [], "@exit": []}
        if self.blocks:
            main = self.blocks[0].stack.component
            for key in main.keys:
                if key in self.learned and key not in self.block_of:
                    ends["@exit" if is_exit(main.bare(key)) else "@entry"].append(key)
        return ends

    @cached_property
    def matrices(self) -> frozenset[str]:
        """The weights of all linear layers."""
        return frozenset(key for key in self.learned if is_linear(key, self._tensors[key]))

    @cached_property
    def linear(self) -> frozenset[str]:
        """`@linear`: the linear weights inside repeated blocks, less those that the family spares."""
        return frozenset(
            key
            for stack in self.stacks
            for keys in stack.blocks.values()
            for key in keys
            if key in self.matrices and not stack.component.family.spares(stack.component.bare(key))
        )

    @cached_property
    def uneven_shares(self) -> dict[Component, float]:
        """For each component, the share of its values that are in `@linear` layers whose width 256 does not divide."""
        shares = {}
        for component in self.components:
            tensors = {key: self._tensors[key] for key in component.keys}
            uneven = sum(it.numel for key, it in tensors.items() if key in self.linear and it.shape[-1] % 256)
            shares[component] = uneven / max(sum(it.numel for it in tensors.values()), 1)
        return shares

    def of_kind(self, kind: str) -> list[Component]:
        return [component for component in self.components if component.kind == kind]
