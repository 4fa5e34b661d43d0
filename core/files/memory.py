"""Computes a state dict into RAM."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import torch

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import size_text
from ..engine import Progress, Step, gathering
from ..fusion import stream
from ..lora.strength import self_contained
from ..model.state_dict import StateDict
from ..model.tensor import PlainTensor
from ..steps.sources import InMemory
from .layers.spell import spell_out


def hold(state_dict: StateDict, *, progress: Progress | None = None, workers: int | None = None) -> StateDict:
    """Compute everything once and keep it in RAM. No value changes, so results not yet rounded stay fp32."""
    steps = {
        f"{key} ({part})" if part else key: step
        for key, tensor in state_dict.tensors.items()
        for part, step in tensor.data_steps.items()
    }
    flat, report = _gather(steps, progress, workers)
    held = {step: InMemory(flat[name], step.origin) for name, step in steps.items()}
    report.rows.insert(0, ("Held", f"{size_text(sum(step.nbytes for step in held))} in RAM"))
    tensors = {key: tensor.map_data(held.__getitem__) for key, tensor in state_dict.tensors.items()}
    return state_dict.edited(report, tensors=tensors)


def to_tensors(
    state_dict: StateDict,
    quant_layout: str = "auto",
    *,
    report: Report | None = None,
    progress: Progress | None = None,
    workers: int | None = None,
) -> dict[str, torch.Tensor]:
    """The tensors that Save would write, each in memory of its own. What only the data shows goes into `report`."""
    report = report or Report()
    with suppress(WeightloomError):  # an adapter that we cannot read is still copied
        state_dict = self_contained(state_dict, report)
    tensors = dict(spelled_for_torch(state_dict, report, quant_layout))
    flat, findings = _gather({key: tensor.stored for key, tensor in tensors.items()}, progress, workers)
    report.extend(findings)
    return {key: flat[key].view(tensor.shape) for key, tensor in tensors.items()}


def spelled_for_torch(
    state_dict: StateDict, report: Report, quant_layout: str = "auto"
) -> Iterator[tuple[str, PlainTensor]]:
    for key, tensor in (it for group in spell_out(state_dict, quant_layout, report).values() for it in group.items()):
        if tensor.dtype.torch_dtype is not tensor.dtype.carrier:
            raise WeightloomError(f"{key} is {tensor.encoding}, which can only be copied from file to file.")
        yield key, tensor


def _gather(
    steps: Mapping[str, Step], progress: Progress | None, workers: int | None
) -> tuple[dict[str, torch.Tensor], Report]:
    flat, keep = gathering(steps)
    return flat, stream(steps, keep, progress, workers).report
