"""What the editor draws on Prune: a strip of blocks for each stack."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...model.anatomy import Stack
from ...model.profile import Profile
from ...model.state_dict import StateDict
from .keep_list import keep_by_stack
from .prune import kept_for_target
from .stacks import choose_stack, kept_blocks


def strips(
    state_dict: StateDict, keep: str, stack: str, profile: Profile | None, target: str, as_listed: bool = False
) -> dict[str, Any]:
    """The data for the strips. Errors in the inputs are ignored here, since `prune` reports them."""
    tensors, anatomy = state_dict.tensors, state_dict.anatomy
    kept, is_understood = _kept(state_dict, keep, stack, profile, target, as_listed)
    namesakes = Counter(it.bare_name for it in anatomy.stacks)

    def size(keys: Iterable[str]) -> int:
        return sum(tensors[key].nbytes for key in keys)

    def strip(stack: Stack) -> dict[str, Any]:
        influence = {}
        with suppress(WeightloomError):
            influence = profile.block_influence(state_dict, stack) if profile else {}
        blocks = [
            {
                "number": n,
                "is_kept": n in kept.get(stack, stack.blocks),
                "influence": influence.get(n),
                "bytes": size(it),
            }
            for n, it in stack.blocks.items()
        ]
        return {"name": stack.bare_name if namesakes[stack.bare_name] == 1 else stack.name, "blocks": blocks}

    stacks = [] if anatomy.of_kind("lora") else anatomy.stacks  # a LoRA's `keep` counts its model's blocks, not its own
    shown = [it for it in stacks if it in kept or (it.depth > 1 and not it.facts.fixed_because)]
    shown.sort(key=lambda it: it.component.kind != "diffusion")
    return {
        "stacks": list(map(strip, shown)),
        "listed": sum(len(kept.get(it, it.blocks)) for it in shown) if as_listed else None,
        "needs_names": len(anatomy.stacks) > 1,
        "stands_for": keep if is_understood else None,  # a click writes all of `keep` anew, and must lose nothing
        "parameters": state_dict.parameters,
    }


def _kept(
    state_dict: StateDict, keep: str, stack: str, profile: Profile | None, target: str, as_listed: bool
) -> tuple[dict[Stack, list[int]], bool]:
    """The blocks that the valid lines of `keep` list, and whether every line was valid."""
    kept, lines = {}, None
    with suppress(WeightloomError):
        if not keep.strip():
            return kept_for_target(state_dict, stack, profile, target, "remove", Report()), True
        for name, text in (lines := keep_by_stack(keep, stack)):
            with suppress(WeightloomError):
                chosen = choose_stack(state_dict, name)
                kept[chosen] = kept_blocks(text, chosen, state_dict, as_listed)
    return kept, not keep.strip() or (lines is not None and len(kept) == len(lines))
