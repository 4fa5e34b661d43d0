"""Finds codes whose scales are missing. Taken for weights they are far too large, so they are never read."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from ...basics.errors import WeightloomError
from ...basics.wording import some
from ...engine import Step, Workspace
from ...model.dtypes import INT8
from ...model.state_dict import StateDict
from ...model.tensor import BlockTensor, LazyTensor, PlainTensor
from ...quant.names import split_member
from ...steps.sources import Source
from .samples import is_on_a_grid, read_peak, read_samples
from .scale_files import is_fp8

_PROBED, _CONFIRMED = 16, 8  # layers
_LIMITS = (127, 128, 240, 416, 448, 57344)  # where quantizers put a layer's largest code
_LOWEST_LIMIT = 100  # some quantizers leave room below the limit of their type
_TYPICAL_CODE = 2  # the median magnitude of codes is above this, and that of real weights nearly always below


def with_lost_codes_barred(state_dict: StateDict) -> StateDict:
    """Make every read of a layer with lost scales fail. The model can still be inspected, and its other parts used."""
    lost = _bare_integers(state_dict)
    with suppress(WeightloomError):  # damaged data is for the run that meets it to report
        lost += _bare_floats(state_dict)
    if not lost:
        return state_dict
    tensors = dict(state_dict.tensors)
    remedy = "Use another release, such as the one that this file was made from."
    if is_fp8(tensors[lost[0]]):
        remedy = "If it came with a file whose name ends in `_map`, put that beside it. Otherwise use another release."
    fault = (
        f"{state_dict.name} has lost the scales of its quantized layers {some(lost, 2)}. "
        f"Without them the weights are far too large, and cannot be used. {remedy}"
    )
    state_dict.report.warn(fault)
    tensors |= {key: tensors[key].map_data(lambda step: _Barred(step, fault)) for key in lost}
    return replace(state_dict, tensors=tensors)


class _Barred(Source):
    def __init__(self, codes: Step, fault: str) -> None:
        super().__init__(codes.numel, codes.dtype, codes.origin)
        self._fault = fault

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        raise WeightloomError(self._fault)


def _bare_integers(state_dict: StateDict) -> list[str]:
    """The int8 weights with nothing beside them but a bias, in a family whose own weights are floats."""
    anatomy = state_dict.anatomy
    weights = [key for key in anatomy.integer_weights if state_dict.tensors[key].encoding == INT8.name]
    members = Counter(split_member(key)[0] for key in state_dict.tensors if weights and not key.endswith(".bias"))
    return [key for key in weights if members[split_member(key)[0]] == 1 and anatomy.component_of[key].family.is_known]


def _bare_floats(state_dict: StateDict) -> list[str]:
    """The weights that are fp8 codes, even if widened or repacked. Codes reach their type's limit; weights do not."""
    anatomy, lost = state_dict.anatomy, []
    for component in (it for it in anatomy.components if it.kind != "lora"):
        tensors = {key: state_dict.tensors[key] for key in component.keys if key in anatomy.matrices}
        tensors = {key: it for key, it in tensors.items() if _may_be_codes(it, component.family.is_known)}
        in_blocks = [key for key in tensors if key in anatomy.linear] or list(tensors)
        probed = in_blocks[:: max(1, len(in_blocks) // _PROBED) | 1]  # an odd stride meets more kinds of layer
        if any(state_dict.tensors[key].encoding.endswith("_scaled") for key in component.keys):
            probed += [key for key, it in tensors.items() if is_fp8(it)]  # odd among layers that have their scales
        if _like_codes({key: tensors[key] for key in probed}):
            suspects = _like_codes(tensors)
            smallest = sorted(suspects, key=lambda key: tensors[key].numel)[:_CONFIRMED]
            reaching = [key for key in smallest if _reaches_a_limit(tensors[key], component.kind)]
            if 2 * len(reaching) > len(smallest):
                lost += suspects
    return lost


def _may_be_codes(tensor: LazyTensor, is_known: bool) -> bool:
    """True if the tensor's type could hide codes. In an unknown family only fp8 is suspected."""
    if isinstance(tensor, BlockTensor):
        return is_known and tensor.decode is not None
    return isinstance(tensor, PlainTensor) and tensor.dtype.is_real and (is_known or is_fp8(tensor))


def _like_codes(tensors: dict[str, LazyTensor]) -> list[str]:
    return [
        key
        for key, it in read_samples(tensors).items()
        if it.min() < 0 < it.max()
        and it[it != 0].abs().median() >= _TYPICAL_CODE
        and (isinstance(tensors[key], BlockTensor) or is_fp8(tensors[key]) or is_on_a_grid(it))
    ]


def _reaches_a_limit(tensor: LazyTensor, kind: str) -> bool:
    peak = read_peak(tensor)
    if kind != "text":
        return peak > _LOWEST_LIMIT
    # T5's real weights come near the lower limits, and blocks have rounded the codes again.
    if isinstance(tensor, BlockTensor):
        return any(abs(peak / limit - 1) <= 0.1 for limit in _LIMITS if limit > 400)
    return peak in _LIMITS
