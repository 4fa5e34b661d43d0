from typing import Any

from .. import core
from ..core.ops.merging.lineup import ON_MISMATCH
from . import schema
from .node import Node

_NUMBERS = range(1, 9)
_LINING_UP = {
    "keys": schema.keys("The tensors to merge; the rest come from the first model. Empty means all."),
    "on_mismatch": schema.choice(
        "For a weight that another model lacks or has in another shape: `stop` the run, or `keep_first`, "
        "which gives that model's share to the first.",
        ON_MISMATCH,
    ),
}


def _connected(inputs: dict[str, Any]) -> tuple[dict[str, core.StateDict], list[Any]]:
    """Take the numbered models and their weights out of `inputs`."""
    slots = [(f"state_dict_{n}", inputs.pop(f"state_dict_{n}"), inputs.pop(f"weight_{n}")) for n in _NUMBERS]
    slots = [slot for slot in slots if slot[1] is not None]
    return {name: model for name, model, _ in slots}, [weight for _, _, weight in slots]


class Merge(Node):
    TITLE = "Merge"
    DESCRIPTION = "The weighted sum of up to 8 models, in fp32. Key names, dtypes and metadata are the first model's."
    INPUTS = {
        "state_dict_1": schema.state_dict("The first model. It gives the key names, and everything outside `keys`."),
        **{f"state_dict_{n}": schema.state_dict("Another model.", is_required=False) for n in _NUMBERS[1:]},
        **{
            f"weight_{n}": schema.number(f"How much of state_dict_{n}. At 0 it is not read.", 1.0, -10, 10)
            for n in _NUMBERS
        },
        "normalize": schema.switch("Divide the weights by their sum, so that 1 and 3 mean 25% and 75%.", True),
        **_LINING_UP,
    }

    def run(self, **inputs: Any) -> core.StateDict:
        return core.merge(*_connected(inputs), **inputs, label=self.label)
