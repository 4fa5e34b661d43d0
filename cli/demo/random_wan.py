"""Wan 2.1 at any size, with random weights that are made as they are written."""

import math
import zlib
from collections.abc import Sequence

import torch

from ...core import StateDict
from ...core.engine import Step, Workspace
from ...core.families.spellings.table import Shapes
from ...core.model.dtypes import BY_NAME
from ...core.model.provenance import Provenance
from ...core.model.tensor import PlainTensor


def wan_shapes(depth: int, dim: int, ffn: int) -> dict[str, tuple[int, ...]]:
    """Wan's tensor shapes. 1.3B is (30, 1536, 8960) and 14B (40, 5120, 13824). ComfyUI needs `dim % 128 == 0`."""
    layers: dict[str, tuple[int, ...]] = {
        "patch_embedding": (dim, 16, 1, 2, 2),
        "text_embedding.0": (dim, 4096),
        "text_embedding.2": (dim, dim),
        "time_embedding.0": (dim, 256),
        "time_embedding.2": (dim, dim),
        "time_projection.1": (6 * dim, dim),
        "head.head": (64, dim),
    }
    shapes: dict[str, tuple[int, ...]] = {"head.modulation": (1, 2, dim)}
    for block in (f"blocks.{index}" for index in range(depth)):
        shapes[f"{block}.modulation"] = (1, 6, dim)
        layers |= {f"{block}.norm3": (dim,), f"{block}.ffn.0": (ffn, dim), f"{block}.ffn.2": (dim, ffn)}
        for attention in (f"{block}.self_attn", f"{block}.cross_attn"):
            layers |= {f"{attention}.{letter}": (dim, dim) for letter in "qkvo"}
            shapes |= {f"{attention}.norm_{letter}.weight": (dim,) for letter in "qk"}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return dict(sorted(shapes.items()))


def random_model(shapes: Shapes, seed: int, dtype: str = "bf16") -> StateDict:
    tensors = {
        key: PlainTensor(it, BY_NAME[dtype], _Noise(key, it, seed), is_rounded=False) for key, it in shapes.items()
    }
    return StateDict(tensors, provenance=Provenance(f"random model {seed}"))


class _Noise(Step):
    def __init__(self, key: str, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(math.prod(shape), torch.float32, f"{seed} {key}")
        is_weight = key.endswith((".weight", ".scale"))
        self._mean = 1.0 if is_weight and len(shape) == 1 else 0.0
        self._spread = math.prod(shape[1:]) ** -0.5 if is_weight and len(shape) > 1 else 0.02

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self.origin} {start}".encode()))
        out.normal_(self._mean, self._spread, generator=generator)
