import copy
import json
import re
from collections.abc import Callable

import comfy.model_detection
import comfy.supported_models
import torch
from diffusion_oracle import without_data

from weightloom.host.comfy.versions import without_dynamic_vram

Tensors = dict[str, torch.Tensor]


def blank(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


class Case:
    """One released model. Further keywords are the network's config, over the class's own `unet_config`.

    respell:  steps from the network's names to the released file's
    marks:    keys and shapes from which the host's detector fills in the config, where it fixes most of it
    header:   config that the file has in its metadata, where it overrides the detector
    outside:  shapes of tensors that the host needs beside the network; a checkpoint has them outside the prefix
    real:     a pattern for the keys whose values the host reads
    """

    def __init__(
        self,
        host_class: str,
        *respell: Callable[[Tensors], Tensors],
        marks: dict[str, tuple] | None = None,
        header: dict | None = None,
        outside: dict[str, tuple] | None = None,
        real: str | None = None,
        **config,
    ):
        self.host_class, self.respell, self.real, self.config = host_class, respell, real, config
        self.marks, self.header, self.outside = marks or {}, header or {}, outside or {}

    @property
    def metadata(self) -> dict[str, str]:
        return {"config": json.dumps({"transformer": self.header})} if self.header else {}

    @without_dynamic_vram()  # where layers have no weights to take shapes from
    def build(self) -> Tensors:
        """Floats are bf16. Every tensor is meta, but for markers and those that `real` matches."""
        tensors = {
            key: blank(*tensor.shape) if tensor.is_floating_point() else torch.empty_like(tensor, device="meta")
            for key, tensor in self._network().state_dict().items()
        }
        for step in self.respell:
            tensors = step(tensors)
        for key, tensor in (tensors | _blanks(self.outside)).items():
            is_real = tensor.numel() == 0 or (self.real and re.search(self.real, key))
            tensors[key] = torch.ones(tensor.shape, dtype=tensor.dtype) if is_real else tensor
        return tensors

    def _network(self) -> torch.nn.Module:
        host_class = getattr(comfy.supported_models, self.host_class)
        detected = comfy.model_detection.detect_unet_config(_blanks(self.marks), "") if self.marks else {}
        # A deep copy, because the UNet uses up the lists in its config.
        model_config = host_class(copy.deepcopy(detected | host_class.unet_config | self.config | self.header))
        model_config.set_inference_dtype(torch.bfloat16, None)
        with torch.inference_mode(), without_data():
            return model_config.get_model(_blanks(self.outside)).diffusion_model


def _blanks(shapes: dict[str, tuple]) -> Tensors:
    return {key: blank(*shape) for key, shape in shapes.items()}


def renamed(*rules: tuple[str, str]) -> Callable[[Tensors], Tensors]:
    """Each rule is a pattern and its replacement."""

    def rename(key: str) -> str:
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        return key

    return lambda tensors: {rename(key): tensor for key, tensor in tensors.items()}


def fused(pattern: str, replacement: str) -> Callable[[Tensors], Tensors]:
    """Stacks the rows of the tensors that get the same name."""

    def fuse(tensors: Tensors) -> Tensors:
        result = {}
        for key, tensor in tensors.items():
            name = re.sub(pattern, replacement, key)
            result[name] = blank(len(result[name]) + len(tensor), *tensor.shape[1:]) if name in result else tensor
        return result

    return fuse


NORM_SCALES = renamed((r"(_norm|\.norms?(\.\d+)?)\.weight$", r"\1.scale"))
