"""Reads the layers of bitsandbytes: NF4 and FP4, with or without quantized scales, and LLM.int8."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from ..basics.errors import WeightloomError
from ..basics.json_text import parse_object
from ..engine import Span, Step, Workspace
from ..model.dtypes import INT8, UINT8
from ..model.tensor import QuantizedTensor
from ..steps.casts import widened
from ..steps.functions import Blockwise, Chunked
from ..steps.pieces import part_of
from .stored import StoredLayer, bytes_of
from .tiles import times_run_scales

_STATE = "weight.quant_state.bitsandbytes__"  # and the kind. It holds JSON, with the layer's true shape
_PEAKS, _LEVELS = "weight.absmax", "weight.quant_map"
_NESTED_PEAKS, _NESTED_LEVELS = "weight.nested_absmax", "weight.nested_quant_map"
_ROW_PEAKS, _ORDER = "SCB", "weight_format"
_RUNS = [2**power for power in range(5, 13)]


def read_four_bits(stored: StoredLayer) -> QuantizedTensor | None:
    kind = next((it for it in ("nf4", "fp4") if _STATE + it in stored.parts), None)
    if kind is None or stored.codes.dtype is not UINT8:
        return None
    try:
        state = parse_object(bytes_of(stored.parts[_STATE + kind]), kind)
    except WeightloomError:
        return None
    shape = state.get("shape")
    if not isinstance(shape, list) or not 0 < len(shape) <= 5 or not all(type(it) is int and it > 0 for it in shape):
        return None
    if not _has_its_parts(stored, _STATE + kind, math.prod(shape), state):
        return None
    return QuantizedTensor(
        tuple(shape), f"bitsandbytes {kind}", stored.codes, stored.parts, decode=partial(_decode_four_bits, state)
    )


def _has_its_parts(stored: StoredLayer, state_name: str, numel: int, state: Mapping[str, Any]) -> bool:
    if (run := state.get("blocksize")) not in _RUNS or type(run) is not int:
        return False
    runs = -(-numel // run)
    sizes = {_PEAKS: runs, _LEVELS: 16}
    if is_nested := _NESTED_PEAKS in stored.parts:
        nested_run, offset = state.get("nested_blocksize"), state.get("nested_offset")
        if type(nested_run) is not int or nested_run not in _RUNS or not (type(offset) is float and abs(offset) < 1e30):
            return False
        sizes |= {_NESTED_PEAKS: -(-runs // nested_run), _NESTED_LEVELS: 256}
    parts = {name: it for name, it in stored.parts.items() if name != state_name}
    return (
        stored.codes.shape == (-(-numel // 2), 1)
        and sizes == {name: it.numel for name, it in parts.items()}
        and all(it.dtype is UINT8 if is_nested and name == _PEAKS else it.dtype.is_real for name, it in parts.items())
    )


def _decode_four_bits(state: Mapping[str, Any], tensor: QuantizedTensor) -> Step:
    def unpack(codes: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
        return torch.embedding(torch.cartesian_prod(levels, levels), codes.int())  # the first code is in the high bits

    codes, parts = tensor.codes.data, tensor.parts
    if _NESTED_PEAKS in parts:
        relative = Chunked(
            lambda it, levels: levels[it.int()], [parts[_PEAKS].data], codes.origin, [parts[_NESTED_LEVELS].values]
        )
        centred = _TimesPeaks(relative, parts[_NESTED_PEAKS].values, state["nested_blocksize"])
        peaks: Step = Chunked(lambda it: it + state["nested_offset"], [centred], codes.origin)
    else:
        peaks = parts[_PEAKS].values
    levels = Blockwise(unpack, [codes], codes.numel, 2, codes.origin, whole=[parts[_LEVELS].values])
    return _TimesPeaks(part_of(levels, 0, tensor.numel), peaks, state["blocksize"])


class _TimesPeaks(Step):
    """Multiplies each run of values by its peak. Runs go on from one row into the next, and the last may be short."""

    def __init__(self, values: Step, peaks: Step, run: int) -> None:
        super().__init__(values.numel, torch.float32, values.origin, [values, peaks])
        self._run = run

    def needs(self, start: int, stop: int) -> Sequence[Span]:
        return [(self.inputs[0], start, stop), (self.inputs[1], start // self._run, -(-stop // self._run))]

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        values, peaks = given
        torch.mul(values, peaks.repeat_interleave(self._run)[start % self._run :][: len(out)], out=out)


def read_eight_bits(stored: StoredLayer) -> QuantizedTensor | None:
    codes, peaks = stored.codes, stored.parts.get(_ROW_PEAKS)
    if peaks is None or stored.parts.keys() - {_ROW_PEAKS, _ORDER} or codes.dtype is not INT8 or not codes.numel:
        return None
    if len(codes.shape) != 2 or peaks.shape != codes.shape[:1] or not peaks.dtype.is_real:
        return None
    if _ORDER in stored.parts and bytes_of(stored.parts[_ORDER]) != b"\0":  # old versions saved a card's own order
        return None
    return QuantizedTensor(codes.shape, "bitsandbytes int8", codes, stored.parts, decode=_decode_eight_bits)


def _decode_eight_bits(tensor: QuantizedTensor) -> Step:
    peaks = tensor.parts[_ROW_PEAKS].values
    return times_run_scales(widened(tensor.codes.data), Chunked(lambda it: it / 127, [peaks], peaks.origin))
