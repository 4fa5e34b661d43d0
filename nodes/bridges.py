"""Nodes that hand models to ComfyUI, or take them from it. Each imports the host only when it runs."""

from .. import core
from . import schema
from .node import Node, Result
from .schema import Output


class ToModel(Node):
    TITLE = "To Model"
    DESCRIPTION = "Builds a MODEL for a sampler, with no file written. It stops if a weight is missing or misshapen."
    NEEDS_COMFY = True
    INPUTS = {"state_dict": schema.state_dict("A diffusion model, or a checkpoint that has one.")}
    OUTPUTS = (Output("model", "MODEL", "The same as the stock loader would make from the saved file."),)

    def run(self, state_dict: core.StateDict) -> Result:
        from .comfy.loaders import load_model

        report = core.Report()
        return report, (load_model(state_dict, self.label, report),)
