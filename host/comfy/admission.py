"""The bridges' checks before any data is read. Each raises unless the host would load the model whole."""

from collections.abc import Sequence
from functools import partial

from ...core import Report, StateDict, WeightloomError
from ...core.basics.wording import counted, some
from ...core.model.loadability import checkpoint_faults, comfy_faults
from ...core.ops.checkpoints import as_checkpoint
from ...core.ops.select import standalone
from .trials.diffusion import try_diffusion_model
from .trials.text import try_text_encoders
from .trials.vae import try_vae
from .trials.verdict import KIND_NAMES, Check, check_text, checks_for, remedy_for, unreadable_layers, unused_keys


def check_model(state_dict: StateDict, report: Report) -> StateDict:
    (model,) = _components(state_dict, "diffusion")
    check = Check("diffusion", [model], partial(try_diffusion_model, model.metadata))
    check.require(report)
    if check.outcome.is_whole:
        report.add("Model", check_text(check))
    if unused := unused_keys(check):
        report.warn(f"ComfyUI does not use {counted(len(unused), 'tensor')}: {some(unused)}.")
    return model


def check_clip(state_dicts: Sequence[StateDict], clip_type: str, report: Report) -> list[StateDict]:
    encoders = [encoder for state_dict in state_dicts for encoder in _components(state_dict, "text")]
    Check("text", encoders, partial(try_text_encoders, clip_type)).require(report)
    return encoders


def check_vae(state_dict: StateDict, report: Report) -> StateDict:
    (vae,) = _components(state_dict, "vae")
    Check("vae", [vae], partial(try_vae, vae.metadata)).require(report)
    return vae


def check_checkpoint(state_dict: StateDict, report: Report) -> tuple[StateDict, set[str]]:
    """The state dict as a checkpoint, and the kinds of component that the host will find in it."""
    _components(state_dict, "diffusion")
    checkpoint = as_checkpoint(state_dict)
    if fault := next(checkpoint_faults(checkpoint), None):
        raise WeightloomError(fault)
    checks = checks_for(checkpoint)
    for check in checks:
        _components(checkpoint, check.kind)
        check.require(report)
    kinds = {check.kind for check in checks}
    for kind in sorted(KIND_NAMES.keys() - kinds):
        report.warn(f"{state_dict.name} has no {KIND_NAMES[kind]}: that output cannot be used.")
    return checkpoint, kinds


def _components(state_dict: StateDict, kind: str) -> list[StateDict]:
    """The components of a kind, each as a file of its own. A lone model of unknown family passes for any kind."""
    found, every = state_dict.anatomy.of_kind(kind), state_dict.anatomy.components
    if not found and len(every) == 1 and not every[0].family.is_known:
        return [_readable(state_dict)]
    if not found:
        raise WeightloomError(
            f"{state_dict.name} has no {KIND_NAMES[kind]}, only: {', '.join(map(str, every))}. Connect one that has."
        )
    parts = [standalone(state_dict, component) for component in (found if kind == "text" else found[:1])]
    for part in parts:
        if fault := next(comfy_faults(part, part.anatomy.components[0]), None):
            raise WeightloomError(f"{state_dict.name}: {fault}")
    return list(map(_readable, parts))


def _readable(state_dict: StateDict) -> StateDict:
    if keys := unreadable_layers(state_dict):
        raise WeightloomError(
            f"{keys[0]} of {state_dict.name} is {state_dict.tensors[keys[0]].encoding}, which this ComfyUI cannot "
            f"load. {remedy_for(state_dict.tensors[keys[0]])}"
        )
    return state_dict
