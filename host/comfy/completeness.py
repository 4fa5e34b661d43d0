"""Trial loads of text encoders and VAEs on tensors without data, to find what is missing or misshapen."""

from collections.abc import Sequence
from typing import Any

import comfy.sd
import torch

from ...core import StateDict, WeightloomError
from ...core.toolkit import counted, some
from .detection import PlainOperations, blaming, check_fit, stand_ins

_META = torch.device("meta")
_OFTEN_ABSENT = ("logit_scale", "text_projection.weight")  # from files that the host loads correctly


def _options() -> dict[str, Any]:
    cpu = torch.device("cpu")
    return {"initial_device": _META, "load_device": cpu, "offload_device": cpu, "custom_operations": PlainOperations}


def check_text_encoders(encoders: Sequence[StateDict], clip_type: Any) -> None:
    name, tensors = " + ".join(encoder.name for encoder in encoders), [stand_ins(encoder) for encoder in encoders]
    with blaming(name, "Check `type`, and that the encoder is complete and not pruned"):
        trial = comfy.sd.load_text_encoder_state_dicts(tensors, clip_type=clip_type, model_options=_options())
        missing = [key for encoder in tensors for key in trial.load_sd(encoder)[0]]
    _require_none(missing, name, trial)


def check_checkpoint_text(checkpoint: StateDict, config: Any) -> None:
    tensors = stand_ins(checkpoint)
    with blaming(checkpoint.name, "Check that its text encoders are complete and belong to this model"):
        target, given = config.clip_target(state_dict=tensors), config.process_clip_state_dict(tensors)
        if target is None or not given:
            raise LookupError("it finds no text encoder under the prefixes that it expects")
        trial = comfy.sd.CLIP(target, tokenizer_data=given, model_options=_options())
        missing = trial.load_sd(given, full_model=True)[0]
    _require_none(missing, checkpoint.name, trial)


def _require_none(missing: list[str], name: str, trial: Any) -> None:
    if lacking := [key for key in missing if not key.endswith(_OFTEN_ABSENT)]:
        raise WeightloomError(
            f"ComfyUI takes {name} for {type(trial.cond_stage_model).__name__}, but it lacks "
            f"{counted(len(lacking), 'weight')}: {some(lacking, 5)}. Check `type`, and that the encoder is complete."
        )


class _Checked(Exception):
    pass


def check_vae(vae: StateDict, tensors: dict[str, torch.Tensor]) -> None:
    def check(network: torch.nn.Module, given: dict[str, torch.Tensor], *_: Any) -> None:
        check_fit(network, given, f"ComfyUI takes {vae.name} for {type(network).__name__}")
        raise _Checked

    class Trial(comfy.sd.VAE):  # type: ignore[misc]
        """It picks the network and renames the keys in its constructor, so we step in as it loads them."""

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "first_stage_model" and value is not None:
                value._register_load_state_dict_pre_hook(check, with_module=True)
            super().__setattr__(name, value)

    with blaming(vae.name, "Check that it is a complete VAE"), _META:
        try:
            Trial(sd=tensors, metadata=dict(vae.metadata))
        except _Checked:
            return
    raise WeightloomError(f"This ComfyUI does not recognise {vae.name} as a VAE. Connect one, or update ComfyUI.")
