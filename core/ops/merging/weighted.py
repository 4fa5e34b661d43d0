import math
from collections.abc import Mapping, Sequence

from ...errors import WeightloomError
from ...state_dict import StateDict
from ...steps.sums import WeightedSum
from ...tensor import LazyTensor
from .lineup import Lineup

Models = Sequence[StateDict] | Mapping[str, StateDict]


def merge(
    state_dicts: Models,
    weights: Sequence[float] | None = None,
    normalize: bool = True,
    keys: str = "",
    on_mismatch: str = "stop",
    *,
    label: str = "Merge",
) -> StateDict:
    """The weighted sum of models, equal by default. One of weight 0 is not read."""
    models = named(state_dicts)
    weights = [1.0] * len(models) if weights is None else list(weights)
    if not models or len(weights) != len(models) or not all(map(math.isfinite, weights)):
        raise WeightloomError(f"{label} needs a model or more, and one finite weight for each. It got {weights}.")
    total = math.fsum(weights)
    if abs(total) <= 1e-9 * math.fsum(map(abs, weights)) and (normalize or not any(weights)):
        remedy = ", or turn `normalize` off to use them as they are" if any(weights) else ""
        raise WeightloomError(f"The weights {weights} add up to 0. Change one{remedy}.")
    shares = [weight / total for weight in weights] if normalize else weights

    lineup = Lineup(models, keys, on_mismatch, label)
    for (name, model), share in zip(models.items(), shares, strict=True):
        lineup.report.add(name, f"{share:.4g} of {model.name}" if share else f"0: {model.name} is not read")
    return lineup.merged(
        lambda key, tensors: weighted_sum(tensors, shares, label), lambda key, index: shares[index] != 0
    )


def named(state_dicts: Models) -> dict[str, StateDict]:
    if isinstance(state_dicts, Mapping):
        return dict(state_dicts)
    return {f"state_dict_{number}": model for number, model in enumerate(state_dicts, 1)}


def weighted_sum(tensors: Sequence[LazyTensor | None], shares: Sequence[float], label: str) -> LazyTensor:
    """The share of a missing tensor goes to the first."""
    first = tensors[0]
    assert first is not None
    own = math.fsum([shares[0], *(share for tensor, share in zip(tensors, shares, strict=True) if tensor is None)])
    terms = [(tensor, share) for tensor, share in zip(tensors, (own, *shares[1:]), strict=True) if tensor and share]
    if len(terms) == 1 and math.isclose(terms[0][1], 1, rel_tol=1e-12):
        only = terms[0][0]
        is_alike = (only.encoding, only.shape) == (first.encoding, first.shape)
        return only if is_alike else first.with_values(only.values)
    return first.with_values(WeightedSum([(tensor.values, share) for tensor, share in terms or [(first, 0.0)]], label))
