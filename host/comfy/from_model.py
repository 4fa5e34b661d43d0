"""A MODEL, CLIP and VAE as a state dict, under the names that their files had."""

import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.model_sampling
import torch

from ...core import Report, StateDict, WeightloomError
from ...core.toolkit import DIFFUSION, LazyTensor, Pieces, PlainTensor, SourceFile, Whole
from .live_weights import live_tensors

Tensors = dict[str, LazyTensor]


def from_model(model: Any, clip: Any, vae: Any, label: str) -> StateDict:
    given = [part for part in (model, clip, vae) if part is not None]
    if not given:
        raise WeightloomError("From Model has nothing connected. Connect a MODEL, a CLIP or a VAE.")
    report, is_alone = Report(), len(given) == 1
    config = model.model.model_config if model is not None else None
    tensors: Tensors = {}
    if model is not None:
        weights = live_tensors(model, "diffusion_model.", "MODEL", report)
        leaf = StateDict(weights).anatomy.components[0].family.norm_leaf
        weights = {re.sub(r"(?<=_norm\.)weight$", leaf, key): tensor for key, tensor in weights.items()}
        tensors |= _prefixed("" if is_alone else DIFFUSION, weights) | _prediction_markers(model)
    if clip is not None:
        weights = live_tensors(clip.patcher, "", "CLIP", report)
        weights |= {key: PlainTensor.of(blob, key) for key, blob in clip.tokenizer.state_dict().items()}
        if clip.layer_idx is not None:
            report.warn("The CLIP's last layer is a setting, not a weight, and is left out.")
        if config is not None:
            tensors |= _as_the_host_saves(weights, config.process_clip_state_dict_for_saving, label)
        elif is_alone and len({key.partition(".")[0] for key in weights if ".transformer." in key}) == 1:
            tensors |= {key.partition(".transformer.")[2] or key.rpartition(".")[2]: it for key, it in weights.items()}
        else:
            tensors |= _prefixed("text_encoders.", weights)
    if vae is not None:
        vae.throw_exception_if_invalid()
        prefix = "" if is_alone else config.vae_key_prefix[0] if config else "vae."
        tensors |= _prefixed(prefix, live_tensors(vae.patcher, "", "VAE", report))
    sources = frozenset(file for part in given for file in _files_behind(getattr(part, "patcher", part)))
    return StateDict(tensors, name=f"the result of {label}", sources=sources, report=report)


def _files_behind(patcher: Any) -> Iterator[SourceFile]:
    """So that Save does not replace them. The host keeps the arguments that would load a model again."""
    _, arguments, *_ = getattr(patcher, "cached_patcher_init", None) or (None, ())
    for argument in arguments:
        for item in argument if isinstance(argument, list | frozenset) else [argument]:
            if isinstance(item, SourceFile):
                yield replace(item, name="")
            elif isinstance(item, str) and os.path.isfile(item):
                yield SourceFile.at(Path(os.path.abspath(item)))


def _prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + key: tensor for key, tensor in tensors.items()}


def _prediction_markers(model: Any) -> Tensors:
    sampling, kinds = model.get_model_object("model_sampling"), comfy.model_sampling
    markers = {}
    if isinstance(sampling, kinds.ModelSamplingContinuousEDM):
        low, high = (torch.as_tensor(sigma).float().cpu() for sigma in (sampling.sigma_min, sampling.sigma_max))
        if isinstance(sampling, kinds.EDM):
            if hasattr(latent := model.get_model_object("latent_format"), "latents_mean"):
                markers = {"edm_mean": latent.latents_mean, "edm_std": latent.latents_std}
        elif isinstance(sampling, kinds.V_PREDICTION):
            markers = {"edm_vpred.sigma_min": low, "edm_vpred.sigma_max": high}
    elif isinstance(sampling, kinds.V_PREDICTION):
        markers = dict.fromkeys(["v_pred", "ztsnr"] if getattr(sampling, "zsnr", False) else ["v_pred"], torch.empty(0))
    return {key: PlainTensor.of(tensor, key) for key, tensor in markers.items()}


def _as_the_host_saves(tensors: Tensors, convert: Callable[[dict[str, torch.Tensor]], Any], label: str) -> Tensors:
    """The host renames, joins and transposes text encoder weights. We watch it do so to tiny numbered ones."""
    originals = list(tensors.values())
    tracers = {
        key: torch.tensor([[number, -1]] if len(tensor.shape) == 2 else [number], dtype=torch.float64)
        for number, (key, tensor) in enumerate(tensors.items())
    }
    result: Tensors = {}
    for key, traced in convert(tracers).items():
        if traced.dtype != torch.float64:  # the host made it
            result[key] = PlainTensor.of(traced, key)
            continue
        pieces = [originals[int(number)] for number in traced.reshape(-1).tolist() if number >= 0]
        if traced.shape == (2, 1):
            result[key] = _transposed(pieces[0], label)
        elif len(pieces) == 1:
            result[key] = pieces[0]
        else:
            joined = Pieces([(piece.values, 0, piece.numel) for piece in pieces], label)
            rows = joined.numel // math.prod(pieces[0].shape[1:])
            result[key] = replace(pieces[0].with_values(joined), shape=(rows, *pieces[0].shape[1:]))
    return result


def _transposed(tensor: LazyTensor, label: str) -> PlainTensor:
    values = Whole(lambda flat: flat.view(tensor.shape).T, [tensor.values], tensor.numel, label, copies=1)
    return replace(tensor.with_values(values), shape=tensor.shape[::-1], made_from=None)
