"""A model's outermost blocks, in the order in which data passes through them."""

import re
from dataclasses import dataclass

from .stacks import Stack

_EXIT = re.compile(
    r"(model\.)?(final|head|lm_head|out\.|output|norm\.|norm_out|ln_f|conv_(norm_)?out|scale_shift|unpatch|\w*proj_out)"
)


@dataclass(frozen=True, eq=False)
class Block:
    stack: Stack
    number: int | None  # None for a UNet's middle, which people count as one block
    keys: tuple[str, ...]

    @property
    def is_in_trunk(self) -> bool:
        return not self.stack.facts.is_side

    def __str__(self) -> str:
        name = self.stack.bare_name if self.stack.component.kind == "diffusion" else self.stack.name
        return name if self.number is None else f"{name}.{self.number}"


def outer_blocks(stacks: list[Stack]) -> list[Block]:
    names = {stack.name for stack in stacks}
    positions = {component: index for index, component in enumerate(dict.fromkeys(it.component for it in stacks))}

    def is_outermost(stack: Stack) -> bool:
        return not any(stack.name[: match.start()] in names for match in re.finditer(r"\.[0-9]+(\.|$)", stack.name))

    def place(stack: Stack) -> tuple[bool, int, bool, str]:
        component = stack.component
        return component.kind != "diffusion", positions[component], stack.facts.is_late, stack.name

    blocks = []
    for stack in sorted(filter(is_outermost, stacks), key=place):
        if stack.facts.is_one_block:
            blocks.append(Block(stack, None, tuple(key for keys in stack.blocks.values() for key in keys)))
        else:
            blocks += [Block(stack, number, keys) for number, keys in stack.blocks.items()]
    return blocks


def is_exit(name: str) -> bool:
    """Whether a layer outside the blocks comes after them. `name` is without the component's prefix."""
    return bool(_EXIT.match(name))


def layer_kind(block: Block, key: str) -> str:
    """A layer's name within its block: `self_attn.q` for `blocks.3.self_attn.q.weight`."""
    inner = re.sub(r"^([0-9]+\.|\w*(blocks|attentions|resnets|layer)\.[0-9]+\.)+", "", block.stack.inner(key))
    return re.sub(r"\.(weight|bias|scale)$", "", inner)
