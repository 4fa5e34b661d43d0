"""Loading state dicts through ComfyUI's own loaders.

Each result's `cached_patcher_init` builds it anew: the host needs that for deep clones.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.sd
import folder_paths
import torch

from ...core import Report, StateDict, WeightloomError, cast, select
from ...core.basics.wording import size_text
from ...core.files.containers import DEFAULT
from ...core.files.layers.spell import without_need_of_tags
from ...core.ops.cast import widened_for
from ...core.ops.checkpoints import as_checkpoint
from .admission import check_checkpoint, check_clip, check_model, check_vae
from .handover import handed_over
from .trials.stand_ins import stand_ins
from .versions import READS_TAGS, supported, with_tags


def load_model(state_dict: StateDict, label: str, report: Report, disable_dynamic: bool = False) -> Any:
    model = check_model(_unpacked(state_dict, label, report), report)
    (tensors,) = handed_over([model], not disable_dynamic, label, report)
    with _explaining_errors(model.name):
        load = comfy.sd.load_diffusion_model_state_dict
        options = supported(load, metadata=dict(model.metadata), disable_dynamic=disable_dynamic)
        patcher = load(tensors, model_options={}, **options)
    return _with_rebuild(patcher, [state_dict], partial(load_model, state_dict, label, Report()))


def load_clip(
    state_dicts: Sequence[StateDict], kind: str, on_cpu: bool, label: str, report: Report, disable_dynamic: bool = False
) -> Any:
    encoders = check_clip([_unpacked(it, label, report) for it in state_dicts], kind, report)
    tensors = list(map(with_tags, handed_over(encoders, not (on_cpu or disable_dynamic), label, report)))
    load, cpu = comfy.sd.load_text_encoder_state_dicts, torch.device("cpu")
    with _explaining_errors(" + ".join(encoder.name for encoder in encoders)):
        clip = load(
            tensors,
            embedding_directory=folder_paths.get_folder_paths("embeddings"),
            clip_type=comfy.sd.CLIPType[kind.upper()],
            model_options={"load_device": cpu, "offload_device": cpu} if on_cpu else {},
            **supported(load, disable_dynamic=disable_dynamic),
        )
    report.add("Text encoder", type(clip.cond_stage_model).__name__)
    return _with_rebuild(clip, encoders, partial(load_clip, state_dicts, kind, on_cpu, label, Report()))


def load_vae(state_dict: StateDict, label: str, report: Report) -> Any:
    model = check_vae(_unpacked(state_dict, label, report), report)
    (tensors,) = handed_over([model], True, label, report)
    with _explaining_errors(model.name):
        vae = comfy.sd.VAE(sd=tensors, metadata=dict(model.metadata))
        vae.throw_exception_if_invalid()
    report.add("VAE", type(vae.first_stage_model).__name__)
    return _with_rebuild(vae, [model], lambda **_: load_vae(state_dict, label, Report()))


def load_checkpoint(state_dict: StateDict, label: str, report: Report) -> tuple[Any, Any, Any]:
    unpacked = _unpacked(state_dict, label, report)
    checkpoint, kinds = check_checkpoint(unpacked, report)
    if kinds == {"diffusion"}:
        return load_model(state_dict, label, report), None, comfy.sd.VAE(sd={})
    check_model(unpacked, report)
    parts = _from_checkpoint(checkpoint, kinds, label, report)
    model = _with_rebuild(parts["diffusion"], [state_dict], partial(load_model, state_dict, label, Report()))
    return model, parts.get("text"), parts.get("vae") or comfy.sd.VAE(sd={})


def load_own_vae(checkpoint: StateDict, label: str, report: Report) -> Any:
    return _from_checkpoint(as_checkpoint(checkpoint), ["vae"], label, report)["vae"]


def _from_checkpoint(
    checkpoint: StateDict, kinds: Collection[str], label: str, report: Report, disable_dynamic: bool = False
) -> dict[str, Any]:
    """Load some kinds of component. The loader identifies them by the diffusion model, so it needs its shapes."""
    wanted = select(checkpoint, ", ".join(f"@{kind}" for kind in kinds), strip_prefix=False)
    tensors = {} if "diffusion" in kinds else stand_ins(select(checkpoint, "@diffusion", strip_prefix=False))
    tensors |= handed_over([wanted], not disable_dynamic, label, report)[0]
    load = comfy.sd.load_state_dict_guess_config
    with _explaining_errors(checkpoint.name):
        model, clip, vae, _ = load(
            tensors,
            output_model="diffusion" in kinds,
            output_clip="text" in kinds,
            output_vae="vae" in kinds,
            embedding_directory=folder_paths.get_folder_paths("embeddings"),
            model_options={},
            te_model_options={},
            metadata=dict(checkpoint.metadata),
            **supported(load, disable_dynamic=disable_dynamic),
        )

    def again(kind: str, **options: bool) -> Any:
        return _from_checkpoint(checkpoint, [kind], label, Report(), **options)[kind]

    parts = {"diffusion": model}
    if clip is not None:
        report.add("Text encoder", type(clip.cond_stage_model).__name__)
        parts["text"] = _with_rebuild(clip, [checkpoint], partial(again, "text"))
    if vae is not None:
        report.add("VAE", type(vae.first_stage_model).__name__)
        parts["vae"] = _with_rebuild(vae, [checkpoint], partial(again, "vae"))
    return parts


def _with_rebuild(loaded: Any, inputs: Sequence[StateDict], build: Callable[..., Any]) -> Any:
    """Tell the patcher of a MODEL, CLIP or VAE how to build it again."""
    getattr(loaded, "patcher", loaded).cached_patcher_init = (_rebuild, (build, tuple(inputs)))
    return loaded


def _rebuild(build: Callable[..., Any], inputs: tuple[StateDict, ...], disable_dynamic: bool = False) -> Any:
    """Rebuild a patcher. `inputs` is unused here: From Model finds it among the arguments, like a stock path."""
    loaded = build(disable_dynamic=disable_dynamic)
    return getattr(loaded, "patcher", loaded)


def _unpacked(state_dict: StateDict, label: str, report: Report) -> StateDict:
    """Decode the layers that the stock loaders cannot keep packed."""
    if not READS_TAGS:
        state_dict = without_need_of_tags(state_dict)
    if not (widened := widened_for(DEFAULT, state_dict.tensors, label)):
        return state_dict
    result = replace(state_dict, tensors={**state_dict.tensors, **widened})
    if state_dict.anatomy.of_kind("text"):  # the host builds an encoder in the type of its norms, which are fp32 here
        result = cast(result, "bf16", "@text", label=label)
    remedy = "Saved as a GGUF and opened with ComfyUI-GGUF's loader, it stays small."
    if any(state_dict.tensors[key].is_foreign for key in widened):
        remedy = "With Quantize before this node, it stays small."
    report.add("Unpacked", f"{size_text(state_dict.nbytes)} to {size_text(result.nbytes)}. {remedy}")
    return result


@contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    """Name the model in errors that a trial could not foresee, such as the host's bare KeyError for a missing key."""
    try:
        yield
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        cause = " ".join(str(error).split())[:500]
        raise WeightloomError(
            f"ComfyUI cannot load {name}: {type(error).__name__}: {cause}. Check that it is complete, or update "
            "ComfyUI."
        ) from error
