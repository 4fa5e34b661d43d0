from .. import core
from . import host, schema
from .node import Node, Result
from .schema import STATE_DICT, Output


class Inspect(Node):
    TITLE = "Inspect"
    DESCRIPTION = "Shows the family, components, stacks, parameters, dtypes, metadata and tensors. It reads no weights."
    OUTPUT_NODE = True
    INPUTS = {
        "state_dict": schema.state_dict("The model to describe."),
        "keys": schema.keys("The tensors to list; empty lists all."),
    }
    OUTPUTS = (Output("state_dict", STATE_DICT, "The input, unchanged."), Output("text", "STRING", "The description."))

    def run(self, state_dict: core.StateDict, keys: str) -> Result:
        report = core.inspect(state_dict, keys)
        return report, (state_dict, str(report))


class Hold(Node):
    TITLE = "Hold"
    DESCRIPTION = (
        "Computes the model once and keeps it in RAM, so that the nodes after it can run again without redoing "
        "those before. Merged values stay fp32, at 4 bytes each, unless a Cast comes first."
    )
    INPUTS = {"state_dict": schema.state_dict("The model to compute and keep.")}
    OUTPUTS = (Output("state_dict", STATE_DICT, "The same values, in RAM."),)

    def run(self, state_dict: core.StateDict) -> core.StateDict:
        with host.current().progress(self.label) as progress:
            return core.hold(state_dict, progress=progress)
