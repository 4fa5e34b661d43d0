"""The nearest matrix of a given rank, as a LoRA's two factors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ...basics.errors import NonFinite
from ...engine import Step, Workspace
from ...lora.changes import Shape
from ...model.dtypes import DType
from ...model.tensor import LazyTensor, PlainTensor
from ...steps.devices import CPU
from ...steps.functions import Whole
from ...steps.pieces import part_of
from .captured import Captured
from .sums import factor_shapes

_OVERSAMPLING, _POWER_ITERATIONS = 16, 4  # of the randomized SVD


@dataclass(frozen=True)
class Svd:
    left: torch.Tensor
    values: torch.Tensor  # the largest ones at least
    right: torch.Tensor
    norm: torch.Tensor  # of the whole matrix


def of_matrix(matrix: torch.Tensor, rank: int, name: str) -> Svd:
    basis = None
    if 4 * (rank + _OVERSAMPLING) < min(matrix.shape):  # find the range first (Halko, Martinsson and Tropp, 2011)
        probe = torch.randn(matrix.shape[1], rank + _OVERSAMPLING, generator=torch.Generator().manual_seed(0))
        basis = torch.linalg.qr(matrix @ probe.to(matrix.device)).Q
        for _ in range(_POWER_ITERATIONS):
            basis = torch.linalg.qr(matrix @ torch.linalg.qr(matrix.T @ basis).Q).Q
    left, values, right = _svd(matrix if basis is None else basis.T @ matrix, name)
    norm = torch.linalg.vector_norm(torch.linalg.vector_norm(matrix, dim=1))  # two short sums lose less than one long
    return Svd(left if basis is None else basis @ left, values, right, norm)


def of_product(up: torch.Tensor, down: torch.Tensor, name: str) -> Svd:
    """The exact SVD of `up @ down`, from QR factors and one square matrix of the rank's size."""
    (outputs, upper), (inputs, lower) = torch.linalg.qr(up), torch.linalg.qr(down.T)
    left, values, right = _svd(upper @ lower.T, name)
    return Svd(outputs @ left, values, right @ inputs.T, torch.linalg.vector_norm(values))


def _svd(matrix: torch.Tensor, name: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    if not torch.linalg.vector_norm(matrix).isfinite():
        raise NonFinite(
            f"The change of {name} is far too large, or no number. Its alpha or its weights are damaged: download it "
            "again, or leave that layer out."
        )
    return torch.linalg.svd(matrix, full_matrices=False)  # type: ignore[no-any-return]


def truncated(
    decompose: Callable[..., Svd],
    inputs: Sequence[Step],
    shape: Shape,
    rank: int,
    dtype: DType,
    label: str,
    device: torch.device = CPU,
) -> dict[str, LazyTensor]:
    """The factors of a truncated SVD, each with the root of the singular values. The sink reports the share kept."""
    up, down = factor_shapes(shape, rank)
    middle, end = math.prod(up), math.prod(up) + math.prod(down)

    def factorize(*flats: torch.Tensor) -> torch.Tensor:
        svd = decompose(*flats)
        roots = svd.values[:rank].sqrt()
        norms = torch.stack([torch.linalg.vector_norm(svd.values[:rank]), svd.norm])
        left, right = svd.left[:, :rank] * roots, roots[:, None] * svd.right[:rank]
        return torch.cat([left.reshape(-1), right.reshape(-1), norms])

    both = _Factorize(factorize, inputs, end + 2, label, copies=3 if len(inputs) > 1 else 1, device=device)
    return {
        "up": PlainTensor(up, dtype, part_of(both, 0, middle), is_rounded=False),
        "down": PlainTensor(down, dtype, part_of(both, middle, end), is_rounded=False),
    }


class _Factorize(Whole):
    """Gives both factors end to end, then the norms of their product and of the matrix, and records those."""

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        super().fill(out, start, given, work)
        work.add(Captured(self.origin), *(norm**2 for norm in out[-2:].tolist()), True)
