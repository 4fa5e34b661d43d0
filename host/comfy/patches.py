"""Giving a model what a chain of nodes has added to another: its LoRAs, shift and options."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from comfy.patcher_extension import WrappersMP

from ...core import WeightloomError

# All that the host's `clone` copies, less the weights and their backups.
_PATCHES = (
    *("object_patches", "weight_wrapper_patches", "hook_patches", "hook_mode", "model_options", "force_cast_weights"),
    *("attachments", "additional_models", "callbacks", "wrappers"),
)
_TIED = (
    "A node before `patches_from` has tied its patch to that one model, so no other can have it. Bypass that node, or "
    "put your own nodes after To Model, and Picture Grid after those."
)


@contextmanager
def with_patches(model: Any, name: str, source: Any) -> Iterator[Any]:
    """`model` with the patches of `source`. It stops the run if one of them would compute with the source's layers."""
    if source is None:
        yield model
        return
    ours, theirs = (type(it.model.model_config) for it in (model, source))
    if type(model.model) is not type(source.model) or ours.latent_format is not theirs.latent_format:
        raise WeightloomError(
            f"ComfyUI takes {name} for {ours.__name__}, and the model in `patches_from` for {theirs.__name__}. Begin "
            "that chain with a model of the same family."
        )
    if any(source.injections.values()):
        raise WeightloomError(_TIED)
    source, patched = source.clone(), model.clone()
    source.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, "torch.compile")  # it holds the source's network
    source.remove_additional_models("multigpu")  # copies of the source, for other cards
    for attribute in _PATCHES:
        setattr(patched, attribute, getattr(source, attribute))
    known = patched.model.state_dict().keys()
    patched.patches = {key: it for key, it in source.patches.items() if key in known}
    patched.patches_uuid = source.patches_uuid
    with ExitStack() as hooks:
        for layer in source.model.diffusion_model.modules():
            hooks.enter_context(layer.register_forward_pre_hook(_refuse))
        yield patched


def _refuse(*_: object) -> None:
    raise WeightloomError(_TIED)
