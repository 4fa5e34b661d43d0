"""Where the ComfyUI versions that we support differ."""

import inspect
from collections.abc import Callable
from typing import Any

import comfy.utils
import torch

Tensors = dict[str, torch.Tensor]

READS_TAGS = hasattr(comfy.utils, "convert_old_quants")


def supported(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    """Those of the arguments that this version of ComfyUI knows."""
    known = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in known}


def with_tags(tensors: Tensors, prefix: str = "") -> Tensors:
    """A host that reads tags first turns the legacy layout into them."""
    return comfy.utils.convert_old_quants(dict(tensors), prefix, metadata={})[0] if READS_TAGS else dict(tensors)
