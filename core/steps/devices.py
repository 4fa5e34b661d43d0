"""A GPU is only ever tried: whatever fails there is done on the CPU, and the sink's report says where it ran."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import require_choice
from ..engine import Entry, Figure, Workspace

DEVICES = ("auto", "cpu", "gpu")
CPU = torch.device("cpu")


def choose_device(name: str) -> torch.device:
    require_choice("device", name, DEVICES)
    if name == "gpu" and not torch.cuda.is_available():
        raise WeightloomError("`device` is gpu, but torch finds no CUDA or ROCm device. Set it to `auto` or `cpu`.")
    if name == "cpu" or not torch.cuda.is_available():
        return CPU
    # Starting the driver can fail too, so that is left to `call_on`.
    return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)


def call_on(
    device: torch.device,
    function: Callable[..., torch.Tensor],
    tensors: Sequence[torch.Tensor],
    origin: str,
    work: Workspace,
) -> torch.Tensor:
    if device != CPU:
        try:
            result = function(*(tensor.to(device) for tensor in tensors)).cpu()  # a kernel's error shows only here
        except Exception as error:
            is_full = isinstance(error, torch.cuda.OutOfMemoryError)  # the sampler's model may fill it
            work.add(GpuUse(origin, "it is full" if is_full else str(error).partition("\n")[0][:200] or repr(error)))
        else:
            work.add(GpuUse(origin))
            return result
    return function(*tensors)


@dataclass(frozen=True)
class GpuUse(Figure):
    failure: str = ""

    def describe(self, report: Report, entries: Sequence[Entry]) -> None:
        where = f"the CPU where the GPU failed: {self.failure}" if self.failure else "the GPU"
        report.add(self.origin, f"computed on {where}")
