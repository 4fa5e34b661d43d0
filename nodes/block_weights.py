from typing import Any

from .. import core
from ..core.basics.wording import counted
from ..core.ratios import per_key
from ..core.ratios.bars import curve_view
from ..core.ratios.rules import LIMIT
from ..host.sweeps.fields import has_fields
from . import schema
from .node import Node, Result
from .schema import BLOCK_WEIGHTS, Output


class BlockWeights(Node):
    TITLE = "Block Weights"
    DESCRIPTION = "A number for each block. It plugs into any weight, share or strength input."
    INPUTS = {
        "rules": schema.text(
            "One `selector = value` a line; the last match wins. A value is a number, a ramp such as `0 -> 1`, or a "
            "preset such as GRAD_V. Or paste a list of numbers. `#` starts a comment.",
            multiline=True,
        ),
        "default": schema.number("For every tensor that no rule matches.", 0.5, -LIMIT, LIMIT),
        "state_dict": schema.state_dict("A model to check the rules against, and to draw their curve for.", False),
    }
    OUTPUTS = (Output("block_weights", BLOCK_WEIGHTS, "Wire it into a weight, share or strength."),)

    def run(self, rules: str, default: float, state_dict: core.StateDict | None) -> Result:
        weights = core.BlockWeights(rules, default)
        report = core.Report([("Rules", f"{counted(len(weights.rules), 'rule')}, else {default:g}")])
        if state_dict is not None:
            per_key(weights, state_dict, "Values", report)
        return report, (weights,)

    @classmethod
    def check(cls, widgets: dict[str, Any]) -> None:
        if not has_fields(rules := widgets.get("rules", "")):
            core.BlockWeights(rules)

    def preview(self, rules: str, default: float, state_dict: core.StateDict | None) -> Result:
        return core.Report(view={"curve": curve_view(core.BlockWeights(rules, default), state_dict)}), ()
