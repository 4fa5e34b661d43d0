"""Reading the effective weight of one of the host's layers.

Clones share one network, which sampling patches in place. So each weight is looked up as it is read, from the
backup if there is one: what the network holds at that moment may already include a LoRA, or another clone's.
"""

from typing import Any

import comfy.lora
import torch

from ...core.quant.names import COLUMN_SCALES, LEGACY_PARTS, SCALE
from .versions import is_dynamic

_LEGACY_SCALE = LEGACY_PARTS[SCALE]
_SMALL_LAYER = 16 * 1024  # bytes; dynamic VRAM leaves a layer up to this size in the type of its file


class LayerWeight:
    """One tensor of a layer, and what the host does to it on the way to the sampler."""

    def __init__(self, patcher: Any, layer: Any, key: str) -> None:
        self._patcher, self._layer, self.key, self._name = patcher, layer, key, key.rpartition(".")[2]
        self._is_dynamic = is_dynamic(patcher)
        self.patches = list(patcher.patches[key]) if key in patcher.patches and self._takes_patches() else []
        self.is_quantized = hasattr(self.stored(), "_qdata")
        self.dtype = self._dtype()
        self._scale, self._column_scales = map(self._beside, (_LEGACY_SCALE, COLUMN_SCALES))
        self.is_scaled = self.is_quantized or bool(self._scale or self._column_scales)

    def stored(self) -> Any:
        if self.key in self._patcher.backup:
            return self._patcher.backup[self.key].weight
        if self.key in self._patcher.hook_backup:
            return self._patcher.hook_backup[self.key][0]
        return getattr(self._layer, self._name)

    @property
    def shape(self) -> tuple[int, ...]:
        if self._is_expert_bank():  # the host may keep it as one matrix
            return self._layer.num_experts, self._layer.out_features, self._layer.in_features
        return tuple(self.stored().shape)

    def real(self, is_patched: bool) -> torch.Tensor:
        """The values that the layer's input is multiplied by, in fp32."""
        values: torch.Tensor = self._decoded()
        if is_patched:
            values = comfy.lora.calculate_weight(self.patches, values, self.key)
        if is_patched and self._scale and self._scale.patches:  # the stock merges mix these scales too
            values *= self._scale.real(True) / self._scale.real(False)
        if self._column_scales:  # the layer multiplies its input by them, so they scale a LoRA too
            values *= self._column_scales.real(is_patched)
        return values

    def _decoded(self) -> Any:
        if self.is_quantized:
            # `to` may decode it at once, in 16 bits. This moves the codes, and only sets the type to decode to.
            codes = torch.ops.aten._to_copy(self.stored(), device=torch.device("cpu"), dtype=torch.float32)
            if self._is_expert_bank():  # the formats decode one matrix at a time
                return torch.stack([self._layer._expert_qt_from(codes, it).dequantize() for it in range(self.shape[0])])
            return codes.dequantize()
        weight = self.stored().to(self.dtype).to(device="cpu", dtype=torch.float32, copy=True)
        if self._scale:  # not by the layer, whose scale may be patched by now
            return weight.mul_(self._scale.real(False))
        convert = getattr(self._layer, f"convert_{self._name}", None)  # another pack's layer may decode itself
        return convert(weight, inplace=True) if convert else weight

    def _is_expert_bank(self) -> bool:
        return self.is_quantized and hasattr(self._layer, "_expert_qt_from")

    def _beside(self, name: str) -> "LayerWeight | None":
        if self._name != "weight" or getattr(self._layer, name, None) is None:
            return None
        return LayerWeight(self._patcher, self._layer, self.key.removesuffix(self._name) + name)

    def _takes_patches(self) -> bool:
        """The host patches no buffer, nor a module whose children have weights, as Wan's blocks with `modulation`.

        Dynamic VRAM also skips each layer that is not one of the host's own kinds.
        """
        names = {name for name, _ in self._layer.named_parameters(remove_duplicate=False)}
        is_leaf = self._name in names and not any("." in name for name in names)
        return is_leaf and (hasattr(self._layer, "comfy_cast_weights") or not self._is_dynamic)

    def _dtype(self) -> torch.dtype:
        """The weight's effective type. Dynamic VRAM keeps the file's tensor, and casts it on its way to the card."""
        own: torch.dtype = self.stored().dtype
        if not self._is_dynamic or self.is_quantized:
            return own
        wanted = getattr(self._layer, f"{self._name}_comfy_model_dtype", own)
        size = sum(it.nbytes for it in self._layer.parameters(recurse=False))
        is_spared = hasattr(self._layer, "comfy_cast_weights") and size <= _SMALL_LAYER
        return own if is_spared or wanted.itemsize > own.itemsize else wanted  # a wider type changes no value
