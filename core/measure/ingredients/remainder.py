"""Telling what a mixture leaves over: rounding, a baked LoRA, or something else."""

from dataclasses import dataclass

import torch

from ...engine import read_whole
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ...quant import FORMATS
from ...quant.rotation import RotatedFormat
from ...steps.rounding import Rounding

TOLERANCE = 1.5  # another tool's rounding, or one by a profile, may leave this many times the error of ours
_QUIET = 0.25  # of the root mean square. Floats round smaller values so finely that any other change shows
_KEY = "blocks.0.weight"


def rounding_errors(like: LazyTensor, values: torch.Tensor) -> torch.Tensor:
    """What storing such values as `like` is stored would cost. The sides must be multiples of 32 and 64."""
    noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    values = values * (1 + 0.1 * noise)  # off any grid that they lie on
    if not isinstance(like, QuantizedTensor):
        assert isinstance(like, PlainTensor)
        limit = torch.finfo(like.dtype.carrier).max
        return values.clamp(-limit, limit).to(like.dtype.carrier).float() - values if limit < 1e39 else 0 * values
    sample = StateDict.from_tensors({_KEY: values})
    format = FORMATS.get(like.format)
    if isinstance(format, RotatedFormat):
        format = format.for_layer(sample, _KEY)
    if format is None:  # by its bits, for one that we do not write
        return noise * _rms(values) * 2 ** (1 - min(8 * like.codes.nbytes / like.numel, 6.2))
    layer = format.quantize(sample.tensors[_KEY], Rounding("nearest", _KEY, "a sample"))
    return read_whole({_KEY: layer.values})[_KEY].view_as(values) - values


@dataclass(frozen=True)
class Probe:
    """What some rows and columns of one layer show. Errors are relative to the size of its values."""

    rank: int | None  # of the remainder, beyond rounding. None if that is not low
    excess: float  # the remainder, beyond rounding, of the values that are rounded most finely
    hidden: float  # the largest excess that would pass for rounding

    @classmethod
    def of(cls, like: LazyTensor, actual: torch.Tensor, ingredients: torch.Tensor, shares: torch.Tensor) -> "Probe":
        mixed = torch.tensordot(shares, ingredients.double(), 1).float()
        left, size = actual - mixed, _rms(mixed) or 1
        errors = rounding_errors(like, mixed)
        if _rms(in_bf16 := rounding_errors(PlainTensor.of(mixed.bfloat16(), _KEY), mixed)) > _rms(errors):
            errors = in_bf16  # most models have been through it

        is_quiet = mixed.abs() <= _QUIET * size
        is_quiet = is_quiet if is_quiet.sum() > 1000 and _rms(errors[is_quiet]) < _rms(errors) else mixed.isfinite()
        hidden = (TOLERANCE**2 - 1) ** 0.5 * _rms(errors[is_quiet])
        excess = max(_rms(left[is_quiet]) ** 2 - (TOLERANCE * _rms(errors[is_quiet])) ** 2, 0) ** 0.5
        return cls(_low_rank(left, errors, ingredients[shares.abs() > 0.05]), excess / size, hidden / size)


def shares_beside_low_rank(corners: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """The shares that fit best outside the remainder's strongest directions, and their standard errors.

    Each corner begins with the model's. The directions are found in one half of its columns and taken out of the other,
    so that they cannot hide a wrong share.
    """
    halves = [half for it in corners for half in it.double().chunk(2, 2)]
    outside = halves
    for _ in range(6):
        values = torch.cat([it.flatten(1) for it in outside], 1)
        shares = torch.linalg.lstsq(values[1:].T, values[0], driver="gelsd").solution
        lefts = (it[0] - torch.tensordot(shares, it[1:], 1) for it in halves)
        weakest = [torch.linalg.eigh(it @ it.T).eigenvectors[:, : len(it) // 2] for it in lefts]
        outside = [weakest[number ^ 1].T @ it for number, it in enumerate(halves)]
    variance = (values[0] - shares @ values[1:]).square().mean()
    return shares, (variance * torch.linalg.pinv(values[1:] @ values[1:].T).diag()).sqrt()


def _low_rank(left: torch.Tensor, errors: torch.Tensor, ingredients: torch.Tensor) -> int | None:
    """The number of singular values above those of rounding, if they are few and the rest is only rounding."""
    _, values, directions = torch.linalg.svd(left, full_matrices=False)
    edge = float(torch.linalg.matrix_norm(errors, 2))
    rank = int((values > 1.15 * edge).sum()) if values[0] > 2 * edge else 0
    if 2 * rank > len(values) or values[rank:].norm() > TOLERANCE * errors.norm():
        return None
    if len(ingredients) < 2:
        return rank
    # Models that are each the base and a LoRA only seem to mix: the remainder then takes their LoRAs out again.
    apart = ingredients[0] - ingredients[-1]
    is_undone = (apart @ directions[:rank].T).square().sum() > 0.8 * apart.square().sum()
    return None if is_undone else rank


def _rms(values: torch.Tensor) -> float:
    return float(values.double().square().mean().sqrt())
