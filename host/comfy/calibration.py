from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import comfy.model_management
import comfy.ops
import comfy.sample
import comfy.utils

from ...core import Profile, listening


def calibrate(model: Any, steps: int, **settings: Any) -> Profile:
    bar = comfy.utils.ProgressBar(steps)
    with every_layer_called(), listening(model.model.diffusion_model) as profile:
        sample(model, lambda step: bar.update_absolute(step + 1), steps=steps, **settings)
        return profile()


def sample(
    model: Any, after_step: Callable[[int], object], latent_image: dict[str, Any], sample_seed: int, **settings: Any
) -> None:
    """As KSampler does, and throw the picture away."""
    latent = comfy.sample.fix_empty_latent_channels(model, latent_image["samples"])
    noise = comfy.sample.prepare_noise(latent, sample_seed, latent_image.get("batch_index"))

    def advance(step: int, *_: Any) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        after_step(step)

    mask = latent_image.get("noise_mask")
    comfy.sample.sample(
        model, noise, latent_image=latent, noise_mask=mask, callback=advance, seed=sample_seed, **settings
    )


@contextmanager
def every_layer_called() -> Iterator[None]:
    """The host fuses an activation into an int8 layer's kernel and never calls the layer, or its hooks."""
    fused = getattr(comfy.ops, "linear_input_act", None)
    if fused is None:
        yield
        return
    comfy.ops.linear_input_act = lambda layer, *others, **options: fused(_Unfusable(layer), *others, **options)
    try:
        yield
    finally:
        comfy.ops.linear_input_act = fused


class _Unfusable:
    weight = None  # the host looks at it to decide

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._layer(*arguments, **options)
