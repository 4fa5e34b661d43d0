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

from ...core import Report, StateDict
from ...core.basics.wording import counted
from ..sweeps.grid import Item, cell_text, naming, relevant_settings, short_name
from .loaders import load_model, load_own_vae
from .pictures import contact_sheet
from .sampling import Bar, one_bar, sample

_BUILDING = 0.3  # of a picture's share of the bar


def sample_grid(
    items: Sequence[Item], label: str, node_id: str, report: Report
) -> tuple[torch.Tensor, list[torch.Tensor], list[Any]]:
    images, latents = [], []
    with one_bar(len(items)) as bar:
        for place, item in enumerate(items):
            PromptServer.instance.send_progress_text(f"{place + 1} of {len(items)}: {cell_text(item.cell)}", node_id)
            with naming(item.cell), _freeing():
                latent, image = _sampled(place, bar, label, report, **item.inputs)
            latents.append(latent)
            images.append(image)
    PromptServer.instance.send_progress_text("", node_id)
    report.add("Sampled", counted(len(items), "picture"))
    _warn_of_unused_text_encoders(items, report)
    cells = [relevant_settings(item.cell) for item in items]
    captions = [list(map(str, cell)) for cell in cells] if items[0].cell else _captions(items)
    across = len({cell[0] for cell in cells}) if items[0].cell else 0
    is_video = [it["samples"].ndim == 5 for it in latents]
    pictures = [it[len(it) // 2 if video else 0] for it, video in zip(images, is_video, strict=True)]
    return contact_sheet(pictures, captions, across), images, latents


def _sampled(
    place: int, bar: Bar, label: str, report: Report, state_dict: StateDict, vae: Any, **settings: Any
) -> tuple[Any, torch.Tensor]:
    notes = Report()
    bar.cover(place, place + _BUILDING)
    model = load_model(state_dict, label, notes)
    bar.cover(place + _BUILDING, place + 1)
    latent = sample(model, **settings)
    latent_format = model.get_model_object("latent_format")
    bar.cover(place + 1, place + 1)
    if vae is None and state_dict.anatomy.of_kind("vae"):
        vae = load_own_vae(state_dict, label, notes)
    for warning in notes.warnings:
        report.warn(warning)
    if vae is None:
        report.warn("No `vae` is connected, so the pictures are rough previews of the latents.")
        return latent, _preview(latent["samples"], latent_format)
    return latent, nodes.VAEDecode().decode(vae, latent)[0]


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


def _captions(items: Sequence[Item]) -> list[list[str]]:
    """Captions for a list that no Sweep made: the models' names, or numbers if those repeat."""
    names = [short_name(item.inputs["state_dict"].name) for item in items]
    return [[name if len(set(names)) == len(names) else str(number)] for number, name in enumerate(names, 1)]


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
