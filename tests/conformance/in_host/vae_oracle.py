"""What the stock `comfy.sd.VAE` makes of tensors, judged without their data. Runs in ComfyUI's Python."""

import ast
import inspect
import re
from dataclasses import dataclass, field

import comfy.sd
import torch
from comfy.quant_ops import QuantizedTensor


@dataclass
class Loaded:
    host_class: str | None = None
    branch: int | None = None  # a key of `branches()`
    latent_channels: int | None = None
    latent_dim: int | None = None
    missing: list[str] = field(default_factory=list)  # these three are named as the network names them
    unexpected: list[str] = field(default_factory=list)
    misshapen: list[str] = field(default_factory=list)
    honoured: set[str] = field(default_factory=set)  # weights that hold their scales
    error: Exception | None = None
    needed_data: bool = False  # the network could not be built on the meta device


def branches() -> dict[int, str]:
    """Each line of the host's source that builds a VAE, with the call. Cases must reach them all."""
    source = ast.parse(inspect.getsource(comfy.sd))
    (vae,) = (node for node in source.body if isinstance(node, ast.ClassDef) and node.name == "VAE")
    return {
        node.lineno: call
        for node in ast.walk(vae)
        if isinstance(node, ast.Assign) and "self.first_stage_model" in map(ast.unparse, node.targets)
        if (call := ast.unparse(node.value)) != "None" and not call.startswith("self.first_stage_model.")
    }


def load(tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None = None) -> Loaded:
    """The tensors may be real or meta, and are left as they are. Tags must be real."""
    loaded = _load(tensors, metadata, "meta")
    if loaded.host_class is None and "meta" in str(loaded.error).lower():
        loaded = _load(tensors, metadata, "cpu")
        loaded.needed_data = True
    return loaded


def _load(tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None, device: str) -> Loaded:
    loaded = Loaded()

    def note(_: torch.nn.Module, keys: tuple[list[str], list[str]]) -> None:
        loaded.missing, loaded.unexpected = map(list, keys)

    class Watched(comfy.sd.VAE):
        def __setattr__(self, name: str, value: object) -> None:
            if name == "first_stage_model" and value is not None and loaded.host_class is None:
                loaded.host_class, loaded.branch = type(value).__name__, inspect.currentframe().f_back.f_lineno
                value.to("meta").register_load_state_dict_post_hook(note)
            super().__setattr__(name, value)

    given = {
        key: it if key.endswith(".comfy_quant") else torch.empty_like(it, device="meta") for key, it in tensors.items()
    }
    vae = Watched.__new__(Watched)  # to see how far it came, if it raises
    try:
        with torch.device(device):
            vae.__init__(sd=given, metadata=metadata)
        vae.throw_exception_if_invalid()
    except Exception as error:
        loaded.error, loaded.misshapen = error, re.findall(r"size mismatch for (\S+):", str(error))
    if loaded.host_class:
        loaded.latent_channels, loaded.latent_dim = vae.latent_channels, vae.latent_dim
        weights = vae.first_stage_model.named_parameters()
        loaded.honoured = {key for key, weight in weights if isinstance(weight, QuantizedTensor)}
    return loaded
