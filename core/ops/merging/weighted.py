import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...basics.errors import WeightloomError
from ...basics.wording import counted, some
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor
from ...ratios import Weight, per_key, report_weights
from ...steps.sums import WeightedSum
from .lineup import Lineup

Models = Sequence[StateDict] | Mapping[str, StateDict]


def merge(
    state_dicts: Models,
    weights: Sequence[Weight] | None = None,
    normalize: bool = True,
    keys: str = "",
    on_mismatch: str = "stop",
    *,
    label: str = "Merge",
) -> StateDict:
    """The weighted sum of models, equal by default. One of weight 0 is not read."""
    models = by_input_name(state_dicts)
    if not models:
        raise WeightloomError(f"{label} needs at least one model.")
    lineup = Lineup(models, keys, on_mismatch, label)
    given = weights_for(models, weights, lineup, quietly=True)
    shares = {key: _shares(key, [weight[key] for weight in given], normalize) for key in lineup.keys}
    for index, (name, model) in enumerate(models.items()):
        of_model = {key: values[index] for key, values in shares.items()}
        suffix = f" of {model.name}" if any(of_model.values()) else f" of {model.name} (not read)"
        report_weights(of_model, lineup.first, name, lineup.report, suffix)
    if zeroed := [key for key, values in shares.items() if not any(values)]:
        lineup.report.add("Zeroed", f"{counted(len(zeroed), 'tensor')}: {some(zeroed, 2)}")
    return lineup.merged(
        lambda key, first, others: weighted_sum(first, others, shares[key], label),
        lambda key, index: shares[key][index + 1] != 0,
    )


def by_input_name(state_dicts: Models) -> dict[str, StateDict]:
    if isinstance(state_dicts, Mapping):
        return dict(state_dicts)
    return {f"state_dict_{number}": model for number, model in enumerate(state_dicts, 1)}


def weights_for(
    models: Mapping[str, StateDict], weights: Sequence[Weight] | None, lineup: Lineup, quietly: bool = False
) -> list[dict[str, float]]:
    """Each model's weight, by key."""
    weights = [1.0] * len(models) if weights is None else weights
    if len(weights) != len(models):
        raise WeightloomError(f"There are {len(models)} models and {len(weights)} weights. Give one for each.")
    return [
        per_key(weight, lineup.first, name.replace("state_dict", "weight"), lineup.report, lineup.keys, quietly)
        for name, weight in zip(models, weights, strict=True)
    ]


def _shares(key: str, weights: list[float], normalize: bool) -> list[float]:
    total = math.fsum(weights)
    is_usable = any(weights) or len(weights) == 1  # one model may be zeroed; for several, that is a slip
    if abs(total) <= 1e-9 * math.fsum(map(abs, weights)) and (normalize or not is_usable):
        remedy = ", or turn `normalize` off to use them as they are" if is_usable else ""
        raise WeightloomError(f"The weights {weights} add up to 0, first at {key}. Change one{remedy}.")
    return [weight / total for weight in weights] if normalize else weights


def weighted_sum(
    first: LazyTensor, others: Sequence[LazyTensor | None], shares: Sequence[float], label: str
) -> LazyTensor:
    """The weighted sum of `first` and `others`, with one share each. A missing tensor's share goes to `first`."""
    pairs = list(zip(others, shares[1:], strict=True))
    own = math.fsum([shares[0], *(share for tensor, share in pairs if tensor is None)])
    terms = [(tensor, share) for tensor, share in [(first, own), *pairs] if tensor and share]
    if any(tensor is None and share for tensor, share in pairs) and not math.isclose(total := math.fsum(shares), 1):
        # The weights were meant for what all the models have. They must not make a VAE half as large again.
        terms = [(tensor, share / total) for tensor, share in terms] if abs(total) > 1e-9 else [(first, 1.0)]
    terms = terms or [(first, 0.0)]
    largest, share = max(terms, key=lambda term: term[1])
    if len(terms) == 1 and math.isclose(share, 1, rel_tol=1e-12):
        if (largest.encoding, largest.shape) == (first.encoding, first.shape):
            return largest
        return replace(first.with_values(largest.values, largest), is_edited=largest.unedited is not None)
    return first.with_values(WeightedSum([(tensor.values, share) for tensor, share in terms], label), largest)
