import math
from collections.abc import Sequence

from ...basics.errors import WeightloomError
from ...basics.wording import require_choice
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor, nearest_of
from ...ratios import Weight, per_key
from ...steps.devices import choose_device
from ...steps.sums import WeightedSum, difference
from .lineup import Lineup
from .methods import DELTAS
from .methods.sparsifiers import Thinning
from .weighted import Models, by_input_name, weights_for


def merge_deltas(
    base: StateDict,
    state_dicts: Models,
    weights: Sequence[Weight] | None = None,
    method: str = "ties",
    density: float = 0.5,
    strength: Weight = 1.0,
    mask_seed: int = 0,
    keys: str = "",
    on_mismatch: str = "stop",
    device: str = "auto",
    *,
    label: str = "Merge Deltas",
) -> StateDict:
    """Merge fine-tunes of one base: base + strength * (their deltas, sparsified and combined by `method`)."""
    require_choice("method", method, DELTAS)
    models = by_input_name(state_dicts)
    chosen = DELTAS[method]
    where = choose_device(device)
    if len(models) < chosen.least_models or not 0 < density <= 1:
        raise WeightloomError(
            f"{method} needs {chosen.least_models} or more models besides the base, and a `density` above 0 and "
            f"at most 1. It has {len(models)} and {density:g}."
        )
    lineup = Lineup({"base": base, **models}, keys, on_mismatch, label)
    lineup.report.add("Method", f"{method}, density {density:g}" if chosen.sparsifier else method)
    shares = weights_for(models, weights, lineup)
    values = {value for share in shares for value in share.values()}
    if chosen.averages and (min(values) < 0 or (len(models) == 1 and values - {0, 1})):
        lineup.report.warn(
            f"{method} divides by the weights, so they only set proportions. To scale or subtract, use `strength`."
        )
    strengths = per_key(strength, base, "strength", lineup.report, lineup.keys)

    def merge(key: str, first: LazyTensor, others: list[LazyTensor | None]) -> LazyTensor:
        deltas, used = [], []
        for name, tensor, share in zip(models, others, shares, strict=True):
            if tensor is not None:
                thinning = Thinning(first.shape, density, f"{mask_seed} {name} {key}", where, label)
                deltas.append(chosen.thinned(difference(tensor.values, first.values, label), thinning))
                used.append(share[key])
        if not deltas:
            return first
        if chosen.needs_positive_total and math.fsum(used) <= 0:
            raise WeightloomError(
                f"{method} averages the models, and their weights add up to {math.fsum(used):g}. Raise one."
            )
        change = chosen.step(deltas, first.shape, label, weights=used)
        total = WeightedSum([(first.values, 1.0), (change, strengths[key])], label)
        tuned = [(it, share[key] * strengths[key]) for it, share in zip(others, shares, strict=True) if it]
        return first.with_values(total, nearest_of(first, tuned))

    return lineup.merged(merge, lambda key, index: shares[index][key] != 0 and strengths[key] != 0)
