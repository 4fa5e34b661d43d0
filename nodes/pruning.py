from typing import Any

from .. import core
from ..core.toolkit import DROPPED, strips
from . import schema
from .node import Node, Result


class Prune(Node):
    TITLE = "Prune"
    DESCRIPTION = (
        "Drops some of a model's blocks, renumbers the rest, and updates config.json and the metadata. "
        "Without retraining this costs quality."
    )
    INPUTS = {
        "state_dict": schema.state_dict("The model to prune."),
        "keep": schema.text(
            "The blocks to keep, counted from 0, as in `0-2,4,26-27`. For several stacks, write one a line, as in "
            "`double_blocks: 0-17`. Clicking the blocks below fills this in.",
            multiline=True,
        ),
        "stack": schema.text(
            "The stack that `target`, or a `keep` with no names, is for. Empty if the model has only one."
        ),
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
        report = core.Report(view={"strips": strips(state_dict, keep, stack, profile, target)})
        if state_dict.anatomy.of_kind("lora") and not keep.strip():
            report.warn("This is a LoRA. Give it the same `keep` as its model.")
        elif not keep.strip() and not target.strip() and report.view["strips"]["stacks"]:
            report.warn("Click the blocks to drop. With none chosen, a run stops here.")
        elif not keep.strip() and target.strip() and profile is None:
            report.warn("`target` needs a `profile`. If Calibrate is connected, run once to see the blocks it picks.")
        else:
            try:
                pruned = core.prune(state_dict, keep, stack, dropped, profile, target)
                report.warnings += pruned.report.warnings
                report.view["strips"]["left"] = {"parameters": pruned.parameters, "bytes": pruned.nbytes}
            except core.WeightloomError as error:
                report.warn(str(error))
        return report, ()
