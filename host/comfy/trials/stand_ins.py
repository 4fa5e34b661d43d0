"""Tensors and networks that have shapes and no data."""

import logging
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ....core import Report, StateDict, to_tensors
from ....core.engine import Step
from ....core.files.layers.spell import spell_out
from ....core.model.tensor import PlainTensor, QuantizedTensor
from ..versions import TorchTensors, without_dynamic_vram

_LONGEST_VECTOR = 2**16  # that is given values
_LONGEST_TEXT = 2**27  # the largest tokenizers have about 35 MB


def stand_ins(state_dict: StateDict, quantized: Collection[str] = (), quant_layout: str = "auto") -> TorchTensors:
    """Tensors without data, named as in a saved file in which only the `quantized` layers are quantized."""
    tensors = dict(state_dict.tensors)
    for key, tensor in state_dict.tensors.items():
        if isinstance(tensor, QuantizedTensor) and tensor.has_true_shape and key not in quantized:
            tensors[key] = tensor.with_values(Step(tensor.numel, torch.float32, key))
    groups = spell_out(replace(state_dict, tensors=tensors), quant_layout, Report()).values()
    spelled = {name: tensor for group in groups for name, tensor in group.items()}
    texts = {name: it for name, it in spelled.items() if _is_text(it)}
    return {name: _blank(it) for name, it in spelled.items()} | to_tensors(StateDict(texts))  # tags and tokenizers


def _is_text(tensor: PlainTensor) -> bool:
    return tensor.encoding == "uint8" and len(tensor.shape) == 1 and tensor.numel <= _LONGEST_TEXT


def _blank(tensor: PlainTensor) -> torch.Tensor:
    if len(tensor.shape) > 1 or tensor.numel > _LONGEST_VECTOR:
        return torch.empty(tensor.shape, dtype=tensor.dtype.carrier, device="meta")
    # The host looks at the values of a few vectors and scalars.
    return torch.ones(tensor.shape, device="cpu").to(tensor.dtype.carrier)


class _WeightsOnMeta(TorchFunctionMode):
    """Puts weights on the meta device. Unlike `torch.device("meta")`, it keeps computed tables real."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is torch.Tensor.copy_ and args[1].is_meta:
            return args[0]
        return function(*args, **(kwargs or {}) | ({"device": "meta"} if function is torch.empty else {}))


@contextmanager
def without_data() -> Iterator[None]:
    """Build networks without data in this thread alone, and keep their complaints out of the host's log.

    With dynamic VRAM, layers take any shape, and make real zeros for what a file lacks. So a trial runs without it.
    """
    thread = threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logging.root.addFilter(is_from_elsewhere)
    try:
        with without_dynamic_vram(), torch.no_grad(), _WeightsOnMeta(), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            yield
    finally:
        logging.root.removeFilter(is_from_elsewhere)
