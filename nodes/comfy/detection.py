"""Asking ComfyUI's own detector, on shapes alone. Its loaders only log what is missing, and sample on regardless."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import comfy.model_detection
import comfy.ops
import comfy.sd
import comfy.utils
import torch

from ...core import StateDict, WeightloomError, to_tensors
from ...core.ops.loadability import comfy_faults
from ...core.ops.select import standalone
from ...core.tensor import PlainTensor
from ...core.wording import counted, shape_text, some


@dataclass(frozen=True)
class Detected:
    name: str
    unused: list[str]
    defaulted: list[str]  # buffers that the model fills in itself


class _PlainOperations(comfy.ops.manual_cast):  # type: ignore[misc]
    """Under dynamic VRAM the host's own layers have no shape until they are loaded."""

    Linear = torch.nn.Linear
    Embedding = torch.nn.Embedding


def diffusion_model(state_dict: StateDict) -> StateDict:
    models = state_dict.anatomy.of_kind("diffusion")
    if not models:
        found = ", ".join(map(str, state_dict.anatomy.components))
        raise WeightloomError(f"{state_dict.name} has no diffusion model, only: {found}. Connect one that has.")
    return standalone(state_dict, models[0])


def detect(state_dict: StateDict) -> Detected:
    """What ComfyUI takes the diffusion model for. It raises, with the reason, unless it would load whole."""
    model = diffusion_model(state_dict)
    for fault in comfy_faults(model, model.anatomy.components[0]):
        raise WeightloomError(f"{model.name}: {fault}")
    try:
        config, given = _configuration(_stand_ins(model), dict(model.metadata))
        network = config and _skeleton(config, given)
        given = config and config.process_unet_state_dict(given)
    except Exception as error:  # the detector meets any key that it expects and lacks with a bare KeyError
        raise WeightloomError(
            f"ComfyUI fails on {model.name} with {type(error).__name__}: {str(error)[:300]}. "
            "The model is incomplete, or its `config` metadata is wrong: Inspect shows both."
        ) from error
    if network is None:
        raise WeightloomError(
            f"This ComfyUI does not recognise {model.name} (family: {model.anatomy.components[0].family}). "
            "Update ComfyUI, or use the model's single-file release."
        )
    name = type(config).__name__
    return Detected(name, *check_fit(network, given, f"ComfyUI takes {model.name} for {name}"))


def check_fit(network: torch.nn.Module, given: dict[str, torch.Tensor], claim: str) -> tuple[list[str], list[str]]:
    """Stop at a missing parameter or a wrong shape. Returns the unused keys and the missing buffers."""
    expected, parameters = network.state_dict(), dict(network.named_parameters())
    misshapen = [
        f"{key} is {shape_text(given[key].shape)}, not {shape_text(tensor.shape)}"
        for key, tensor in expected.items()
        if key in given and given[key].shape != tensor.shape and given[key].numel() * tensor.numel() != 1
    ]
    missing = [key for key in expected if key not in given]
    if lacking := [key for key in missing if key in parameters]:
        misshapen.insert(0, f"it lacks {counted(len(lacking), 'weight')}: {some(lacking, 5)}")
    if misshapen:
        raise WeightloomError(f"{claim}, but {some(misshapen)}. Start from the complete model, and check each edit.")
    return [key for key in given if key not in expected], missing


def supported(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    """Those of the arguments that this version of ComfyUI knows."""
    known = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in known}


def _stand_ins(model: StateDict) -> dict[str, torch.Tensor]:
    """Tensors without data, but for the markers: the detector reads their values."""
    markers = {key: it for key in model.anatomy.markers if isinstance(it := model.tensors[key], PlainTensor)}
    empty = {key: torch.empty(tensor.shape, device="meta") for key, tensor in model.tensors.items()}
    return empty | (to_tensors(StateDict(markers)) if markers else {})


def _configuration(tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> tuple[Any, dict[str, torch.Tensor]]:
    """The three attempts of the stock loader: native names, a diffusers DiT, a diffusers UNet."""
    detection = comfy.model_detection
    metadata_if_read = supported(comfy.sd.load_diffusion_model_state_dict, metadata=metadata)
    if config := detection.model_config_from_unet(tensors, "", **metadata_if_read):
        return config, tensors
    if converted := detection.convert_diffusers_mmdit(tensors, ""):
        return detection.model_config_from_unet(converted, ""), converted | tensors
    if config := detection.model_config_from_diffusers_unet(tensors):
        names = comfy.utils.unet_to_diffusers(config.unet_config)
        return config, {names.get(key, key): tensor for key, tensor in tensors.items()}
    return None, tensors


def _skeleton(config: Any, tensors: dict[str, torch.Tensor]) -> torch.nn.Module:
    config.set_inference_dtype(torch.float32, None)
    config.custom_operations = _PlainOperations
    network: torch.nn.Module = config.get_model(tensors, "", device=torch.device("meta")).diffusion_model
    return network
