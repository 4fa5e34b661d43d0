from ...basics.wording import require_choice
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor, nearest_of
from ...ratios import Weight, per_key
from ...steps.sums import WeightedSum, difference
from .lineup import Lineup
from .methods import DIFFERENCES


def add_difference(
    state_dict_a: StateDict,
    state_dict_b: StateDict,
    state_dict_c: StateDict,
    strength: Weight = 1.0,
    method: str = "add",
    keys: str = "",
    on_mismatch: str = "stop",
    *,
    label: str = "Add Difference",
) -> StateDict:
    """A + strength (B - C). Where B or C lacks a tensor, A's stays."""
    require_choice("method", method, DIFFERENCES)
    models = {"state_dict_a": state_dict_a, "state_dict_b": state_dict_b, "state_dict_c": state_dict_c}
    lineup = Lineup(models, keys, on_mismatch, label)
    lineup.report.add("Method", method)
    strengths = per_key(strength, state_dict_a, "strength", lineup.report, lineup.keys)

    def merge(key: str, a: LazyTensor, others: list[LazyTensor | None]) -> LazyTensor:
        b, c = others
        if b is None or c is None:
            return a
        inputs = [a.values, b.values, c.values]
        if DIFFERENCES[method].takes_differences:
            inputs = [difference(model, c.values, label) for model in inputs[:2]]
        change = DIFFERENCES[method].step(inputs, a.shape, label)
        total = WeightedSum([(a.values, 1.0), (change, strengths[key])], label)
        return a.with_values(total, nearest_of(a, [(b, strengths[key])]))

    return lineup.merged(merge, lambda key, index: strengths[key] != 0)
