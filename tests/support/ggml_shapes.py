"""Shapes as stable-diffusion.cpp and llama.cpp write them."""

from dataclasses import replace

import torch

from weightloom import core
from weightloom.core.files.containers.gguf.shapes import with_comfy_shapes
from weightloom.core.model.tensor import PlainTensor


def in_ggml_shape(tensor):
    """Four dimensions at most, and no leading 1."""
    tensor = torch.atleast_1d(tensor.reshape(-1, *tensor.shape[2:]) if tensor.ndim > 4 else tensor)
    return tensor.reshape(next((tensor.shape[n:] for n, size in enumerate(tensor.shape) if size != 1), (1,)))


def shapes_once_loaded(shapes):
    """For a model of any size, since no data is needed."""
    hollow = PlainTensor.of(torch.zeros(1), "nothing")
    stored = {key: tuple(in_ggml_shape(torch.empty(shape, device="meta")).shape) for key, shape in shapes.items()}
    loaded = with_comfy_shapes({key: replace(hollow, shape=it) for key, it in stored.items()}, True, core.Report())
    return {key: it.shape for key, it in loaded.items()}
