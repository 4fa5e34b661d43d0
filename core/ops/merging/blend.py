from ...basics.wording import require_choice
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor
from ...ratios import Weight, per_key
from .lineup import Lineup
from .methods import BLENDS
from .weighted import weighted_sum


def blend(
    state_dict_a: StateDict,
    state_dict_b: StateDict,
    share_b: Weight = 0.5,
    method: str = "linear",
    keys: str = "",
    on_mismatch: str = "stop",
    *,
    label: str = "Blend",
) -> StateDict:
    """Interpolate from A at a share of 0 to B at 1, linearly or by slerp."""
    require_choice("method", method, BLENDS)
    lineup = Lineup({"state_dict_a": state_dict_a, "state_dict_b": state_dict_b}, keys, on_mismatch, label)
    lineup.report.add("Method", method)
    shares = per_key(share_b, state_dict_a, "share_b", lineup.report, lineup.keys)

    def merge(key: str, a: LazyTensor, others: list[LazyTensor | None]) -> LazyTensor:
        (b,) = others
        if b is None:
            return a
        if shares[key] == 1:  # B's own bits, where they fit
            return weighted_sum(a, [b], [0, 1], label)
        mixed = BLENDS[method].step([a.values, b.values], a.shape, label, share=shares[key])
        return a.with_values(mixed, b if shares[key] > 0.5 else a)

    return lineup.merged(merge, lambda key, index: shares[key] != 0)
