from typing import Any

from .. import core
from ..core.ops.pruning.prune import DROPPED
from ..core.ops.pruning.stacks import strip_view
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
        "profile": schema.profile("With a `target`, it chooses the blocks of least influence to drop."),
        "target": schema.text(
            "With a profile and an empty `keep`: the number of blocks to keep, or a size such as `11GB`."
        ),
    }

    def run(self, **inputs: Any) -> core.StateDict:
        return core.prune(**inputs, label=self.label)

    def preview(
        self, state_dict: core.StateDict, keep: str, stack: str, dropped: str, profile: core.Profile | None, target: str
    ) -> Result:
        report = core.Report(view={"strip": strip_view(state_dict, stack, profile, target)})
        try:
            if keep.strip():
                core.prune(state_dict, keep, stack, dropped)
        except core.WeightloomError as error:
            report.warn(str(error))
        return report, ()
