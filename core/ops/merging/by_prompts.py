"""The merge that acts like each parent on that parent's own prompts (RegMean, arXiv:2212.09849)."""

from collections.abc import Sequence
from itertools import compress

from ...basics.errors import WeightloomError
from ...model import rows
from ...model.profile import Profile
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor
from ...steps.pieces import Transposed
from ...steps.sums import WeightedSum, difference
from ..loras.by_prompts import merge_loras_by_prompts
from .lineup import Lineup
from .parents import Parents
from .weighted import Models, by_input_name, weighted_sum


def merge_by_prompts(
    state_dicts: Models,
    profiles: Sequence[Profile | None],
    weights: Sequence[float] | None = None,
    untouched: Profile | None = None,
    *,
    label: str = "Merge by Prompts",
) -> StateDict:
    """Merge models, or LoRAs, each with the profile of its own prompts. On those of `untouched`, LoRAs do nothing."""
    named = by_input_name(state_dicts)
    weights = [1.0] * len(named) if weights is None else weights
    if not len(named) == len(profiles) == len(weights) or not all(it >= 0 for it in weights):
        raise WeightloomError(f"{label} needs a profile, and a weight of 0 or more, for each model.")
    used = dict(compress(named.items(), weights))
    sockets = [name.replace("state_dict", "profile") for name in used]
    measured = dict(zip(sockets, zip(compress(profiles, weights), filter(None, weights), strict=True), strict=True))
    if untouched and used:
        measured["untouched"] = (untouched, 1.0)
    if len(named) + bool(untouched) < 2 or not used:
        raise WeightloomError(f"{label} needs two models or LoRAs, or one LoRA and `untouched`, and a weight above 0.")
    parents = Parents(measured, label)

    loras = [name for name, it in used.items() if it.anatomy.of_kind("lora")]
    if len(loras) == len(used):
        return merge_loras_by_prompts(used, parents, label)
    if loras:
        raise WeightloomError(
            f"{loras[0]} ({used[loras[0]].name}) is a LoRA, and another input is a model. Wire in only LoRAs, or put "
            "that one into its model with Bake LoRA."
        )
    if untouched:
        raise WeightloomError(
            "`untouched` is for LoRAs. To keep a base model's way with some prompts, wire that model into a free "
            "`state_dict`, and the profile beside it."
        )
    return _merged_models(used, parents, label)


def _merged_models(models: dict[str, StateDict], parents: Parents, label: str) -> StateDict:
    lineup = Lineup(models, "", None, label)
    sketches = [profile.sketches_for(lineup.first) for profile in parents.profiles]

    def merge(key: str, first: LazyTensor, others: list[LazyTensor | None]) -> LazyTensor:
        found = [it.get(key) for it in sketches]
        if not (steering := parents.steering(key, found if all(others) else [])):
            return weighted_sum(first, others, parents.shares, label)
        is_transposed = any(it.is_transposed for it in found if it)
        start, *tuned = (rows.transposed(it) if is_transposed else it for it in (first, *filter(None, others)))
        # Differences from the first, so that what the parents agree on stays exact.
        changes = [steering(difference(it.values, start.values, label), n) for n, it in enumerate(tuned, 1)]
        total = WeightedSum([(it, 1.0) for it in (start.values, *changes)], label)
        weightiest = max(zip([first, *others], parents.shares, strict=True), key=lambda it: it[1])[0]
        return first.with_values(Transposed(total, start.rows) if is_transposed else total, weightiest)

    result = lineup.merged(merge, lambda *_: True)
    return parents.described(result, "tensor")
