"""The weights of a MODEL, CLIP or VAE with its patches applied, one key at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ...core import Report, WeightloomError
from ...core.basics.wording import some
from ...core.engine import Workspace
from ...core.model.dtypes import BF16, BY_TORCH, E4M3, E5M2
from ...core.model.tensor import LazyTensor, PlainTensor
from ...core.quant.names import COLUMN_SCALES, INPUT_SCALE, LEGACY_PARTS, MARKER, TAG
from ...core.steps.sources import Source
from .layer_weight import LayerWeight
from .packed_weights import PLACEHOLDER, is_packed, packed_tensor

_QUANTIZATION_PARTS = (TAG, MARKER, INPUT_SCALE, *LEGACY_PARTS.values(), COLUMN_SCALES)
_NOT_WEIGHTS = ("object_patches", "hook_patches", "injections", "wrappers", "weight_wrapper_patches", "forced_hooks")


def live_tensors(patcher: Any, prefix: str, title: str, report: Report) -> dict[str, LazyTensor]:
    """A patcher's tensors with their patches applied lazily, by key without `prefix`."""
    layers = dict(patcher.model.named_modules(remove_duplicate=False))
    tensors: dict[str, LazyTensor] = {}
    patched: set[str] = set()
    others: list[str] = []
    for key, entry in patcher.model_state_dict(prefix).items():
        path, _, name = key.rpartition(".")
        origin = f"{key} of the {title}"
        if isinstance(getattr(layers.get(path), name, None), torch.Tensor):
            weight = LayerWeight(patcher, layers[path], key)
            if weight.patches:
                patched.add(key)
            if name not in _QUANTIZATION_PARTS:
                tensors[key[len(prefix) :]] = _lazy(weight, origin)
        elif name in _QUANTIZATION_PARTS or name.startswith("weight_") or key.endswith(PLACEHOLDER):
            continue
        elif isinstance(entry, torch.Tensor) and not entry.is_meta:  # a setting, which the host saves and loads too
            tensors[key[len(prefix) :]] = PlainTensor.of(entry, origin)
        else:
            others.append(key)
    report.add(title, f"{len(tensors):,} tensors, {len(patched):,} of them patched")
    if ignored := [key for key in patcher.patches if key.startswith(prefix) and key not in patched]:
        report.warn(
            f"ComfyUI's sampler does not apply the patches on {some(ignored, 2)}, so they are left out here too."
        )
    if others:
        report.warn(f"The {title} has entries that a model file cannot hold, and are left out: {some(others)}.")
    if left_out := _other_patches(patcher):
        report.warn(f"The {title} has patches that are not weights, and are left out: {some(left_out, 8)}.")
    return tensors


def _lazy(weight: LayerWeight, origin: str) -> LazyTensor:
    if is_packed(weight.stored()):
        return packed_tensor(weight.stored(), weight.patches, weight.key, origin)
    is_narrow = weight.is_quantized or (weight.dtype.is_floating_point and weight.dtype.itemsize == 1)
    is_computed = weight.is_scaled or bool(weight.patches)
    has_grown = is_narrow and is_computed
    step = _LiveWeight(weight, bool(weight.patches), origin)
    tensor = PlainTensor(weight.shape, BF16 if has_grown else BY_TORCH[weight.dtype], step, not is_computed, has_grown)
    if has_grown or (not is_narrow and _was_fp8(weight.stored())):
        unpatched = _LiveWeight(weight, False, origin)
        source = PlainTensor(weight.shape, BY_TORCH[unpatched.dtype], unpatched)
        return replace(tensor, made_from=source, is_edited=bool(weight.patches))
    return tensor


def _was_fp8(weight: torch.Tensor) -> bool:
    """Whether a sample of the values lies on an fp8 grid. The host may widen a plain fp8 file as it loads it."""
    if weight.ndim != 2 or not weight.is_floating_point() or weight.is_meta:
        return False
    sample = weight[0, :256].float().cpu()
    is_varied = len(sample.unique()) > 8
    return is_varied and any(torch.equal(sample.to(it.carrier).float(), sample) for it in (E4M3, E5M2))


def _other_patches(patcher: Any) -> list[str]:
    names = [name for name in patcher.model_options if name != "transformer_options"]
    for name, value in patcher.model_options.get("transformer_options", {}).items():
        names += map(str, value) if isinstance(value, dict) and name.startswith("patches") else [name]
    for attribute in _NOT_WEIGHTS:
        value = getattr(patcher, attribute, None)
        if isinstance(value, dict):
            names += [str(name) if attribute == "object_patches" else attribute for name, it in value.items() if it]
        elif value:
            names.append(attribute)
    return [name for name in dict.fromkeys(names) if name != "manual_cast_dtype"]


class _LiveWeight(Source):
    """Reads a loaded weight: in fp32 if there is a scale or a patch to apply, and otherwise as it is."""

    is_whole = True

    def __init__(self, weight: LayerWeight, is_patched: bool, origin: str) -> None:
        self._weight, self._is_patched, self._is_computed = weight, is_patched, is_patched or weight.is_scaled
        super().__init__(torch.Size(weight.shape).numel(), torch.float32 if self._is_computed else weight.dtype, origin)
        self.working_bytes = 3 * self.nbytes if self._is_computed else 0

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        values = self._weight.real(self._is_patched) if self._is_computed else self._weight.stored()
        if values.numel() != len(out):
            raise WeightloomError(f"A patch changes the shape of {self.origin}. Save this model with the stock nodes.")
        out.view(values.shape).copy_(values)
