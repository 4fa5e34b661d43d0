"""Sampling for nodes that watch a model or sample many times. The stock samplers do it, and size the latent."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import comfy.model_management
import comfy.ops
import comfy.sampler_helpers
import comfy.samplers
import comfy.utils
from comfy.cli_args import args

import nodes

from ...core import Profile, listening
from .versions import is_dynamic


def sample(model: Any, sampler: Any = None, sigmas: Any = None, **settings: Any) -> Any:
    """The finished latent. `settings` are KSampler's inputs, and `sampler` and `sigmas` take the place of some."""
    if sampler is None and sigmas is None:
        return nodes.KSampler().sample(model, **settings)[0]
    stock = nodes.NODE_CLASS_MAPPINGS
    if sampler is None:
        sampler = comfy.samplers.sampler_object(settings["sampler_name"])
    if sigmas is None:
        schedule = (settings[name] for name in ("scheduler", "steps", "denoise"))
        sigmas = stock["BasicScheduler"]().get_sigmas(model, *schedule)[0]
    shared = {name: settings[name] for name in ("cfg", "positive", "negative", "latent_image")}
    return stock["SamplerCustom"]().sample(model, True, settings["seed"], sampler=sampler, sigmas=sigmas, **shared)[0]


def calibrate(model: Any, sample_seed: int, **settings: Any) -> Profile:
    model = as_sampled(model, settings["positive"], settings["negative"])
    with plain_passes(model), listening(model.model.diffusion_model) as profile:
        sample(model, seed=sample_seed, **settings)
        return profile()


def as_sampled(model: Any, *prompts: Any) -> Any:
    """The model that the sampler will really run: for a prompt with hooks, a classic copy of a dynamic one."""
    if is_dynamic(model) and any(map(comfy.sampler_helpers.cond_has_hooks, prompts)):
        return model.get_non_dynamic_delegate()
    return model


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute for a while. It does nothing in a version of ComfyUI that lacks the attribute."""
    if not hasattr(owner, name):
        yield
        return
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def plain_passes(model: Any) -> Iterator[None]:
    """Make each forward pass call every block and layer once, on all its tokens, and cache nothing for the next."""
    # Qwen Image 2.1 would run its prompt apart in the first pass, and leave it out of the others.
    options = model.model_options.get("transformer_options", {}) | {"qwen_image21_cache": {"device": "off"}}
    with (
        replaced(model, "model_options", model.model_options | {"transformer_options": options}),
        # The compiler expects every pass to allocate alike, and reuses a block's memory once the block is done.
        replaced(args, "disable_comfy_compiler", True),
        replaced(comfy.ops, "linear_input_act", partial(_unfused, getattr(comfy.ops, "linear_input_act", None))),
    ):
        yield


def _unfused(fused: Any, *arguments: Any, **options: Any) -> Any:
    """Call a fused activation as in training. Otherwise the host never calls its layer, or the layer's hooks."""
    comfy.model_management.in_training = True
    try:
        return fused(*arguments, **options)
    finally:
        comfy.model_management.in_training = False


class Bar:
    """Makes the bars of several loaders and samplers parts of one. Their previews pass through."""

    def __init__(self, hook: Any, total: int) -> None:
        self._hook, self._total, self._start, self._stop = hook, total, 0.0, 0.0

    def cover(self, start: float, stop: float) -> None:
        """Set the part of the total that the next bar fills."""
        comfy.model_management.throw_exception_if_processing_interrupted()
        self._start, self._stop = start, stop

    def __call__(self, value: float, total: float, *others: Any, **options: Any) -> None:
        done = self._start + (self._stop - self._start) * value / max(total, 1)
        self._hook(round(100 * done), 100 * self._total, *others, **options)


@contextmanager
def one_bar(total: int) -> Iterator[Bar]:
    bar = Bar(comfy.utils.PROGRESS_BAR_HOOK or (lambda *_, **__: None), total)
    with replaced(comfy.utils, "PROGRESS_BAR_HOOK", bar):
        yield bar
