"""Into fp32 and out of it."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from ..engine import Step, Workspace
from ..engine.bits import as_array, as_integers, peak
from ..errors import WeightloomError


def widened(step: Step) -> Step:
    return step if step.dtype == torch.float32 else Widen(step)


class Widen(Step):
    def __init__(self, stored: Step) -> None:
        super().__init__(stored.numel, torch.float32, stored.origin, [stored])

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        (stored,) = given
        if stored.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
            out.copy_(stored)
            return
        # torch widens fp8 one value at a time. Moving its bits into an fp16 is exact, and vectorised.
        bits = work.scratch(out.numel(), torch.int16).copy_(as_integers(stored))
        if stored.dtype == torch.float8_e5m2:
            out.copy_(bits.mul_(1 << 8).view(torch.float16))
        else:
            out.copy_(bits.mul_(1 << 7).bitwise_and_(~0x4000).view(torch.float16)).mul_(256)


class Round(Step):
    """fp32 to a stored type. It clamps first, since torch versions disagree on what overflow gives."""

    def __init__(self, values: Step, dtype: torch.dtype, origin: str) -> None:
        super().__init__(values.numel, dtype, origin, [values])

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        (values,) = given
        limit = torch.finfo(self.dtype).max
        if finite_peak(values, self.inputs[0].origin, work) > limit:
            work.count(self.origin, "clamped", int((values.abs() > limit).sum()))
            values = torch.clamp(values, -limit, limit, out=work.scratch(out.numel()))
        out.copy_(values)
        if self.dtype.itemsize == 1 or self.dtype == torch.float16:  # the others have the range of fp32
            work.count(self.origin, "flushed to zero", _flushed(values, out, work))


def finite_peak(values: torch.Tensor, origin: str, work: Workspace) -> float:
    largest = peak(values)
    if not math.isfinite(largest):
        raise WeightloomError(
            f"{origin}: {work.key} went beyond the range of fp32. "
            "Use smaller weights, or leave the tensor out with `!` in `keys`."
        )
    return largest


def _flushed(before: torch.Tensor, after: torch.Tensor, work: Workspace) -> int:
    codes = as_array(after)
    unsigned = np.add(codes, codes, out=as_array(work.scratch(len(codes), after.dtype)))  # drops the sign
    zeros = len(codes) - int(np.count_nonzero(unsigned))
    if zeros:
        zeros -= int(np.count_nonzero(np.equal(before.numpy(), 0, out=work.scratch(len(codes), torch.bool).numpy())))
    return zeros
