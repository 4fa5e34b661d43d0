from typing import Any

from .. import core, host
from ..core.ops.pruning.prune import DROPPED
from ..core.ops.pruning.strips import strips
from ..host.links import AWAITED
from . import schema
from .bridges import Bridge
from .node import Node, Result
from .profiles import Calibrate
from .schema import STATE_DICT, Input, Output


class Prune(Node):
    TITLE = "Prune"
    DESCRIPTION = (
        "Drops some of a model's blocks, renumbers the rest, and updates config.json and the metadata. "
        "It costs quality, and Repair wins some of that back."
    )
    INPUTS = {
        "state_dict": schema.state_dict("The model to prune."),
        "keep": schema.text(
            "The blocks to keep, counted from 0, as in `0-2,4,26-27`. For several stacks, write one a line, as in "
            "`double_blocks: 0-17`. Clicking the blocks below fills this in.",
            multiline=True,
        ),
        "stack": schema.text("The stack that a `keep` with no names is for. It also limits `target` to that stack."),
        "dropped": schema.choice(
            "`remove` discards them. `average` counts a kept block and those dropped after it equally. "
            "`fold` mixes each in turn half and half into the kept block before it.",
            DROPPED,
        ),
        "profile": schema.profile("With a `target`, it chooses the blocks of least influence to drop."),
        "target": schema.text(
            "With a profile and an empty `keep`: the number of blocks to keep, a share such as `90%`, "
            "or a file size such as `11GB` or `8GB in fp8`."
        ),
        "as_listed": schema.switch("Lets `keep` repeat blocks and change their order, as in `0-9, 5-14`.", False),
    }

    def run(self, **inputs: Any) -> core.StateDict:
        return core.prune(**inputs, label=self.label)

    def preview(
        self,
        state_dict: core.StateDict,
        keep: str,
        stack: str,
        dropped: str,
        profile: core.Profile | None,
        target: str,
        as_listed: bool,
    ) -> Result:
        report = core.Report(view={"strips": strips(state_dict, keep, stack, profile, target, as_listed)})
        if state_dict.anatomy.of_kind("lora") and not keep.strip():
            report.warn("This is a LoRA. Give it the same `keep` as its model.")
        elif not keep.strip() and not target.strip() and report.view["strips"]["stacks"]:
            report.warn("Click the blocks to drop. With none chosen, a run stops here.")
        elif not keep.strip() and profile is None and "profile" in self.prompt.get(self.node_id, {}).get(AWAITED, ()):
            report.view["strips"]["waiting"] = "Run once to see which blocks the profile picks."
        else:
            try:
                pruned = core.prune(state_dict, keep, stack, dropped, profile, target, as_listed)
                report.warnings += pruned.report.warnings
                report.view["strips"]["left"] = {"parameters": pruned.parameters, "bytes": pruned.nbytes}
            except core.WeightloomError as error:
                report.warn(str(error))
        return report, ()


class Repair(Bridge):
    TITLE = "Repair"
    DESCRIPTION = (
        "Samples the original with your prompts, and adjusts the blocks that Prune kept to stand in for those it "
        "dropped. The model stays as small."
    )
    INPUTS = {
        "state_dict": schema.state_dict("The model as it leaves Prune."),
        "original": Input(
            f"MODEL,{STATE_DICT}", "The model before Prune, as a MODEL or a state dict.", is_required=True
        ),
        **{name: it for name, it in Calibrate.INPUTS.items() if name != "model"},
        "positive": Input(
            "CONDITIONING", "Prompts like yours. Join several with Conditioning (Combine).", is_required=True
        ),
        "latent_image": Input(
            "LATENT", "An empty latent. For a video model, keep it to a few frames.", is_required=True
        ),
        "steps": schema.number(
            "The least for a picture. Some get up to three more, to meet other timesteps.", 6, 4, 200
        ),
        "samples": schema.number(
            "The number of pictures to learn from. There is at least one for each prompt.", 4, 1, 256
        ),
    }
    OUTPUTS = (
        Output("state_dict", STATE_DICT, "The repaired model."),
        Output("lora", STATE_DICT, "The change alone. Bake LoRA puts it on the pruned model, with no sampling."),
    )

    def run(self, **inputs: Any) -> Result:
        from ..host.comfy.repairing import sample_and_repair

        model, lora = sample_and_repair(**inputs, label=self.label)
        host.session().last_runs.remember(self.prompt, self.node_id, (model.outline(), lora.outline()))
        return model.report, (model, lora)
