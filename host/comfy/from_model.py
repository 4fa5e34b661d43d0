"""A MODEL, CLIP and VAE as a state dict, under the names that their files had."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import comfy.model_sampling
import torch

from ...core import Report, StateDict, WeightloomError
from ...core.basics.json_text import parse_object
from ...core.model.prefixes import DIFFUSION
from ...core.model.tensor import LazyTensor, PlainTensor
from ...core.steps.functions import Whole
from ...core.steps.pieces import Pieces
from .ancestry import with_ancestry
from .live_weights import live_tensors

Tensors = dict[str, LazyTensor]


def from_model(model: Any, clip: Any, vae: Any, label: str) -> StateDict:
    count = sum(part is not None for part in (model, clip, vae))
    if not count:
        raise WeightloomError("From Model has nothing connected. Connect a MODEL, a CLIP or a VAE.")
    report = Report()
    is_alone = count == 1
    config = model.model.model_config if model is not None else None
    parts: dict[str, StateDict] = {}
    if model is not None:
        weights = live_tensors(model, "diffusion_model.", "MODEL", report)
        leaf = StateDict(weights).anatomy.components[0].family.norm_leaf
        weights = {re.sub(r"(?<=_norm\.)weight$", leaf, key): tensor for key, tensor in weights.items()}
        weights = _prefixed("" if is_alone else DIFFUSION, weights) | _prediction_markers(model)
        parts["diffusion"] = with_ancestry(weights, model, report)
    if clip is not None:
        weights = live_tensors(clip.patcher, "", "CLIP", report)
        weights |= {key: PlainTensor.of(blob, key) for key, blob in clip.tokenizer.state_dict().items()}
        if clip.layer_idx is not None:
            report.warn("The CLIP's last layer is a setting, not a weight, and is left out.")
        if config is not None:
            weights = _as_the_host_saves(weights, config.process_clip_state_dict_for_saving, label)
        elif is_alone and len({key.partition(".")[0] for key in weights if ".transformer." in key}) == 1:
            weights = {key.partition(".transformer.")[2] or key.rpartition(".")[2]: it for key, it in weights.items()}
        else:
            weights = _prefixed("text_encoders.", weights)
        parts["text"] = with_ancestry(weights, clip.patcher, report)
    if vae is not None:
        vae.throw_exception_if_invalid()
        prefix = "" if is_alone else config.vae_key_prefix[0] if config else "vae."
        weights = _prefixed(prefix, live_tensors(vae.patcher, "", "VAE", report))
        parts["vae"] = with_ancestry(weights, vae.patcher, report)
    first, *others = parts.values()
    tensors = {key: tensor for part in parts.values() for key, tensor in part.tensors.items()}
    records = {stack: it for part in parts.values() for stack, it in part.provenance.renumbered.items()}
    result = first.edited(report, *others, tensors=tensors, metadata=_metadata(parts))
    return result.with_provenance(name=f"the result of {label}", renumbered=records)


def _metadata(parts: dict[str, StateDict]) -> dict[str, str]:
    """The first part's metadata, with the VAE's own section of `config`, which ComfyUI trusts over the tensors."""
    first = next(iter(parts.values()))
    metadata = dict(first.metadata)
    if "vae" in parts and parts["vae"].metadata.get("config") != metadata.get("config"):
        ours, theirs = (
            parse_object(it.metadata.get("config", "{}"), "The `config` metadata of a model wired into From Model")
            for it in (first, parts["vae"])
        )
        ours.pop("vae", None)
        metadata["config"] = json.dumps(ours | {name: it for name, it in theirs.items() if name == "vae"})
    return metadata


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
    """Rename, join and transpose text encoder weights as the host does, by tracing it on tiny numbered tensors."""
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
