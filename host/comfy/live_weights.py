"""The weights of a MODEL, CLIP or VAE with its patches applied, one key at a time.

Clones share one network, which sampling patches in place. So each weight is looked up as it is read, from the
backup if there is one: what the network holds at that moment may already include a LoRA, or another clone's.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import comfy.lora
import comfy.model_patcher
import torch

from ...core import Report, WeightloomError
from ...core.toolkit import (
    BF16,
    BY_TORCH,
    E4M3,
    E5M2,
    INPUT_SCALE,
    LEGACY_PARTS,
    MARKER,
    TAG,
    LazyTensor,
    PlainTensor,
    Source,
    Workspace,
    some,
)
from .packed_weights import PLACEHOLDER, is_packed, packed_tensor

_QUANTIZATION_PARTS = (TAG, MARKER, INPUT_SCALE, *LEGACY_PARTS.values(), "pre_quant_scale")
_NOT_WEIGHTS = ("object_patches", "hook_patches", "injections", "wrappers", "weight_wrapper_patches", "forced_hooks")


def live_tensors(patcher: Any, prefix: str, title: str, report: Report) -> dict[str, LazyTensor]:
    """By key, less `prefix`."""
    tensors: dict[str, LazyTensor] = {}
    ignored = [key for key in patcher.patches if key.startswith(prefix) and _is_never_patched(patcher, key)]
    for key in patcher.model_state_dict(prefix):
        leaf = key.rpartition(".")[2]
        if leaf in _QUANTIZATION_PARTS or (leaf.startswith("weight_") and not _is_attribute(patcher, key)):
            continue
        if key.endswith(PLACEHOLDER) and not _is_attribute(patcher, key.removesuffix(".weight")):
            continue
        weight, _ = _original(patcher, key)
        patches = [] if key in ignored else list(patcher.patches.get(key, ()))
        if is_packed(weight):
            tensors[key[len(prefix) :]] = packed_tensor(weight, patches, key, f"{key} of the {title}")
            continue
        is_narrow = weight.is_floating_point() and (weight.element_size() == 1 or hasattr(weight, "_qdata"))
        is_scaled = is_narrow and (
            hasattr(weight, "_qdata") or _is_attribute(patcher, key[: -len(leaf)] + "scale_weight")
        )
        is_computed = is_scaled or bool(patches)
        dtype = BF16 if is_narrow and is_computed else BY_TORCH[weight.dtype]
        step = _LiveWeight(patcher, key, weight, patches if is_computed else None, f"{key} of the {title}")
        tensor = PlainTensor(tuple(weight.shape), dtype, step, not is_computed, is_narrow and is_computed)
        if is_computed if is_narrow else _was_fp8(weight):
            unpatched = _LiveWeight(patcher, key, weight, [] if is_scaled else None, step.origin)
            source = PlainTensor(tensor.shape, BY_TORCH[unpatched.dtype], unpatched)
            tensor = replace(tensor, made_from=source, is_edited=bool(patches))
        tensors[key[len(prefix) :]] = tensor
    patched = sum(key.startswith(prefix) for key in patcher.patches) - len(ignored)
    report.add(title, f"{len(tensors):,} tensors, {patched:,} of them patched")
    if ignored:
        report.warn(
            f"ComfyUI's sampler does not apply the patches on {some(ignored, 2)}, so they are left out here too."
        )
    if left_out := _other_patches(patcher):
        report.warn(f"The {title} has patches that are not weights, and are left out: {some(left_out, 8)}.")
    return tensors


def _was_fp8(weight: torch.Tensor) -> bool:
    """The host may widen a plain fp8 file as it loads it. The values still lie on the grid."""
    if weight.ndim != 2 or not weight.is_floating_point() or weight.is_meta:
        return False
    sample = weight[0, :256].float().cpu()
    is_varied = len(sample.unique()) > 8
    return is_varied and any(torch.equal(sample.to(it.carrier).float(), sample) for it in (E4M3, E5M2))


def _is_never_patched(patcher: Any, key: str) -> bool:
    """The host skips the tensors of a module whose children have weights, such as Wan's `modulation`."""
    owner = patcher.model.get_submodule(key.rpartition(".")[0])
    return any(True for child in owner.children() for _ in child.parameters())


def _is_attribute(patcher: Any, key: str) -> bool:
    owner, _, name = key.rpartition(".")
    return getattr(patcher.model.get_submodule(owner), name, None) is not None


def _original(patcher: Any, key: str) -> tuple[torch.Tensor, Any]:
    weight, _, convert = comfy.model_patcher.get_key_weight(patcher.model, key)
    if key in patcher.hook_backup:
        weight = patcher.hook_backup[key][0]
    if key in patcher.backup:
        weight = patcher.backup[key].weight
    return weight, convert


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
    is_whole = True

    def __init__(self, patcher: Any, key: str, like: torch.Tensor, patches: list[Any] | None, origin: str) -> None:
        """With `patches` None, the weight is copied as it is."""
        super().__init__(like.numel(), like.dtype if patches is None else torch.float32, origin)
        self.working_bytes = 0 if patches is None else 3 * self.nbytes
        self._patcher, self._key, self._patches = patcher, key, patches

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        weight, convert = _original(self._patcher, self._key)
        if self._patches is not None:
            weight = weight.to(device="cpu", dtype=torch.float32, copy=True)
            weight = convert(weight, inplace=True) if convert else weight
            weight = comfy.lora.calculate_weight(self._patches, weight, self._key)
        if weight.numel() != len(out):
            raise WeightloomError(f"A patch changes the shape of {self.origin}. Save this model with the stock nodes.")
        out.view(weight.shape).copy_(weight)
