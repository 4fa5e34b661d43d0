"""Choosing the stack to prune, and describing the choice to the editor."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from ...anatomy import Stack
from ...errors import WeightloomError
from ...profiles.profile import Profile
from ...state_dict import StateDict
from ...wording import ranges_text, some
from .to_target import blocks_for_target


def choose_stack(state_dict: StateDict, name: str) -> Stack:
    """By its full name, or by its last segments if those fit only one."""
    stacks, name = state_dict.anatomy.stacks, name.strip().strip(".")
    found = [stack for stack in stacks if name in (stack.name, stack.bare_name)]
    found = found or [stack for stack in stacks if not name or stack.name.endswith(f".{name}")]
    found = found or [stack for stack in stacks if name.endswith(f"diffusion_model.{stack.bare_name}")]
    if len(found) == 1:
        return found[0]
    if not stacks:
        raise WeightloomError(f"{state_dict.name} has no numbered, repeated blocks to prune. Inspect lists its keys.")
    problem = "has several stacks" if found else f"has no stack `{name}`"
    raise WeightloomError(f"{state_dict.name} {problem}. Set `stack` to one of: {listing(found or stacks)}.")


def listing(stacks: Sequence[Stack]) -> str:
    return some([f"{stack.name} (blocks {ranges_text(stack.blocks)})" for stack in stacks], 40)


def strip_view(state_dict: StateDict, name: str, profile: Profile | None, target: str) -> dict[str, Any]:
    """Every stack with the size and influence of each block. What is wrong with the inputs, the run will say."""
    tensors, anatomy = state_dict.tensors, state_dict.anatomy

    def sizes(keys: Iterable[str]) -> dict[str, int]:
        learned = (tensors[key].numel for key in keys if key in anatomy.learned)
        return {"parameters": sum(learned), "bytes": sum(tensors[key].nbytes for key in keys)}

    view: dict[str, Any] = {"chosen": None, "influence": {}, **sizes(tensors)}
    with suppress(WeightloomError):
        chosen = choose_stack(state_dict, name)
        view["chosen"] = chosen.name
        if profile:
            view["influence"] = profile.block_influence(state_dict, chosen)
            view["picked"] = blocks_for_target(state_dict, chosen, profile, target)
    view["stacks"] = [
        {"name": stack.name, "blocks": [{"number": number, **sizes(keys)} for number, keys in stack.blocks.items()]}
        for stack in anatomy.stacks
        if stack.name == view["chosen"] or (stack.depth > 1 and stack.component.kind != "vae")
    ]
    return view
