import re
from collections.abc import Mapping
from typing import Any

import comfy.model_detection
import comfy.sd
import comfy.utils
import torch

from ..versions import TorchTensors, supported, with_tags
from .outcome import Outcome


def try_diffusion_model(metadata: Mapping[str, str], files: list[TorchTensors], outcome: Outcome) -> None:
    config, own, others = configuration(files[0], metadata)
    if config is None:
        return
    name = re.sub(r"^WAN(\d)(\d)", r"Wan \1.\2", type(config).__name__)
    outcome.taken_for, outcome.settings = name.replace("_", " ").removesuffix(" T2V"), dict(config.unet_config)
    config.set_inference_dtype(torch.float32, None)
    network = config.get_model(others | own, "").diffusion_model
    outcome.note(network, *network.load_state_dict(config.process_unet_state_dict(own), strict=False))


def configuration(file: TorchTensors, metadata: Mapping[str, str]) -> tuple[Any, TorchTensors, TorchTensors]:
    """What the host takes a file for, the network's tensors under the host's names, and the file's other tensors."""
    detection, file = comfy.model_detection, with_tags(file)
    prefix = detection.unet_prefix_from_state_dict(file)
    inside = {key.removeprefix(prefix): tensor for key, tensor in file.items() if key.startswith(prefix)}
    others = {key: tensor for key, tensor in file.items() if inside and not key.startswith(prefix)}
    own = with_tags(inside or file)

    # The three attempts of the stock loader: native names, a diffusers DiT, a diffusers UNet.
    metadata_if_read = supported(comfy.sd.load_diffusion_model_state_dict, metadata=dict(metadata))
    if config := detection.model_config_from_unet(own, "", **metadata_if_read):
        return config, own, others
    if converted := detection.convert_diffusers_mmdit(own, ""):
        return detection.model_config_from_unet(converted, ""), converted | own, others
    if config := detection.model_config_from_diffusers_unet(own):
        names = comfy.utils.unet_to_diffusers(config.unet_config)
        return config, {names.get(key, key): tensor for key, tensor in own.items()}, others
    return None, own, others
