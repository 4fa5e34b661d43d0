"""What each kind of adapter adds to a weight. Each is a plain function of the adapter's parts, by name.

With `rows`, it gives only those rows of its change. A kind that needs the base also finds the strength among the
parts, and those rows of the weight, as `base`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Parts = Mapping[str, torch.Tensor]
_ALL = slice(None)


def _product(parts: Parts, name: str, core: str, rows: slice | torch.Tensor = _ALL) -> torch.Tensor:
    """Multiply two factors, with a convolution's Tucker core between them if there is one."""
    a, b = parts[f"{name}_a"], parts[f"{name}_b"]
    return torch.einsum("ijkl,jr,ip->prkl", parts[core], b, a[:, rows]) if core in parts else a[rows] @ b.flatten(1)


def _alpha(parts: Parts, rank: int) -> torch.Tensor | float:
    return parts["alpha"].reshape(()) / rank if "alpha" in parts else 1.0


def lora(parts: Parts, rows: slice = _ALL) -> torch.Tensor:
    return torch.mm(*lora_factors(parts, rows))


def lora_factors(parts: Parts, rows: slice = _ALL) -> tuple[torch.Tensor, torch.Tensor]:
    up, down = parts["up"][rows].flatten(1), parts["down"]
    if "mid" in parts:
        down = torch.einsum("ijkl,jr->irkl", parts["mid"], down.flatten(1))
    return up * _alpha(parts, len(parts["down"])), down.flatten(1)


def loha(parts: Parts, rows: slice = _ALL) -> torch.Tensor:
    first, second = _product(parts, "hada_w1", "hada_t1", rows), _product(parts, "hada_w2", "hada_t2", rows)
    return first * second.view(first.shape) * _alpha(parts, len(parts["hada_w1_b"]))


def lokr(parts: Parts, rows: slice = _ALL) -> torch.Tensor:
    """The Kronecker product of two matrices. Alpha counts only if one of them is itself factored."""
    outer = parts["lokr_w1"] if "lokr_w1" in parts else _product(parts, "lokr_w1", "")
    ranks = [len(parts[name]) for name in ("lokr_w2_b", "lokr_w1_b") if name in parts]
    height = len(parts["lokr_w2"]) if "lokr_w2" in parts else parts["lokr_w2_a"].shape[1 if "lokr_t2" in parts else 0]
    numbers = torch.arange(*rows.indices(len(outer) * height), device=outer.device)
    own = numbers % height
    inner = parts["lokr_w2"][own] if "lokr_w2" in parts else _product(parts, "lokr_w2", "lokr_t2", own)
    factors = outer[numbers // height].flatten(1) * (_alpha(parts, ranks[0]) if ranks else 1.0)
    return (factors[:, :, None] * inner.flatten(1)[:, None]).flatten(1)


def diff(parts: Parts) -> torch.Tensor:
    return parts["diff"]


def glora(parts: Parts, rows: slice = _ALL) -> torch.Tensor:
    """`base @ A + B`. Old files apply the factors of each in the other order."""
    a1, a2, b1, b2 = (parts[name].flatten(1) for name in ("a1", "a2", "b1", "b2"))
    base = parts["base"]
    fits_old = b2.shape[1] == len(b1) == len(a1) == a2.shape[1]
    fits_new = len(b2) == b1.shape[1] == a1.shape[1] == len(a2)
    if fits_old and (not fits_new or len(a2) == len(b2) == base.shape[1]):
        return (b2[rows] @ b1 + base.flatten(1) @ a2 @ a1) * _alpha(parts, len(a1))
    mixed = (base.movedim(1, -1) @ a1 @ a2).movedim(-1, 1)
    return (b1[rows] @ b2 + mixed.flatten(1)) * _alpha(parts, len(a2))


def oft(parts: Parts, rows: slice = _ALL, is_limit_per_row: bool = False) -> torch.Tensor:
    """Rotate blocks of rows. As in ComfyUI, the strength counts here and once more when the change is added."""
    rotations, base = _rotations(parts, rows, is_limit_per_row), parts["base"]
    groups = base.reshape(*rotations.shape[:2], math.prod(base.shape[1:]))
    rotated = _rescaled(parts, (rotations.mT @ groups).reshape(base.shape), rows)
    return _dora_factor(parts) * parts["strength"] * (rotated - base)


def boft(parts: Parts, rows: slice = _ALL, is_limit_per_row: bool = False) -> torch.Tensor:
    """Butterfly OFT: each stage rotates rows that lie twice as far apart. The strength counts twice, as in `oft`."""
    base, stages = parts["base"], _rotations(parts, rows, is_limit_per_row)
    rotated, size = base.flatten(1).clone(), stages.shape[-1]
    for stage, rotations in enumerate(stages):
        order = torch.arange(len(base), device=base.device).view(-1, 2, size // 2 << stage).mT.flatten()
        eased = torch.lerp(torch.eye(size, device=base.device), rotations, parts["strength"])
        rotated[order] = (eased @ rotated[order].view(len(rotations), size, -1)).flatten(0, 1)
    return _dora_factor(parts) * (_rescaled(parts, rotated.view(base.shape), rows) - base)


def _rescaled(parts: Parts, rotated: torch.Tensor, rows: slice) -> torch.Tensor:
    if "rescale" not in parts:
        return rotated
    is_by_row = parts["rescale"].ndim == rotated.ndim and len(parts["rescale"]) > 1
    return rotated * (parts["rescale"][rows] if is_by_row else parts["rescale"])


def peft_oft(
    parts: Parts, rows: slice = _ALL, terms: int | None = 5, halves_last_term: bool = True, limit: float | None = None
) -> torch.Tensor:
    """Rotate blocks of columns. The file has the upper triangle of a skew matrix for each block, or one for all.

    The rotation is that many `terms` of Neumann's series for Cayley's transform, or with None the transform itself.
    """
    base, triangles = parts["base"], parts["oft_R"]
    size = (1 + math.isqrt(1 + 8 * triangles.shape[1])) // 2
    identity, skew = torch.eye(size, device=base.device), base.new_zeros(len(triangles), size, size)
    above, beside = torch.triu_indices(size, size, 1, device=base.device)
    skew[:, above, beside] = triangles
    skew = skew - skew.mT
    if limit is not None:
        skew = skew * (limit / len(skew) ** 0.5 / skew.norm(dim=(1, 2), keepdim=True).clamp(min=1e-30)).clamp(max=1)
    if terms is None:
        rotations = torch.linalg.solve(identity + skew, identity - skew, left=False) - identity
    else:
        count = max(terms, 4) if halves_last_term and terms > 2 else terms
        weights = {power: 1 if halves_last_term and power == count - 1 > 2 else 2 for power in range(1, count)}
        rotations = sum(
            (weight * torch.linalg.matrix_power(skew, power) for power, weight in weights.items()), 0 * skew
        )
    groups = base.reshape(len(base), -1, size).transpose(0, 1)
    change: torch.Tensor = groups @ rotations.mT
    return change.transpose(0, 1).reshape(base.shape)


def peft_ia3(parts: Parts, rows: slice = _ALL) -> torch.Tensor:
    """PEFT's IA3. A column of factors scales the outputs and their bias, and a row scales the inputs."""
    factors = parts["ia3_l"] - 1
    return _along(parts["base"], factors.flatten(), rows, is_for_inputs=len(factors) == 1)


def lycoris_ia3(parts: Parts, rows: slice = _ALL) -> torch.Tensor:
    """LyCORIS's IA3, which stores its factors minus 1."""
    base, factors, flag = parts["base"], parts["weight"].flatten(), parts["on_input"]
    fits_inputs = base.shape[1:2] == factors.shape
    return _along(base, factors, rows, is_for_inputs=fits_inputs and (flag.is_meta or bool(flag.any())))


def _along(base: torch.Tensor, factors: torch.Tensor, rows: slice, is_for_inputs: bool) -> torch.Tensor:
    if is_for_inputs:
        return base * factors.view(base.shape[1], *[1] * (base.ndim - 2))
    return base * factors[rows].view(len(base), *[1] * (base.ndim - 1))


def rows_together(parts: Parts) -> int:
    """The number of consecutive rows of the base that an adapter mixes, and that must be computed together."""
    if "oft_blocks" not in parts:
        return 1
    blocks = parts["oft_blocks"]
    return blocks.shape[-1] << (len(blocks) - 1 if blocks.ndim == 4 else 0)


def _rotations(parts: Parts, rows: slice, is_limit_per_row: bool) -> torch.Tensor:
    """The Cayley transform of OFT's blocks. Here `alpha` limits the joint norm of the skew matrices."""
    blocks = parts["oft_blocks"]
    own = blocks if rows == _ALL else blocks[..., rows.start // blocks.shape[-1] : rows.stop // blocks.shape[-1], :, :]
    skew = own - own.mT
    if "alpha" in parts:
        limit = parts["alpha"].reshape(()) * (math.prod(blocks.shape[-3:-1]) if is_limit_per_row else 1)
        skew = skew * torch.where(limit > 0, (limit / ((blocks - blocks.mT).norm() + 1e-8)).clamp(max=1), 1)
    identity = torch.eye(skew.shape[-1], device=skew.device)
    rotations: torch.Tensor = (identity + skew) @ torch.linalg.inv(identity - skew)
    return rotations


def _dora_factor(parts: Parts) -> torch.Tensor | float:
    """The extra factor of an OFT with DoRA, where ComfyUI uses the norm limit `alpha` as a scale too."""
    return parts.get("alpha", torch.zeros(())).reshape(()) if "dora_scale" in parts else 1.0


def replacement(parts: Parts) -> torch.Tensor:
    return parts["set_weight"] - parts["base"]


@dataclass(frozen=True)
class Kind:
    name: str
    sign: str  # the start of a part's name that identifies this kind
    delta: Callable[..., torch.Tensor]
    takes_rows: bool = False
    needs_base: bool = False
    dimensions: int | None = None  # of that part, where two kinds share it


KINDS = (
    Kind("LoRA", "up", lora, takes_rows=True),
    Kind("LoHa", "hada", loha, takes_rows=True),
    Kind("LoKr", "lokr", lokr, takes_rows=True),
    Kind("diff", "diff", diff),
    Kind("GLoRA", "a1", glora, needs_base=True),
    Kind("OFT", "oft_blocks", oft, needs_base=True, dimensions=3),
    Kind("BOFT", "oft_blocks", boft, needs_base=True, dimensions=4),
    Kind("OFT", "oft_R", peft_oft, needs_base=True),
    Kind("IA3", "ia3_l", peft_ia3, needs_base=True),
    Kind("IA3", "on_input", lycoris_ia3, needs_base=True),
    Kind("replacement", "set_weight", replacement, needs_base=True),
)
