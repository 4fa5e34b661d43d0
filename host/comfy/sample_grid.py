"""Sampling one model after another, with the stock nodes."""

import gc
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import comfy.model_management
import torch
from server import PromptServer

import nodes

from ...core import Report, StateDict, WeightloomError
from ...core.basics.wording import counted
from ...core.engine.memory import is_out_of_memory
from ...core.ops.file_size import file_size
from ..sweeps.grid import Item, cell_text, naming, short_name
from .loaders import load_model, load_own_vae
from .patches import with_patches
from .picture_grid import Tile, distance, picture_grid
from .sampling import Bar, one_bar, sample

_BUILDING = 0.3  # of a picture's share of the bar


def sample_grid(
    items: Sequence[Item], label: str, node_id: str, report: Report
) -> tuple[torch.Tensor, list[torch.Tensor], list[Any]]:
    jobs = {job: (item, inputs) for item in items for job, inputs in _jobs(item).items()}
    results = {}
    with one_bar(len(jobs)) as bar:
        for place, (job, (item, inputs)) in enumerate(jobs.items()):
            what = cell_text(item.cell) if inputs["state_dict"] is item.inputs["state_dict"] else "the reference"
            PromptServer.instance.send_progress_text(f"{place + 1} of {len(jobs)}: {what}", node_id)
            with naming(item.cell), _freeing():
                results[job] = _sampled(place, bar, label, report, **inputs)
    PromptServer.instance.send_progress_text("", node_id)
    report.add("Sampled", counted(len(results), "picture"))
    _warn_of_unused_text_encoders(items, report)
    tiles, images, latents = [], [], []
    for item, name in zip(items, _names(items), strict=True):
        sampled = [results[job] for job in _jobs(item)]
        (latent, frames), (_, reference) = sampled[-1], sampled[0]
        shown = len(frames) // 2 if latent["samples"].ndim == 5 else 0
        with naming(item.cell):
            off = None if item.inputs["reference"] is None else distance(frames, reference)
        tiles.append(Tile(frames[shown : shown + 1], item.cell, name, off, file_size(item.inputs["state_dict"])))
        images.append(frames)
        latents.append(latent)
    return picture_grid(tiles, report), images, latents


def _jobs(item: Item) -> dict[tuple[Any, ...], dict[str, Any]]:
    """The inputs for an item's reference and for its own picture, under keys that are equal for equal inputs."""
    settings = {name: it for name, it in item.inputs.items() if name not in ("state_dict", "reference")}
    key = tuple(it if isinstance(it, str | int | float) else id(it) for it in settings.values())
    models = (it for it in (item.inputs["reference"], item.inputs["state_dict"]) if it is not None)
    return {(id(it), *key): settings | {"state_dict": it} for it in models}


def _sampled(
    place: int, bar: Bar, label: str, report: Report, state_dict: StateDict, vae: Any, **settings: Any
) -> tuple[Any, torch.Tensor]:
    notes = Report()
    bar.cover(place, place + _BUILDING)
    model = load_model(state_dict, label, notes)
    bar.cover(place + _BUILDING, place + 1)
    with (
        with_patches(model, state_dict.name, settings.pop("patches_from")) as patched,
        _blaming("the prompts and the latent", state_dict),
    ):
        latent = sample(patched, **settings)
    latent_format = patched.get_model_object("latent_format")
    bar.cover(place + 1, place + 1)
    if vae is None and state_dict.anatomy.of_kind("vae"):
        vae = load_own_vae(state_dict, label, notes)
    for warning in notes.warnings:
        report.warn(warning)
    if vae is None:
        report.warn("No `vae` is connected, so the pictures are rough previews of the latents.")
        return latent, _preview(latent["samples"], latent_format)
    with _blaming("the VAE", state_dict):
        return latent, nodes.VAEDecode().decode(vae, latent)[0]


@contextmanager
def _blaming(inputs: str, state_dict: StateDict) -> Iterator[None]:
    """A model of another family fails deep within ComfyUI, with a message about the shapes of matrices."""
    try:
        yield
    except (RuntimeError, LookupError, ValueError, TypeError, AttributeError, AssertionError) as error:
        if is_out_of_memory(error) or "CUDA" in str(error):
            raise
        family = state_dict.anatomy.of_kind("diffusion")[0].family
        raise WeightloomError(
            f"{state_dict.name} ({family}) does not work with {inputs} here. Check that all are for one family of "
            f"models. ComfyUI said: {' '.join(str(error).split())[:200]}"
        ) from error


def _preview(samples: Any, latent_format: Any) -> torch.Tensor:
    """A rough RGB picture of a latent, mixed from its channels as in the sampler's own previews."""
    samples = (samples.unbind()[0] if getattr(samples, "is_nested", False) else samples).cpu().float()
    values = latent_format.process_in(samples)
    if unpack := getattr(latent_format, "latent_rgb_factors_reshape", None):  # Flux.2 packs 2x2 pixels into channels
        values = unpack(values)
    values = values.movedim(1, -1)
    values = values[:, None] if values.ndim == 3 else values.flatten(0, -4)
    factors = torch.tensor(latent_format.latent_rgb_factors or [])
    if factors.shape == (values.shape[-1], 3):
        colours = values @ factors + torch.tensor(getattr(latent_format, "latent_rgb_factors_bias", None) or 0.0)
    else:
        colours = values[..., torch.arange(3) % values.shape[-1]] / 3
    result: torch.Tensor = (colours / 2 + 0.5).clamp(0, 1)
    return result


def _names(items: Sequence[Item]) -> list[str]:
    """Captions for a list that no Sweep made: the models' names, or numbers if those repeat."""
    names = [short_name(item.inputs["state_dict"].name) for item in items]
    return [name if len(set(names)) == len(names) else str(number) for number, name in enumerate(names, 1)]


def _warn_of_unused_text_encoders(items: Sequence[Item], report: Report) -> None:
    def first_weights(model: StateDict) -> tuple[Any, ...]:
        return tuple(model.tensors[part.keys[len(part.keys) // 2]] for part in model.anatomy.of_kind("text"))

    encoders = {first_weights(item.inputs["state_dict"]) for item in items}
    if len(encoders) > 1 and len({id(item.inputs["positive"]) for item in items}) == 1:
        report.warn(
            "The models' text encoders differ too, but one prompt was encoded for all. To see that as well, put "
            "To Clip between the merge and your prompts."
        )


@contextmanager
def _freeing() -> Iterator[None]:
    """Free the model afterwards. It is full of reference cycles, and an error's frames would keep it alive."""
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        gc.collect()
        comfy.model_management.cleanup_models()
        comfy.model_management.soft_empty_cache()
