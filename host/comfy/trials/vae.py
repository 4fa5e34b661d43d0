from collections.abc import Mapping
from typing import Any

import comfy.sd
import torch

from ..versions import TorchTensors
from .diffusion import configuration
from .outcome import Outcome

_HALVES = ("encoder", "decoder", "previewer")  # some VAEs are released one half at a time


def try_vae(metadata: Mapping[str, str], files: list[TorchTensors], outcome: Outcome) -> None:
    def note(network: torch.nn.Module, keys: tuple[list[str], list[str]]) -> None:
        outcome.note(network, *keys)
        for half, module in network.named_children():
            weights = {f"{half}.{name}" for name, _ in module.named_parameters()}
            if half in _HALVES and weights and weights <= set(outcome.missing):
                outcome.absent_halves.append(half)
                outcome.missing = [key for key in outcome.missing if key not in weights]

    class Watched(comfy.sd.VAE):  # type: ignore[misc]
        """The host's VAE picks its network and loads it in its constructor, so the hook is added in between."""

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "first_stage_model" and value is not None and not outcome.taken_for:
                outcome.taken_for = type(value).__name__
                value.register_load_state_dict_post_hook(note)
            super().__setattr__(name, value)

    Watched(sd=files[0], metadata=dict(metadata), device=torch.device("cpu"))  # so that its patcher is never dynamic


def try_vae_in_checkpoint(metadata: Mapping[str, str], files: list[TorchTensors], outcome: Outcome) -> None:
    (file,) = files
    config, _, _ = configuration(file, metadata)
    own = {key.removeprefix(it): file[key] for it in config.vae_key_prefix for key in file if key.startswith(it)}
    try_vae(metadata, [config.process_vae_state_dict(own)], outcome)
