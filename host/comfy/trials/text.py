from collections.abc import Mapping
from typing import Any

import comfy.sd
import torch

from ....core.quant.names import MARKER
from ..versions import TorchTensors, supported, with_tags
from .diffusion import configuration
from .outcome import Outcome

_OFTEN_ABSENT = ("logit_scale", "text_projection.weight")  # from files that the host loads correctly


def try_text_encoders(clip_type: str, files: list[TorchTensors], outcome: Outcome) -> None:
    load, files = comfy.sd.load_text_encoder_state_dicts, [with_tags(file) for file in files]
    if clip_type.upper() not in comfy.sd.CLIPType.__members__:  # of a newer ComfyUI
        return
    outcome.taken_for = "a text encoder"
    clip = load(files, clip_type=comfy.sd.CLIPType[clip_type.upper()], **_options(load))
    _note(outcome, clip, [clip.load_sd(file) for file in files])  # the loader keeps its own answers to itself


def try_text_in_checkpoint(metadata: Mapping[str, str], files: list[TorchTensors], outcome: Outcome) -> None:
    (file,) = files
    config, _, _ = configuration(file, metadata)
    for marker in [key for key in file if key.endswith(f".{MARKER}")]:
        file = with_tags(file, marker.removesuffix(MARKER))
    target = config.clip_target(state_dict=file)
    if target is not None and (given := config.process_clip_state_dict(file)):
        outcome.taken_for = "a text encoder"
        clip = comfy.sd.CLIP(target, tokenizer_data=given, **_options(comfy.sd.CLIP))
        _note(outcome, clip, [clip.load_sd(given, full_model=True)])


def _options(loader: Any) -> dict[str, Any]:
    cpu = torch.device("cpu")
    devices = {"initial_device": torch.device("meta"), "load_device": cpu, "offload_device": cpu}
    return supported(loader, model_options=devices, disable_dynamic=True)


def _note(outcome: Outcome, clip: Any, answers: list[tuple[list[str], list[str]]]) -> None:
    outcome.taken_for = type(clip.cond_stage_model).__name__.strip("_")
    missing = [key for keys, _ in answers for key in keys]
    outcome.note(clip.cond_stage_model, missing, [key for _, keys in answers for key in keys])
    outcome.missing = [key for key in outcome.missing if not key.endswith(_OFTEN_ABSENT)]
