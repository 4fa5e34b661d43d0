"""The fields that describe an architecture. Only what keys cannot tell belongs here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from .spellings.table import Spelling, SpellingRule
from .stack_facts import StackFacts, facts_for


class InComfy(Enum):
    LOADS = "loads"
    CONVERTS = "converts"  # renames the keys as it loads, and loses any scales on the way
    FAILS = "fails"  # does not know this spelling


# What one entry of a `BlockList` covers:
#   a slice: the main blocks in it, with a number each
#   a family's id: the text encoders of that family, or with "" all of them
#   a tuple: the layers outside the blocks whose names begin with one of its texts
Slot = slice | str | tuple[str, ...]


@dataclass(frozen=True)
class BlockList:
    """What the numbers of a list that people share stand for, in a model of this depth."""

    name: str
    depth: int | None
    slots: tuple[Slot, ...]


@dataclass(frozen=True, eq=False)
class Family:
    """One architecture. Layers are named by runs of whole segments, such as `attn.gate`, without any prefix."""

    id: str
    name: str
    # Runs that must all occur, with `N` for numbers. `a|b` is either; `^` ties a run to the key's start.
    marks: tuple[str, ...] = ()
    kind: str = "diffusion"
    # Further marks: the end of a key, and its shape. None is any size.
    shapes: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)
    # Whole keys that it may lack, but never has in another shape: relatives with the same names differ in these.
    fixed_shapes: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)
    lacks: tuple[str, ...] = ()  # runs, written as marks are, that only other models have
    wins_over: tuple[str, ...] = ()  # the ids of other families whose marks it has too
    variant_of: tuple[str, ...] = ()  # set by `variant`; it wins over these as well
    is_untried: bool = False  # known from the source of a ComfyUI that is newer than any we run

    counted: str = ""  # globs, with `|` between them: the stacks that ComfyUI builds at any depth. The rest are fixed
    stacks: tuple[StackFacts, ...] = ()

    spared: tuple[str, ...] = ()  # linear layers inside blocks that 8 bits would harm: `@linear` leaves them out
    no_scales: tuple[str, ...] = ()  # layers that ComfyUI would load wrongly with a scale
    no_packing: tuple[str, ...] = ()  # layers by whose width ComfyUI tells the model
    honours_scales: bool = True  # false if ComfyUI drops them on every layer
    no_blocks: tuple[str, ...] = ()  # further layers that ComfyUI would use as they lie in a GGUF, without decoding
    blocks_in_convolutions: bool = False  # every weight of four dimensions may be in GGUF's blocks
    in_gguf: str = "flux"  # a `general.architecture` that ComfyUI-GGUF accepts; empty if it cannot load the family

    spelling: Spelling | SpellingRule | None = None  # between diffusers' names and ComfyUI's
    lora_spellings: tuple[Spelling, ...] = ()  # further tables, for the names in LoRAs only
    renamed_on_load: Mapping[str, str] = field(default_factory=dict)  # from pieces of its maker's names to ComfyUI's
    lora_root: str = ""  # a part of the model within which some trainers name its layers
    diffusers_names: bool = False
    in_comfy: InComfy = InComfy.LOADS
    norm_leaf: str = "weight"  # what released files call the weight of a `*_norm` module

    latents: str = ""  # a diffusion model and a VAE that work together have the same word here
    vae_prefix: str = "vae."
    encoders: Mapping[str, str] = field(default_factory=dict)  # where its checkpoints keep each, by its family's id
    honours_encoder_scales: bool = True  # in its checkpoints
    outside: tuple[str, ...] = ()  # the starts of its keys that a checkpoint keeps outside its prefix

    image_input: str = ""  # the weight that gains input channels in inpainting models
    block_lists: tuple[BlockList, ...] = ()
    with_first_block: tuple[str, ...] = ()  # layers outside the blocks that a list's first number covers too
    with_last_block: tuple[str, ...] = ()

    # Of a text encoder.
    tokenizer: str = ""  # the key under which its file must hold one
    clip_type: str = "stable_diffusion"  # a `type` with which ComfyUI loads it alone; empty if there is none
    tied: Mapping[str, str] = field(default_factory=dict)  # the end of a key that some files repeat, and its original
    in_checkpoints: Mapping[str, str] = field(default_factory=dict)  # starts of keys that a checkpoint renames

    @property
    def is_known(self) -> bool:
        return bool(self.marks)

    @property
    def is_convertible(self) -> bool:
        """True if To Comfy Keys can give it ComfyUI's names."""
        return self.diffusers_names and self.spelling is not None

    def is_a(self, id: str) -> bool:
        return id == self.id or id in self.variant_of

    def as_loaded(self, key: str) -> str:
        for old, new in self.renamed_on_load.items():
            key = key.replace(old, new)
        return key

    def spares(self, key: str) -> bool:
        return _names_any(key, self.spared + self.no_scales)

    def takes_scale(self, key: str) -> bool:
        return self.honours_scales and not _names_any(key, self.no_scales)

    def takes_packing(self, key: str) -> bool:
        return not _names_any(key, self.no_packing)

    def takes_blocks(self, key: str) -> bool:
        """True if ComfyUI-GGUF decodes this layer. It does decode a text encoder's `no_scales`: embeddings and head."""
        return not _names_any(key, self.no_blocks + (() if self.kind == "text" else self.no_scales))

    def stack(self, name: str) -> StackFacts:
        return facts_for(name, self.stacks, self.counted if self.is_known else "*")

    def variant(self, id: str, name: str, *marks: str, **changes: Any) -> "Family":
        """Derive a family that has further marks, and wins over this one."""
        changes["wins_over"] = (*self.wins_over, *changes.get("wins_over", ()))
        changes["shapes"] = {**self.shapes, **changes.get("shapes", {})}
        return replace(
            self, id=id, name=name, marks=(*self.marks, *marks), variant_of=(self.id, *self.variant_of), **changes
        )

    def in_diffusers(self, in_comfy: InComfy, *marks: str, **changes: Any) -> "Family":
        """Derive this family under diffusers' names. `changes` must restate any layer or stack that they rename."""
        rivals = [name for rival in self.wins_over + self.variant_of for name in (rival, f"{rival}.diffusers")]
        changes["wins_over"] = (*rivals, *changes.get("wins_over", ()))
        usual: dict[str, Any] = {
            "id": f"{self.id}.diffusers",
            "counted": self.counted and "*",
            "shapes": {},
            "variant_of": (),
            "lora_spellings": (),
        }
        return replace(self, marks=marks, diffusers_names=True, in_comfy=in_comfy, block_lists=(), **usual | changes)

    def __str__(self) -> str:
        return f"{self.name} (diffusers names)" if self.diffusers_names else self.name


def encoders(*ids: str, under: str = "text_encoders.", **renamed: str) -> dict[str, str]:
    """The usual prefixes of text encoders in a checkpoint, by family id. `renamed` gives an id another name there."""
    return {id: f"{under}{name}.transformer." for id, name in ({id: id for id in ids} | renamed).items()}


def _names_any(key: str, runs: tuple[str, ...]) -> bool:
    return any(f".{run}." in f".{key}." for run in runs)
