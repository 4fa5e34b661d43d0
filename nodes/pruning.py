from collections.abc import Iterable
from typing import Any

from .. import core
from ..core.ops.pruning.prune import DROPPED, choose_stack
from . import schema
from .node import Node, Result


class Prune(Node):
    TITLE = "Prune"
    DESCRIPTION = (
        "Keeps some blocks of a stack, renumbers them, and updates config.json and the metadata. "
        "Without retraining this costs quality."
    )
    INPUTS = {
        "state_dict": schema.state_dict("The model to prune."),
        "keep": schema.text("The blocks to keep, counted from 0, as in `0-2,4,26-27`. Ranges include both ends."),
        "stack": schema.text("The stack, such as `double_blocks`. It may be empty if the model has only one."),
        "dropped": schema.choice(
            "`remove` discards them. `average` counts a kept block and those dropped after it equally. "
            "`fold` mixes each in turn half and half into the kept block before it.",
            DROPPED,
        ),
    }

    def run(self, **inputs: Any) -> core.StateDict:
        return core.prune(**inputs, label=self.label)

    def preview(self, state_dict: core.StateDict, stack: str, **_: Any) -> Result:
        """Every stack with the size of each block, whatever `keep` says."""
        tensors, anatomy = state_dict.tensors, state_dict.anatomy

        def sizes(keys: Iterable[str]) -> dict[str, int]:
            learned = (tensors[key].numel for key in keys if key in anatomy.learned)
            return {"parameters": sum(learned), "bytes": sum(tensors[key].nbytes for key in keys)}

        try:
            chosen = choose_stack(state_dict, stack).name
        except core.WeightloomError:
            chosen = None
        stacks = [
            {"name": it.name, "blocks": [{"number": number, **sizes(keys)} for number, keys in it.blocks.items()]}
            for it in anatomy.stacks
            if it.name == chosen or (it.depth > 1 and it.component.kind != "vae")
        ]
        return core.Report(view={"strip": {"stacks": stacks, "chosen": chosen, **sizes(tensors)}}), ()
