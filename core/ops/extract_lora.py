import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import counted, require_choice, some
from ..engine import Entry, Figure, Step, Workspace, totals
from ..lora.adapters import Adapter, spell_lora
from ..lora.targets import Target, targets_in, text_encoders
from ..model.anatomy import Component
from ..model.anatomy.lora_names import ModuleName
from ..model.dtypes import BY_NAME, DType
from ..model.renumbering import carried
from ..model.state_dict import StateDict
from ..model.tensor import PlainTensor
from ..steps.devices import choose_device
from ..steps.functions import Whole
from ..steps.pieces import part_of
from ..steps.sums import difference
from .merging.lineup import Lineup

LORA_DTYPES = ("fp16", "bf16", "fp32")
_SPARE_RANKS, _ROUNDS = 16, 4  # of the randomized SVD


def extract_lora(
    tuned: StateDict,
    base: StateDict,
    rank: int = 32,
    keys: str = "",
    diffs: bool = True,
    dtype: str = "fp16",
    device: str = "auto",
    *,
    label: str = "Extract LoRA",
) -> StateDict:
    """A LoRA of `tuned - base`. With `diffs`, biases and norms go in whole. The sink reports the share captured."""
    require_choice("dtype", dtype, LORA_DTYPES)
    if rank < 1:
        raise WeightloomError(f"`rank` is {rank}. It must be 1 or more.")
    lineup, where = Lineup({"tuned": tuned, "base": base}, keys, None, label), choose_device(device)
    partners = lineup.partners()
    adapters: list[Adapter] = []
    covered: dict[str, str] = {}  # each weight, with a key that the LoRA has for it
    for name, target in _modules(tuned):
        old = partners[target.key][0] if target.key in partners else None
        if old is None or old.numel != tuned.tensors[target.key].numel:
            continue
        delta = part_of(difference(tuned.tensors[target.key].values, old.values, label), *target.span)
        if target.key in tuned.anatomy.matrices or (len(target.shape) > 2 and target.key.endswith(".weight")):
            parts = _factors(delta, target.shape, rank, BY_NAME[dtype], where, label)
        elif diffs and (len(target.shape) < 2 or not target.key.endswith(".weight")):
            parts = {"diff": PlainTensor(target.shape, BY_NAME[dtype], delta, is_rounded=False)}
        else:
            continue
        adapters.append(Adapter(ModuleName.of(name), parts, target.is_bias))
        covered[target.key] = next(iter(spell_lora(adapters[-1:])))
    if not adapters:
        raise WeightloomError(f"No selected tensor of {tuned.name} is one that a LoRA can change. Change `keys`.")

    report, factored = lineup.report, sum(adapter.is_plain for adapter in adapters)
    report.add("Factored", f"{counted(factored, 'layer')} at rank {rank}")
    report.add("Whole diffs", counted(len(adapters) - factored, "tensor"))
    if left_out := [key for key in lineup.keys if key not in covered]:
        report.add("Left out", some(left_out, 2))
    sources = tuned.sources | base.sources
    lora = StateDict(spell_lora(adapters), name=f"the result of {label}", sources=sources, report=report)
    return replace(lora, renumbered=carried(tuned.renumbered, tuned.anatomy, lora.anatomy, covered))


def _modules(state_dict: StateDict) -> Iterator[tuple[str, Target]]:
    """Every module under the name that the stock LoRA loader knows it by."""
    for component in state_dict.anatomy.of_kind("diffusion"):
        family = component.family
        is_unet = any(component.bare(key).startswith("down_blocks.") for key in component.keys)
        if family.is_convertible and not is_unet:  # the loader knows a UNet's modules under both spellings
            raise WeightloomError(f"{state_dict.name} is {family}. Put To Comfy Keys after both models.")
        for target in _first_per_key(state_dict, component):
            name = (
                f"lora_unet_{target.module.replace('.', '_')}"
                if family.diffusers_names
                else f"diffusion_model.{target.module}"
            )
            yield name, target
    for number, component in enumerate(text_encoders(state_dict), 1):
        if not component.family.is_a("clip"):
            for target in _first_per_key(state_dict, component):
                yield f"{component.prefix or 'text_encoders.'}transformer.{target.module}", target
            continue
        for target in targets_in(state_dict, component):
            module = target.module.removeprefix("text_model.")
            if module.startswith("encoder.layers.") and "norm" not in module:
                yield f"lora_te{number}_text_model_{module.replace('.', '_')}", target


def _first_per_key(state_dict: StateDict, component: Component) -> Iterator[Target]:
    seen = set()
    for target in targets_in(state_dict, component):
        if target.key not in seen:
            seen.add(target.key)
            yield target


def _factors(
    delta: Step, shape: tuple[int, ...], rank: int, dtype: DType, device: torch.device, label: str
) -> dict[str, PlainTensor]:
    rows, columns = shape[0], math.prod(shape[1:])
    rank = min(rank, rows, columns)
    both = _Factorize(delta, rows, rank, label, device)
    up_shape, down_shape = (rows, rank, *[1] * (len(shape) - 2)), (rank, *shape[1:])
    return {
        "up": PlainTensor(up_shape, dtype, part_of(both, 0, rows * rank), is_rounded=False),
        "down": PlainTensor(down_shape, dtype, part_of(both, rows * rank, both.numel), is_rounded=False),
    }


class _Factorize(Whole):
    """Both factors, end to end."""

    def __init__(self, delta: Step, rows: int, rank: int, label: str, device: torch.device) -> None:
        def factorize(flat: torch.Tensor) -> torch.Tensor:
            return torch.cat([factor.reshape(-1) for factor in truncated_svd(flat.view(rows, -1), rank)])

        super().__init__(factorize, [delta], rank * (rows + delta.numel // rows), label, copies=1, device=device)
        self._up_shape = (rows, rank)

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        super().fill(out, start, given, work)
        singular_values = out[: math.prod(self._up_shape)].view(self._up_shape).square().sum(0)
        captured, total = (
            float(torch.linalg.vector_norm(it, dtype=torch.float64)) ** 2 for it in (singular_values, given[0])
        )
        work.add(_Captured(self.origin), captured, total)


@dataclass(frozen=True)
class _Captured(Figure):
    def describe(self, report: Report, entries: Sequence[Entry]) -> None:
        captured, total = totals(entries)
        if total:
            report.add(self.origin, f"{captured / total:.1%} of the factored layers' squared difference was captured")
        else:
            report.add(self.origin, "the two models do not differ")


def truncated_svd(matrix: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`up @ down` is the nearest matrix of that rank. Each carries the root of the singular values."""
    basis = None
    if 4 * (rank + _SPARE_RANKS) < min(matrix.shape):  # find the range first (Halko, Martinsson and Tropp, 2011)
        probe = torch.randn(matrix.shape[1], rank + _SPARE_RANKS, generator=torch.Generator().manual_seed(0))
        basis = torch.linalg.qr(matrix @ probe.to(matrix.device)).Q
        for _ in range(_ROUNDS):
            basis = torch.linalg.qr(matrix @ torch.linalg.qr(matrix.T @ basis).Q).Q
    left, values, right = torch.linalg.svd(matrix if basis is None else basis.T @ matrix, full_matrices=False)
    roots = values[:rank].sqrt()
    return (left if basis is None else basis @ left)[:, :rank] * roots, roots[:, None] * right[:rank]
