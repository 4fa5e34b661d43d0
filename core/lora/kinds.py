"""What each kind of adapter adds to a weight. Each is a plain function of the adapter's parts, by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Parts = Mapping[str, torch.Tensor]


def _product(parts: Parts, name: str, core: str) -> torch.Tensor:
    """Two factors, with a convolution's kernel between them if there is one (Tucker)."""
    a, b = parts[f"{name}_a"], parts[f"{name}_b"]
    return torch.einsum("ijkl,jr,ip->prkl", parts[core], b, a) if core in parts else a @ b.flatten(1)


def _alpha(parts: Parts, rank: int) -> torch.Tensor | float:
    return parts["alpha"].reshape(()) / rank if "alpha" in parts else 1.0


def lora(parts: Parts) -> torch.Tensor:
    up, down = parts["up"].flatten(1), parts["down"]
    if "mid" in parts:
        down = torch.einsum("ijkl,jr->irkl", parts["mid"], down.flatten(1))
    return (up * _alpha(parts, len(parts["down"]))) @ down.flatten(1)


def loha(parts: Parts) -> torch.Tensor:
    first, second = _product(parts, "hada_w1", "hada_t1"), _product(parts, "hada_w2", "hada_t2")
    return first * second.view(first.shape) * _alpha(parts, len(parts["hada_w1_b"]))


def lokr(parts: Parts) -> torch.Tensor:
    """Alpha counts only if a side is itself factored."""
    outer = parts["lokr_w1"] if "lokr_w1" in parts else _product(parts, "lokr_w1", "")
    inner = parts["lokr_w2"] if "lokr_w2" in parts else _product(parts, "lokr_w2", "lokr_t2")
    ranks = [len(parts[name]) for name in ("lokr_w2_b", "lokr_w1_b") if name in parts]
    return torch.kron(outer * (_alpha(parts, ranks[0]) if ranks else 1.0), inner.flatten(1).contiguous())


def diff(parts: Parts) -> torch.Tensor:
    return parts["diff"]


@dataclass(frozen=True)
class Kind:
    name: str
    sign: str  # the start of a part's name that gives it away
    delta: Callable[[Parts], torch.Tensor]


KINDS = (Kind("LoRA", "up", lora), Kind("LoHa", "hada", loha), Kind("LoKr", "lokr", lokr), Kind("diff", "diff", diff))


def applied(weight: torch.Tensor, delta: torch.Tensor, parts: Parts, strength: float) -> torch.Tensor:
    """The weight with the delta added. DoRA then sets the length of each row or column."""
    if "magnitude" not in parts and "dora_scale" not in parts:
        return weight + strength * delta
    tuned, lengths = weight + delta, parts.get("magnitude", parts.get("dora_scale", weight))
    axis = 0 if len(lengths) == len(weight) else 1
    # For rows, ComfyUI's loader divides by the length before the change, where PEFT takes the one after it.
    measured = weight if axis == 0 and "dora_scale" in parts else tuned
    norms = torch.linalg.vector_norm(measured, dim=[dim for dim in range(weight.ndim) if dim != axis], keepdim=True)
    return torch.lerp(
        weight, tuned * (lengths.reshape(norms.shape) / (norms + torch.finfo(torch.float32).eps)), strength
    )
