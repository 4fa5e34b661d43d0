"""Into fp32 and out of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..basics.errors import NonFinite, WeightloomError
from ..basics.report import Report
from ..basics.wording import counted
from ..engine import Entry, Figure, Step, Workspace
from ..engine.bits import as_array, as_integers, peak

FLUSHED = "flushed to zero"
_HARMLESS_LOSS = 0.1  # of a chunk's norm: about what rounding to fp8 may cost one value


def widened(step: Step) -> Step:
    return step if step.dtype == torch.float32 else Widen(step)


class Widen(Step):
    def __init__(self, stored: Step) -> None:
        super().__init__(stored.numel, torch.float32, stored.origin, [stored])
        self.hides_non_finite = stored.dtype == torch.float8_e4m3fn

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        widen(given[0], out, work)


def widen(stored: torch.Tensor, out: torch.Tensor, work: Workspace) -> torch.Tensor:
    if stored.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        return out.copy_(stored)
    # torch widens fp8 one value at a time. Moving its bits into an fp16 is exact for finite codes, and vectorised.
    bits = work.scratch(out.numel(), torch.int16).copy_(as_integers(stored))
    if stored.dtype == torch.float8_e5m2:
        return out.copy_(bits.mul_(1 << 8).view(torch.float16))
    return out.copy_(bits.mul_(1 << 7).bitwise_and_(~0x4000).view(torch.float16)).mul_(256)


class Round(Step):
    """fp32 to a stored type. It clamps first, since torch versions disagree on what overflow gives."""

    hides_non_finite = False
    stops_non_finite = True

    def __init__(self, values: Step, dtype: torch.dtype, origin: str) -> None:
        super().__init__(values.numel, dtype, origin, [values])

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        (values,) = given
        if self.dtype == torch.bfloat16 and math.isfinite(peak(out.copy_(values))):  # half the bytes to look at
            return
        limit = torch.finfo(self.dtype).max
        if finite_peak(values, self.inputs[0].origin, work) > limit:
            count_clamped(values, limit, self.origin, work)
            values = torch.clamp(values, -limit, limit, out=work.scratch(out.numel()))
        out.copy_(values)
        if self.dtype.itemsize == 1 or self.dtype == torch.float16:  # the others have the range of fp32
            count_flushed(values, out, self.origin, work)


def finite_peak(values: torch.Tensor, origin: str, work: Workspace) -> float:
    largest = peak(values)
    if not math.isfinite(largest):
        raise NonFinite(
            f"{origin}: {work.key} went beyond the range of fp32. "
            "Use smaller weights, or leave the tensor out with `!` in `keys`."
        )
    return largest


def count_clamped(values: torch.Tensor, limit: float, origin: str, work: Workspace) -> None:
    """Count the values beyond the limit. An outlier may lose a little, but a loss that changes the layer raises."""
    sizes = values.double().abs_()
    excess = (sizes - limit).clamp_(min=0)
    loss = float(excess.norm() / sizes.norm())
    if loss > _HARMLESS_LOSS and not work.key.endswith("mask"):  # a mask's vast values only have to stay large
        raise WeightloomError(
            f"{origin}: {work.key} has values of {float(sizes.max()):,.6g}, and its new type ends at {limit:,.6g}. "
            "Cutting them off would ruin the layer. Cast to bf16, which holds them, or leave the tensor out with `!` "
            "in `keys`."
        )
    work.add(Count(origin, "clamped"), int(excess.count_nonzero()))


def count_flushed(before: torch.Tensor, after: torch.Tensor, origin: str, work: Workspace) -> None:
    codes, flags = as_array(after), work.scratch(after.numel(), torch.bool).numpy()
    unsigned = np.add(codes, codes, out=as_array(work.scratch(len(codes), after.dtype)))  # drops the sign
    zeros = int(np.count_nonzero(np.equal(unsigned, 0, out=flags)))
    if zeros > len(codes) // 100:
        zeros -= int(np.count_nonzero(np.equal(before.numpy(), 0, out=flags)))
    elif zeros:
        zeros = int(np.count_nonzero(before.numpy()[flags.nonzero()]))
    if zeros:
        work.add(Count(origin, FLUSHED), zeros)


@dataclass(frozen=True)
class Count(Figure):
    event: str

    def describe(self, report: Report, entries: Sequence[Entry]) -> None:
        report.add(self.origin, f"{counted(sum(number for (number,) in entries), 'value')} {self.event}")
