"""ComfyUI rounds the inputs of some quantized layers too, to multiply faster. These are estimates of that error.

Each gives the mean square error of every input channel. docs/methods.md has the formulas.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from ..model.profile import LayerInputs

# Other prompts reach other peaks, and ComfyUI 0.3.64 makes NaN of an input beyond the limit. Floats lose nothing by it.
HEADROOM = 2
_FP8_ERROR = 0.0265  # relative
_FP8_LEAST_STEP = 2**-9 / 448  # of the limit
_FP4_ERROR = 0.095  # relative to the root mean square of a run of 16
_ROTATED_CREST = 3  # a rotated token's peak over the root mean square of its loudest group


@dataclass(frozen=True)
class InputRounding:
    noise: Callable[[LayerInputs], torch.Tensor]
    is_optional: bool = False  # the layer's tag can ask for full precision
    limit: float = 0  # what an input scale maps the largest input onto; 0 if the host needs no such scale


def _fp8_noise(inputs: LayerInputs) -> torch.Tensor:
    underflow = _uniform_noise(inputs.energy, (HEADROOM * inputs.peak * _FP8_LEAST_STEP) ** 2)
    return _FP8_ERROR**2 * inputs.energy + underflow


def _fp4_noise(inputs: LayerInputs) -> torch.Tensor:
    return torch.minimum(inputs.energy, _FP4_ERROR**2 * _means_of_runs(inputs.energy, 16))


def _integer_noise(limit: int, rotation: int, inputs: LayerInputs) -> torch.Tensor:
    """Each token gets the scale of its own peak, so one outlier channel coarsens all the others."""
    if not rotation:
        return _uniform_noise(inputs.energy, inputs.token_peak_energy / limit**2)
    peak_energy = _ROTATED_CREST**2 * float(_means_of_runs(inputs.energy, rotation).max())
    return torch.full_like(inputs.energy, peak_energy / limit**2 / 12)


def _uniform_noise(energy: torch.Tensor, squared_step: float) -> torch.Tensor:
    """A channel that is smaller than the step becomes zero, and loses no more than itself."""
    return energy.clamp(max=squared_step / 12)


def _means_of_runs(energy: torch.Tensor, run: int) -> torch.Tensor:
    if energy.numel() % run:
        return energy.mean().expand_as(energy)
    return energy.reshape(-1, run).mean(1).repeat_interleave(run).view_as(energy)


def to_integers(limit: int, rotation: int = 0) -> InputRounding:
    return InputRounding(partial(_integer_noise, limit, rotation))


TO_FP8 = InputRounding(_fp8_noise, is_optional=True, limit=448)
TO_MXFP8 = InputRounding(lambda inputs: _FP8_ERROR**2 * inputs.energy, is_optional=True)
TO_NVFP4 = InputRounding(_fp4_noise, is_optional=True, limit=448 * 6)
