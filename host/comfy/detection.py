"""Asking ComfyUI's own detector, on shapes alone. Its loaders only log what is missing, and sample on regardless."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import comfy.model_detection
import comfy.ops
import comfy.sd
import comfy.utils
import torch

from ...core import StateDict, WeightloomError, to_tensors
from ...core.toolkit import comfy_faults, counted, shape_text, some, standalone

_KINDS = {"diffusion": "diffusion model", "text": "text encoder", "vae": "VAE"}


@dataclass(frozen=True)
class Detected:
    config: Any
    depths: list[int]
    unused: list[str]

    def __str__(self) -> str:
        name = re.sub(r"^WAN(\d)(\d)", r"Wan \1.\2", type(self.config).__name__).replace("_", " ").removesuffix(" T2V")
        return f"{name}, {' + '.join(map(str, self.depths))} block{'s' * (self.depths != [1])}" if self.depths else name


class PlainOperations(comfy.ops.manual_cast):  # type: ignore[misc]
    """Under dynamic VRAM the host's own layers have no shape until they are loaded."""

    Linear = torch.nn.Linear
    Embedding = torch.nn.Embedding


def components(state_dict: StateDict, kind: str, or_unknown: bool = False) -> list[StateDict]:
    """Each as a file of its own would hold it. A lone model of no family that we know may be of any kind."""
    found, every = state_dict.anatomy.of_kind(kind), state_dict.anatomy.components
    if not found and (or_unknown or kind == "text") and len(every) == 1 and not every[0].family.is_known:
        return [state_dict]
    if not found:
        raise WeightloomError(
            f"{state_dict.name} has no {_KINDS[kind]}, only: {', '.join(map(str, every))}. Connect one that has."
        )
    for component in found:
        for fault in comfy_faults(state_dict, component):
            raise WeightloomError(f"{state_dict.name}: {fault}")
    return [standalone(state_dict, component) for component in (found if kind == "text" else found[:1])]


def detect(state_dict: StateDict) -> Detected:
    """What ComfyUI takes the diffusion model for. It raises, with the reason, unless it would load whole."""
    (model,) = components(state_dict, "diffusion")
    with blaming(model.name, "The model is incomplete, or its `config` metadata is wrong: Inspect shows both"):
        config, given = _configuration(stand_ins(model), dict(model.metadata))
        if config is None:
            raise WeightloomError(
                f"This ComfyUI does not recognise {model.name} (family: {model.anatomy.components[0].family}). "
                "Update ComfyUI, or use the model's single-file release."
            )
        config.set_inference_dtype(torch.float32, None)
        config.custom_operations = PlainOperations
        network = config.get_model(given, "", device=torch.device("meta")).diffusion_model
        claim = f"ComfyUI takes {model.name} for {Detected(config, [], [])}"
        unused = check_fit(network, config.process_unet_state_dict(given), claim)
    depths = Counter(block.stack for block in model.anatomy.trunk)
    return Detected(config, list(depths.values()), [key for key in unused if key not in model.anatomy.markers])


def check_fit(network: torch.nn.Module, given: dict[str, torch.Tensor], claim: str) -> list[str]:
    """Stop at a missing parameter or a wrong shape. Returns the keys that the network has no use for."""
    shapes = {key: tuple(tensor.shape) for key, tensor in network.state_dict().items()}
    required = [key for key, _ in network.named_parameters()]
    for name, layer in network.named_modules():
        if isinstance(layer, torch.nn.Linear) and layer.weight is None:  # made only as it is loaded
            shapes[f"{name}.weight"] = (layer.out_features, layer.in_features)
            required.append(f"{name}.weight")
    faults = [
        f"{key} is {shape_text(given[key].shape)}, not {shape_text(shape)}"
        for key, shape in shapes.items()
        if key in given and given[key].shape != shape and (given[key].shape, shape) != ((1,), ())
    ]
    if lacking := [key for key in required if key not in given]:
        faults.insert(0, f"it lacks {counted(len(lacking), 'weight')}: {some(lacking, 5)}")
    if faults:
        raise WeightloomError(f"{claim}, but {some(faults)}. Start from the complete model, and check each edit.")
    return [key for key in given if key not in shapes]


@contextmanager
def blaming(name: str, remedy: str) -> Iterator[None]:
    """The host meets a key that it expects and lacks with a bare KeyError."""
    try:
        yield
    except WeightloomError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:500]
        raise WeightloomError(f"ComfyUI cannot load {name}: {type(error).__name__}: {cause}. {remedy}.") from error


def supported(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    """Those of the arguments that this version of ComfyUI knows."""
    known = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in known}


def stand_ins(model: StateDict) -> dict[str, torch.Tensor]:
    """Weights without data. The rest is small and real: the host reads markers and tokenizers."""
    learned = model.anatomy.learned
    real = to_tensors(StateDict({key: tensor for key, tensor in model.tensors.items() if key not in learned}))
    return {key: torch.empty(it.shape, device="meta") for key, it in model.tensors.items() if key in learned} | real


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
