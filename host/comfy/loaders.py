"""State dicts into ComfyUI's own loaders. They get fresh tensors, which they may keep or overwrite.

Each result's `cached_patcher_init` builds it anew: the host needs that for deep clones.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import comfy.model_management
import comfy.sd
import folder_paths
import torch

from ... import host
from ...core import Report, StateDict, WeightloomError, cast, select, to_tensors
from ...core.toolkit import as_checkpoint, size_text, without_blocks
from .admission import check_checkpoint, check_clip, check_model, check_vae
from .trials.stand_ins import stand_ins
from .versions import Tensors, supported, with_tags


def load_model(state_dict: StateDict, label: str, report: Report, disable_dynamic: bool = False) -> Any:
    model = check_model(_unpacked(state_dict, label, report), report)
    tensors = _computed(model, label, report)
    with _blaming(model.name):
        load = comfy.sd.load_diffusion_model_state_dict
        options = supported(load, metadata=dict(model.metadata), disable_dynamic=disable_dynamic)
        patcher = load(tensors, model_options={}, **options)
    patcher.cached_patcher_init = (_again, (partial(load_model, state_dict, label, Report()), (state_dict,)))
    return patcher


def load_clip(
    state_dicts: Sequence[StateDict], kind: str, on_cpu: bool, label: str, report: Report, disable_dynamic: bool = False
) -> Any:
    encoders = check_clip([_unpacked(it, label, report) for it in state_dicts], kind, report)
    tensors = [with_tags(_computed(encoder, label, report)) for encoder in encoders]
    load, cpu = comfy.sd.load_text_encoder_state_dicts, torch.device("cpu")
    with _blaming(" + ".join(encoder.name for encoder in encoders)):
        clip = load(
            tensors,
            embedding_directory=folder_paths.get_folder_paths("embeddings"),
            clip_type=comfy.sd.CLIPType[kind.upper()],
            model_options={"load_device": cpu, "offload_device": cpu} if on_cpu else {},
            **supported(load, disable_dynamic=disable_dynamic),
        )
    report.add("Text encoder", type(clip.cond_stage_model).__name__)
    return _renewable(
        clip, encoders, lambda **options: load_clip(state_dicts, kind, on_cpu, label, Report(), **options)
    )


def load_vae(state_dict: StateDict, label: str, report: Report) -> Any:
    model = check_vae(_unpacked(state_dict, label, report), report)
    tensors = _computed(model, label, report)
    with _blaming(model.name):
        vae = comfy.sd.VAE(sd=tensors, metadata=dict(model.metadata))
        vae.throw_exception_if_invalid()
    report.add("VAE", type(vae.first_stage_model).__name__)
    return _renewable(vae, [model], lambda **_: load_vae(state_dict, label, Report()))


def load_checkpoint(state_dict: StateDict, label: str, report: Report) -> tuple[Any, Any, Any]:
    """One component after another, so that only one is ever in memory twice."""
    state_dict = _unpacked(state_dict, label, report)
    checkpoint, kinds = check_checkpoint(state_dict, report)
    return (
        load_model(state_dict, label, report),
        _from_checkpoint(checkpoint, "text", label, report) if "text" in kinds else None,
        _from_checkpoint(checkpoint, "vae", label, report) if "vae" in kinds else comfy.sd.VAE(sd={}),
    )


def load_own_vae(checkpoint: StateDict, label: str, report: Report) -> Any:
    return _from_checkpoint(as_checkpoint(checkpoint), "vae", label, report)


def _from_checkpoint(
    checkpoint: StateDict, kind: str, label: str, report: Report, disable_dynamic: bool = False
) -> Any:
    """The loader tells what a checkpoint's other parts are from the shapes of its diffusion model."""
    tensors = stand_ins(select(checkpoint, "@diffusion", strip_prefix=False))
    tensors |= _computed(select(checkpoint, f"@{kind}", strip_prefix=False), label, report)
    with _blaming(checkpoint.name):
        part = _loaded_part(tensors, checkpoint, kind, disable_dynamic)
    title, network = ("Text encoder", part.cond_stage_model) if kind == "text" else ("VAE", part.first_stage_model)
    report.add(title, type(network).__name__)
    return _renewable(
        part, [checkpoint], lambda **options: _from_checkpoint(checkpoint, kind, label, Report(), **options)
    )


def _loaded_part(tensors: Tensors, checkpoint: StateDict, kind: str, disable_dynamic: bool) -> Any:
    load = comfy.sd.load_state_dict_guess_config
    _, clip, vae, _ = load(
        tensors,
        output_model=False,
        output_clip=kind == "text",
        output_vae=kind == "vae",
        embedding_directory=folder_paths.get_folder_paths("embeddings"),
        model_options={},
        te_model_options={},
        metadata=dict(checkpoint.metadata),
        **supported(load, disable_dynamic=disable_dynamic),
    )
    return clip or vae


def _renewable(wrapper: Any, inputs: Sequence[StateDict], build: Callable[..., Any]) -> Any:
    wrapper.patcher.cached_patcher_init = (_again, (lambda **options: build(**options).patcher, tuple(inputs)))
    return wrapper


def _again(build: Callable[..., Any], inputs: tuple[StateDict, ...], disable_dynamic: bool = False) -> Any:
    """`inputs` is among the arguments for From Model to find, as the stock loaders' paths are."""
    return build(disable_dynamic=disable_dynamic)


def _unpacked(state_dict: StateDict, label: str, report: Report) -> StateDict:
    """The stock loaders know no GGUF."""
    if not state_dict.has_blocks:
        return state_dict
    result = without_blocks(state_dict, label)
    if state_dict.anatomy.of_kind("text"):  # the host builds an encoder in the type of its norms, which are fp32 here
        result = cast(result, "bf16", "@text", label=label)
    remedy = "Saved as a GGUF and opened with ComfyUI-GGUF's loader, it stays small."
    if result.nbytes > comfy.model_management.get_total_memory(torch.device("cpu")):
        raise WeightloomError(
            f"Unpacked, {state_dict.name} takes {size_text(result.nbytes)}, more than your RAM. {remedy}"
        )
    report.add("Unpacked", f"{size_text(state_dict.nbytes)} to {size_text(result.nbytes)}. {remedy}")
    return result


def _computed(state_dict: StateDict, label: str, report: Report) -> Tensors:
    with host.current().progress(label) as progress:
        return to_tensors(state_dict, report=report, progress=progress)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """For what a trial without data could not find. The host meets a key that it lacks with a bare KeyError."""
    try:
        yield
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        cause = " ".join(str(error).split())[:500]
        raise WeightloomError(
            f"ComfyUI cannot load {name}: {type(error).__name__}: {cause}. Check that it is complete, or update "
            "ComfyUI."
        ) from error
