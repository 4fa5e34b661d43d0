"""Where the ComfyUI versions that we support differ."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import comfy.utils
import torch

TorchTensors = dict[str, torch.Tensor]

READS_TAGS = hasattr(comfy.utils, "convert_old_quants")
_TAG_FORMATS = import_module("comfy.quant_ops").QUANT_ALGOS if READS_TAGS else {}
_MEMORY: Any = getattr(comfy, "memory_management", None)  # 0.3.64 has no dynamic VRAM, and caches only the last run
_switching = threading.RLock()


def knows_format(name: object) -> bool:
    """True if this ComfyUI loads layers whose tag has this `format`."""
    return isinstance(name, str) and name in _TAG_FORMATS


def has_dynamic_vram() -> bool:
    return bool(getattr(_MEMORY, "aimdo_enabled", False))


def is_dynamic(patcher: Any) -> bool:
    return hasattr(patcher, "is_dynamic") and bool(patcher.is_dynamic())


def drop_old_outputs(free_bytes: int) -> None:
    """Drop cached outputs that the running workflow does not use, until that much RAM is free."""
    if release := getattr(_MEMORY, "extra_ram_release", None):
        release(free_bytes)


@contextmanager
def without_dynamic_vram() -> Iterator[None]:
    """Turn dynamic VRAM off for this thread alone, since another may be sampling."""
    thread = threading.get_ident()

    class OnForOthers:
        def __bool__(self) -> bool:
            return threading.get_ident() != thread

    with _switching:
        if not has_dynamic_vram():
            yield
            return
        before, _MEMORY.aimdo_enabled = _MEMORY.aimdo_enabled, OnForOthers()
        try:
            yield
        finally:
            _MEMORY.aimdo_enabled = before


def supported(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    """The arguments that the function takes in this version of ComfyUI."""
    known = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in known}


def with_tags(tensors: TorchTensors, prefix: str = "") -> TorchTensors:
    """The tensors with the legacy layout turned into tags, as a host that reads tags does first."""
    return comfy.utils.convert_old_quants(dict(tensors), prefix, metadata={})[0] if READS_TAGS else dict(tensors)
