"""State dicts into ComfyUI's own loaders. They get fresh tensors, which they may keep or overwrite.

Each result's `cached_patcher_init` builds it anew: the host needs that for deep clones.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import comfy.sd
import comfy.utils
import folder_paths
import torch

from ... import host
from ...core import Report, StateDict, WeightloomError, select, to_tensors
from ...core.toolkit import QuantizedTensor, as_checkpoint, counted, is_legacy, some, standalone
from . import completeness
from .detection import components, detect, stand_ins, supported


def load_model(state_dict: StateDict, label: str, report: Report, disable_dynamic: bool = False) -> Any:
    detected, (model,) = detect(state_dict), components(state_dict, "diffusion")
    report.add("Model", str(detected))
    if detected.unused:
        report.warn(f"ComfyUI does not use {counted(len(detected.unused), 'tensor')}: {some(detected.unused)}.")
    load = comfy.sd.load_diffusion_model_state_dict
    options = supported(load, metadata=dict(model.metadata), disable_dynamic=disable_dynamic)
    patcher = load(_computed(model, label, report), model_options={}, **options)
    patcher.cached_patcher_init = (_again, (partial(load_model, state_dict, label, Report()), state_dict.sources))
    return patcher


def load_clip(
    state_dicts: Sequence[StateDict], kind: str, on_cpu: bool, label: str, report: Report, disable_dynamic: bool = False
) -> Any:
    encoders = [encoder for state_dict in state_dicts for encoder in components(state_dict, "text")]
    clip_type = comfy.sd.CLIPType[kind.upper()]
    completeness.check_text_encoders(encoders, clip_type)
    tensors = [_computed(encoder, label, report) for encoder in encoders]
    if hasattr(comfy.utils, "convert_old_quants"):  # the host does this only for files
        tensors = [comfy.utils.convert_old_quants(encoder, "", metadata={})[0] for encoder in tensors]
    load, cpu = comfy.sd.load_text_encoder_state_dicts, torch.device("cpu")
    clip = load(
        tensors,
        embedding_directory=folder_paths.get_folder_paths("embeddings"),
        clip_type=clip_type,
        model_options={"load_device": cpu, "offload_device": cpu} if on_cpu else {},
        **supported(load, disable_dynamic=disable_dynamic),
    )
    report.add("Text encoder", type(clip.cond_stage_model).__name__)
    return _renewable(
        clip, encoders, lambda **options: load_clip(state_dicts, kind, on_cpu, label, Report(), **options)
    )


def load_vae(state_dict: StateDict, label: str, report: Report) -> Any:
    (model,) = components(state_dict, "vae", or_unknown=True)
    completeness.check_vae(model, stand_ins(model))
    vae = comfy.sd.VAE(sd=_computed(model, label, report), metadata=dict(model.metadata))
    report.add("VAE", type(vae.first_stage_model).__name__)
    return _renewable(vae, [model], lambda **_: load_vae(state_dict, label, Report()))


def load_checkpoint(state_dict: StateDict, label: str, report: Report) -> tuple[Any, Any, Any]:
    """One component after another, so that only one is ever in memory twice."""
    config, checkpoint = detect(state_dict).config, as_checkpoint(state_dict)
    has_clip, has_vae = (bool(checkpoint.anatomy.of_kind(kind)) for kind in ("text", "vae"))
    if has_clip:
        completeness.check_checkpoint_text(checkpoint, config)
    if has_vae:
        (vae,) = checkpoint.anatomy.of_kind("vae")[:1]
        if vae.prefix not in config.vae_key_prefix:
            raise WeightloomError(
                f"{state_dict.name} has its VAE under {vae.prefix}, and ComfyUI looks under "
                f"{config.vae_key_prefix[0]} for this model. Use Rename, or To Vae."
            )
        model = standalone(checkpoint, vae)
        completeness.check_vae(model, config.process_vae_state_dict(stand_ins(model)))
    for kind, is_there in (("text encoder", has_clip), ("VAE", has_vae)):
        if not is_there:
            report.warn(f"{state_dict.name} has no {kind}: that output cannot be used.")
    return (
        load_model(state_dict, label, report),
        _from_checkpoint(checkpoint, "text", label, report) if has_clip else None,
        _from_checkpoint(checkpoint, "vae", label, report) if has_vae else comfy.sd.VAE(sd={}),
    )


def _from_checkpoint(
    checkpoint: StateDict, kind: str, label: str, report: Report, disable_dynamic: bool = False
) -> Any:
    """The loader tells what a checkpoint's other parts are from the shapes of its diffusion model."""
    load, is_text = comfy.sd.load_state_dict_guess_config, kind == "text"
    tensors = stand_ins(select(checkpoint, "@diffusion", strip_prefix=False))
    tensors |= _computed(select(checkpoint, f"@{kind}", strip_prefix=False), label, report)
    _, clip, vae, _ = load(
        tensors,
        output_model=False,
        output_clip=is_text,
        output_vae=not is_text,
        embedding_directory=folder_paths.get_folder_paths("embeddings"),
        model_options={},
        te_model_options={},
        metadata=dict(checkpoint.metadata),
        **supported(load, disable_dynamic=disable_dynamic),
    )
    report.add(
        *(
            ("Text encoder", type(clip.cond_stage_model).__name__)
            if is_text
            else ("VAE", type(vae.first_stage_model).__name__)
        )
    )
    return _renewable(
        clip or vae, [checkpoint], lambda **options: _from_checkpoint(checkpoint, kind, label, Report(), **options)
    )


def _renewable(wrapper: Any, inputs: Sequence[StateDict], build: Callable[..., Any]) -> Any:
    sources = frozenset(file for it in inputs for file in it.sources)
    wrapper.patcher.cached_patcher_init = (_again, (lambda **options: build(**options).patcher, sources))
    return wrapper


def _again(build: Callable[..., Any], sources: object, disable_dynamic: bool = False) -> Any:
    """`sources` is among the arguments for From Model to find, as the stock loaders' paths are."""
    return build(disable_dynamic=disable_dynamic)


def _computed(state_dict: StateDict, label: str, report: Report) -> dict[str, torch.Tensor]:
    reads_tags = hasattr(comfy.utils, "convert_old_quants")
    for key, tensor in state_dict.tensors.items():
        if isinstance(tensor, QuantizedTensor) and (tensor.tag is None or not (reads_tags or is_legacy(tensor.format))):
            raise WeightloomError(
                f"{key} of {state_dict.name} is {tensor.format}, which this ComfyUI cannot load. "
                "Quantize it to fp8_e4m3fn_scaled, or Cast it with `dequantize`."
            )
    with host.current().progress(label) as progress:
        return to_tensors(state_dict, report=report, progress=progress)
