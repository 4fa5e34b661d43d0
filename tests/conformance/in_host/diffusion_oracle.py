"""What ComfyUI's stock loader makes of a diffusion model's tensors, found without their data.

The real loader runs and nothing in it is replaced. Torch's own hooks watch it.
"""

import logging
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import comfy.model_base
import comfy.sd
import torch
from comfy.quant_ops import QuantizedTensor, get_layout_class
from torch.nn.modules.module import register_module_module_registration_hook


@dataclass
class Loaded:
    """`honoured` has the file's names. The other keys have the network's, which differ where the host renames."""

    host_class: str | None = None  # None if no network was built, and `error` says why
    unet_config: dict = field(default_factory=dict)
    missing: set[str] = field(default_factory=set)
    unexpected: set[str] = field(default_factory=set)
    misshapen: dict[str, tuple] = field(default_factory=dict)  # key: (shape given, shape wanted)
    honoured: set[str] = field(default_factory=set)
    error: str | None = None
    model: torch.nn.Module | None = field(default=None, repr=False)
    file_keys: dict[str, str] = field(default_factory=dict, repr=False)  # by the network's, where a tensor is the same

    @property
    def whole(self) -> bool:
        return not (self.error or self.missing or self.unexpected or self.misshapen)


@contextmanager
def without_data():
    """Puts weights on the meta device. Unlike `torch.device("meta")`, it leaves tags and computed tables real.

    A TorchFunctionMode would slow down every other call, even a look at a shape.
    """
    empty, copy = torch.empty, torch.Tensor.copy_

    def empty_on_meta(*args, **options):
        return empty(*args, **options | {"device": "meta"})

    def copy_if_real(target, source, *args, **options):
        return target if source.is_meta else copy(target, source, *args, **options)

    with patch("torch.empty", empty_on_meta), patch("torch.Tensor.copy_", copy_if_real):
        yield


def load(tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None = None) -> Loaded:
    """Tags and `scale_input` must be real, and so must what a case has as real. The rest may be meta."""
    # The host renames keys but keeps the objects, so an object for each key leads back to the file's name.
    tensors = {key: tensor.detach() for key, tensor in tensors.items()}
    watcher = _Watcher({id(tensor): key for key, tensor in tensors.items()})
    try:
        with _quiet(), register_module_module_registration_hook(watcher.attach), torch.inference_mode(), without_data():
            if comfy.sd.load_diffusion_model_state_dict(dict(tensors), metadata=dict(metadata or {})) is None:
                watcher.loaded.error = "not detected"
    except Exception as error:
        watcher.loaded.error = f"{type(error).__name__}: {error}"[:500]
    return watcher.loaded


class _Watcher:
    def __init__(self, file_keys: dict[int, str]):
        self.file_keys = file_keys
        self.loaded = Loaded()

    def attach(self, parent, name, network):
        if isinstance(parent, comfy.model_base.BaseModel) and name == "diffusion_model":
            self.loaded.model, self.loaded.host_class = parent, type(parent.model_config).__name__
            # The dtype follows from the machine and the file's dtypes, and is no part of the architecture.
            self.loaded.unet_config = {k: v for k, v in parent.model_config.unet_config.items() if k != "dtype"}
            network.register_load_state_dict_pre_hook(self.before)
            network.register_load_state_dict_post_hook(self.after)

    def before(self, network, given, *_):
        self.given = dict(given)
        self.loaded.file_keys = {key: self.file_keys[id(it)] for key, it in given.items() if id(it) in self.file_keys}
        held = [*network.named_parameters(remove_duplicate=False), *network.named_buffers(remove_duplicate=False)]
        self.wanted = {key: tuple(tensor.shape) for key, tensor in held}

    def after(self, network, keys):
        loaded = self.loaded
        loaded.missing, loaded.unexpected = set(keys.missing_keys), set(keys.unexpected_keys)
        for name, layer in network.named_modules(remove_duplicate=False):
            key, weight = f"{name}.weight", getattr(layer, "weight", None)
            # A mixed-precision Linear takes a weight of any shape, or none, and torch never hears of it.
            if hasattr(layer, "_orig_shape"):
                self.wanted[key] = layer._orig_shape
                if weight is None:
                    loaded.missing.add(key)
            if isinstance(weight, QuantizedTensor):
                self.wanted[key] = _stored_shape(layer.layout_type, self.wanted[key])
                file_key = self.file_keys.get(id(self.given[key]))
                if file_key and f"{key}_scale" in self.given:
                    loaded.honoured.add(file_key)
        for key in self.wanted.keys() & self.given.keys():
            if (shape := tuple(self.given[key].shape)) != self.wanted[key]:
                loaded.misshapen[key] = (shape, self.wanted[key])


def _stored_shape(layout_name: str, shape: tuple) -> tuple:
    layout = get_layout_class(layout_name)
    return tuple(layout.get_storage_shape(shape)) if hasattr(layout, "get_storage_shape") else shape


@contextmanager
def _quiet():
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
