from typing import Any

from .. import core
from ..core.ops.merging.lineup import ON_MISMATCH
from ..core.ops.merging.methods import BLENDS, DELTAS, DIFFERENCES
from . import schema
from .node import Node
from .schema import Input

_NUMBERS, _PARENTS = range(1, 9), range(1, 5)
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


def _numbered(first: str, others: str) -> dict[str, Input]:
    return {
        "state_dict_1": schema.state_dict(first),
        **{f"state_dict_{n}": schema.state_dict(others, is_required=False) for n in _NUMBERS[1:]},
        **{
            f"weight_{n}": schema.weight(f"How much of state_dict_{n}. It does nothing while that is empty.", 1.0)
            for n in _NUMBERS
        },
    }


class Merge(Node):
    TITLE = "Merge"
    DESCRIPTION = "The weighted sum of up to 8 models, in fp32. Key names and metadata are the first model's."
    INPUTS = {
        **_numbered("The first model. It gives the key names, and everything outside `keys`.", "Another model."),
        "normalize": schema.switch("Divide the weights by their sum, so that 1 and 3 mean 25% and 75%.", True),
        **_LINING_UP,
    }

    def run(self, **inputs: Any) -> core.StateDict:
        return core.merge(*_connected(inputs), **inputs, label=self.label)


class Blend(Node):
    TITLE = "Blend"
    DESCRIPTION = "Mixes two models by B's share. Block lists from other tools belong here, through Block Weights."
    INPUTS = {
        "state_dict_a": schema.state_dict("Model A. It gives the key names, and everything outside `keys`."),
        "state_dict_b": schema.state_dict("Model B."),
        "share_b": schema.weight("0 is all A, 1 is all B.", 0.5),
        "method": schema.choice("`slerp` follows the arc between two tensors, which keeps their length.", BLENDS),
        **_LINING_UP,
    }

    def run(self, **inputs: Any) -> core.StateDict:
        return core.blend(**inputs, label=self.label)


class AddDifference(Node):
    TITLE = "Add Difference"
    DESCRIPTION = "A + strength (B - C): gives A what B learned since C."
    INPUTS = {
        "state_dict_a": schema.state_dict("The model to add to. It gives the key names."),
        "state_dict_b": schema.state_dict("The fine-tune that has what you want."),
        "state_dict_c": schema.state_dict("The model that B was tuned from."),
        "strength": schema.weight("1 adds the whole difference, 0 nothing, below 0 takes it away.", 1.0),
        "method": schema.choice(
            "`train_difference` adds less where A already resembles B. `perpendicular` adds only what does not lie "
            "along A's own difference from C.",
            DIFFERENCES,
        ),
        **_LINING_UP,
    }

    def run(self, **inputs: Any) -> core.StateDict:
        return core.add_difference(**inputs, label=self.label)


class MergeDeltas(Node):
    TITLE = "Merge Deltas"
    DESCRIPTION = "Merges up to 8 fine-tunes of one base by their differences from it: TIES, DARE, DELLA and others."
    INPUTS = {
        "base": schema.state_dict("The model that the others were tuned from. It gives the key names."),
        **_numbered("A fine-tune of the base.", "Another fine-tune of the base."),
        "method": schema.choice(
            "`ties` keeps the largest changes and averages those that agree in sign. `dare` keeps random ones and "
            "adds them. The help page says which to pick.",
            DELTAS,
        ),
        "density": schema.number(
            "The share of each difference to keep, above 0. Not for task_arithmetic or model_stock.", 0.5, 0, 1
        ),
        "strength": schema.weight("Multiplies the merged difference. 0 gives the base.", 1.0),
        "mask_seed": schema.number(
            "The same seed gives the same random masks in dare, dare_ties and della.", 0, 0, 2**32 - 1
        ),
        **_LINING_UP,
        "device": schema.DEVICE,
    }

    def run(self, base: core.StateDict, **inputs: Any) -> core.StateDict:
        return core.merge_deltas(base, *_connected(inputs), **inputs, label=self.label)


class MergeByPrompts(Node):
    TITLE = "Merge by Prompts"
    DESCRIPTION = (
        "Merges up to 4 models, or LoRAs, so that the result acts like each one on that one's own prompts. "
        "Each needs a profile from Calibrate."
    )
    INPUTS = {
        "state_dict_1": schema.state_dict("The first model or LoRA. It gives the key names and the metadata."),
        **{f"state_dict_{n}": schema.state_dict("Another of the same kind.", is_required=False) for n in _PARENTS[1:]},
        **{
            f"profile_{n}": schema.profile(
                f"Calibrate of state_dict_{n}, or of the base with that LoRA, on its prompts."
            )
            for n in _PARENTS
        },
        **{
            f"weight_{n}": schema.number(f"How much state_dict_{n} counts where the prompts are alike.", 1.0, 0, 100)
            for n in _PARENTS
        },
        "untouched": schema.profile("For LoRAs: Calibrate of the base, on prompts that they should leave as they are."),
    }

    def run(self, untouched: core.Profile | None, **inputs: Any) -> core.StateDict:
        used = [n for n in _PARENTS if inputs[f"state_dict_{n}"] is not None]
        models = {f"state_dict_{n}": inputs[f"state_dict_{n}"] for n in used}
        profiles, weights = ([inputs[f"{name}_{n}"] for n in used] for name in ("profile", "weight"))
        merged = core.merge_by_prompts(models, profiles, weights, untouched, label=self.label)
        for n in (it for it in _PARENTS if inputs[f"profile_{it}"] and it not in used):
            merged.report.warn(f"`profile_{n}` is not used, since `state_dict_{n}` is empty.")
        return merged
