"""A ComfyUI node that stands in for the text encoder and the VAE of the model in `digits.py`."""

from typing import Any

import folder_paths
import torch
from comfy.latent_formats import Wan21
from safetensors.torch import load_file


class DigitInputs:
    RETURN_TYPES, FUNCTION = ("CONDITIONING", "LATENT", "VAE"), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"digit": ("INT", {"min": 0, "max": 9})}}

    def run(self, digit: int) -> tuple[Any, ...]:
        self._known = load_file(f"{folder_paths.models_dir}/digits.safetensors")
        return [[self._known["prompts"][digit, None], {}]], {"samples": torch.zeros(1, 16, 1, 8, 8)}, self

    def decode(self, samples: torch.Tensor) -> torch.Tensor:
        patches = Wan21().process_in(samples) * self._known["spread"] + self._known["mean"]
        return (torch.nn.functional.pixel_shuffle(patches[:, :, 0], 4) / 2 + 0.5).clamp(0, 1).movedim(1, -1)


NODE_CLASS_MAPPINGS = {"DigitInputs": DigitInputs}
