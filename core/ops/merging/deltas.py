"""Fine-tunes of one base, merged by their differences from it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import torch

from ...basics.errors import WeightloomError
from ...basics.wording import require_choice
from ...engine import Step
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor, nearest_of
from ...ratios import Weight, per_key
from ...steps.devices import choose_device
from ...steps.functions import Chunked, Whole
from ...steps.sums import WeightedSum, difference
from .geometry import inner
from .lineup import Lineup
from .sparsifiers import Largest, Sparsifier, Thinning, at_random, by_rank
from .weighted import Models, named, weights_for

Terms = Sequence[tuple[Step, float]]  # deltas and their weights
_TINY = 1e-6


def vote(terms: Terms, label: str, average: bool) -> Step:
    """Elect each element's sign by the weighted sum, and add up, or average, the deltas that agree."""

    def agreeing(*deltas: torch.Tensor) -> torch.Tensor:
        weighted = [delta * weight for delta, (_, weight) in zip(deltas, terms, strict=True)]
        # Comparing in place gives floats. By way of booleans it takes ten times as long.
        sign = sum(weighted[1:], weighted[0].clone()).ge_(0).mul_(2).sub_(1)
        total, weights = torch.zeros_like(sign), torch.zeros_like(sign)
        for delta, (_, weight) in zip(weighted, terms, strict=True):
            agrees = delta.sign().mul_(sign).clamp_(min=0)
            total.addcmul_(delta, agrees)
            weights.add_(agrees, alpha=weight)
        return total.div_(weights.add_(weights.clone().eq_(0))) if average else total

    return Chunked(agreeing, [delta for delta, _ in terms], label)


def stock(terms: Terms, label: str) -> Step:
    """The mean delta, shortened by how little the deltas agree."""

    def reach(*deltas: torch.Tensor) -> torch.Tensor:
        sized = [(delta, math.sqrt(inner(delta, delta))) for delta in deltas]
        cosines = [inner(a, b) / max(one * other, _TINY) for (a, one), (b, other) in combinations(sized, 2)]
        agreement = sum(cosines) / len(cosines) if cosines else 1.0
        divisor = 1 + (len(deltas) - 1) * agreement
        return torch.tensor(len(deltas) * agreement / divisor if abs(divisor) >= _TINY else 0.0)

    total = math.fsum(weight for _, weight in terms)
    if total <= 0:
        raise WeightloomError(f"model_stock averages the models, and their weights add up to {total:g}. Raise one.")
    mean = WeightedSum([(delta, weight / total) for delta, weight in terms], label)
    return Chunked(torch.mul, [mean], label, [Whole(reach, [delta for delta, _ in terms], 1, label)])


@dataclass(frozen=True)
class Method:
    thin: Sparsifier | None
    combine: Callable[[Terms, str], Step]
    least_models: int = 1
    averages: bool = False


METHODS = {
    "ties": Method(Largest, partial(vote, average=True), averages=True),
    "task_arithmetic": Method(None, WeightedSum),
    "dare": Method(at_random, WeightedSum),
    "dare_ties": Method(at_random, partial(vote, average=False)),
    "della": Method(by_rank, partial(vote, average=True), averages=True),
    "model_stock": Method(None, stock, least_models=2, averages=True),
}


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
    """base + strength * (the models' differences from it, thinned and combined by `method`)."""
    require_choice("method", method, METHODS)
    models, chosen, where = named(state_dicts), METHODS[method], choose_device(device)
    if len(models) < chosen.least_models or not 0 < density <= 1:
        raise WeightloomError(
            f"{method} needs {chosen.least_models} or more models besides the base, and a `density` above 0 and "
            f"at most 1. It has {len(models)} and {density:g}."
        )
    lineup = Lineup({"base": base, **models}, keys, on_mismatch, label)
    lineup.report.add("Method", f"{method}, density {density:g}" if chosen.thin else method)
    shares = weights_for(models, weights, lineup)
    values = {value for share in shares for value in share.values()}
    if chosen.averages and (min(values) < 0 or (len(models) == 1 and values - {0, 1})):
        lineup.report.warn(
            f"{method} divides by the weights, so they only set proportions. To scale or subtract, use `strength`."
        )
    strengths = per_key(strength, base, "strength", lineup.report, lineup.keys)

    def merge(key: str, first: LazyTensor, others: list[LazyTensor | None]) -> LazyTensor:
        terms = []
        for name, tensor, share in zip(models, others, shares, strict=True):
            if tensor is not None:
                delta = difference(tensor.values, first.values, label)
                if chosen.thin and density < 1:
                    delta = chosen.thin(
                        delta, Thinning(first.shape, density, f"{mask_seed} {name} {key}", where, label)
                    )
                terms.append((delta, share[key]))
        if not terms:
            return first
        total = WeightedSum([(first.values, 1.0), (chosen.combine(terms, label), strengths[key])], label)
        tuned = [(it, share[key] * strengths[key]) for it, share in zip(others, shares, strict=True) if it]
        return first.with_values(total, nearest_of(first, tuned))

    return lineup.merged(merge, lambda key, index: shares[index][key] != 0 and strengths[key] != 0)
