"""An all-in-one file for each family, put together by Combine and opened by the stock checkpoint loader."""

import logging
from functools import cache, lru_cache

import comfy.model_detection
import comfy.sd
import diffusion_cases
import text_checks
import torch
import vae_checks
from comfy.quant_ops import QuantizedTensor
from diffusion_oracle import without_data
from files import opened, quantized, saved
from lora_names import misplaced_in_text_encoders
from names import DIFFUSION, name_of
from shallow import shallow
from text_oracle import lacks_tokenizer_files

from weightloom import core
from weightloom.core.files.saving.target import folder_for
from weightloom.host.comfy.admission import check_checkpoint

_OWN_VAES = ("RT-DETR", "SAM 3", "Depth Anything 3", "HiDream-O1")  # they need none, or the host makes it
CASES = {name_of(name): name for name in reversed(diffusion_cases.CASES) if name_of(name) not in _OWN_VAES}
_ONE_OF = {"SD 1/2": ["clip_l"], "ACE-Step 1.5": ["ace_qwen3_06b", "ace_qwen3_2b"]}
_UNSTATED_CHANNELS = (
    "Hunyuan3D 2",
    "Hunyuan3D 2.1",
    "MiniMax H3",
    "HunyuanImage 2.1 Refiner",
)  # the host's VAE and latent format disagree


@cache
def parts():
    """The first whole case of each family of encoders, and of each kind of latents."""
    found = {}
    vaes = (opened(vae_checks.tensors_of(name)) for name in vae_checks.CASES)
    for part in (*map(text_checks.case, text_checks.CASES), *vaes):
        family = part.anatomy.components[0].family
        found.setdefault(("vae", family.latents) if family.kind == "vae" else family.id, part)
    return found


@lru_cache(1)
def built(name):
    case = diffusion_cases.CASES[CASES[name]]
    checkpoint = model = shallow(opened(case.build(), case.metadata))
    family = model.anatomy.components[0].family
    additions = [parts()["vae", family.latents], *(parts()[id] for id in _ONE_OF.get(name, family.encoders))]
    for addition in additions:
        checkpoint = core.combine(checkpoint, addition)
    return checkpoint, model, additions


class Complaints(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.lines = []

    def emit(self, record):
        if "missing" in record.getMessage().lower() or "no CLIP" in record.getMessage():
            self.lines.append(record.getMessage()[:300])


def stock_load(checkpoint):
    cpu, complaints, tensors = torch.device("cpu"), Complaints(), saved(checkpoint)
    options = {"initial_device": torch.device("meta"), "load_device": cpu, "offload_device": cpu}
    logging.root.addHandler(complaints)
    try:
        with torch.no_grad(), without_data():
            model, clip, vae, _ = comfy.sd.load_state_dict_guess_config(
                tensors,
                output_clip=bool(checkpoint.anatomy.of_kind("text")),
                te_model_options=options,
                metadata=dict(checkpoint.metadata),
            )
    finally:
        logging.root.removeHandler(complaints)
    assert not complaints.lines, complaints.lines
    return model, clip, vae


def the_stock_loader_and_the_bridge_open_it_whole(name):
    checkpoint, _, (_, *encoders) = built(name)
    assert folder_for(checkpoint) == "checkpoints" and not checkpoint.report.warnings, checkpoint.report.warnings
    checkpoint = (encoders and quantized(checkpoint, "fp8_e4m3fn_scaled", "@text")) or checkpoint
    try:
        model, clip, vae = stock_load(checkpoint)
    except Exception as error:
        if lacks_tokenizer_files(error):
            return
        raise
    assert type(model.model.model_config).__name__ == diffusion_cases.CASES[CASES[name]].host_class
    assert vae.latent_channels == model.model.latent_format.latent_channels or name in _UNSTATED_CHANNELS
    if encoders:
        scaled = [it for it in clip.cond_stage_model.parameters() if isinstance(it, QuantizedTensor)]
        sees = any(name.endswith(".visual") for name, _ in clip.cond_stage_model.named_modules())
        used = [key for key in checkpoint.newly_quantized if sees or ".visual." not in key]
        assert len(scaled) == len(used), (len(scaled), len(used))
        wrong = list(misplaced_in_text_encoders(checkpoint, clip.cond_stage_model))
        assert not wrong, (len(wrong), wrong[:2])
    _, kinds = check_checkpoint(checkpoint, report := core.Report())
    assert kinds == {"diffusion", "vae", *(["text"] if encoders else [])}, kinds
    assert len(report.warnings) == (not encoders), report.warnings


def its_parts_come_back_out(name):
    def sizes(state_dict):
        return state_dict.anatomy.components[0].family, state_dict.nbytes

    checkpoint, model, (vae, *encoders) = built(name)
    assert core.select(checkpoint, "@diffusion").tensors == model.tensors
    assert core.select(checkpoint, "@vae").tensors == vae.tensors
    for component, encoder in zip(checkpoint.anatomy.of_kind("text"), encoders, strict=True):
        taken = core.select(checkpoint, "@text" if len(encoders) == 1 else component.prefix)
        assert sizes(taken) == sizes(encoder) and not core.inspect(taken).warnings, (
            taken.tensors.keys() ^ encoder.tensors.keys()
        )


CHECKS = (the_stock_loader_and_the_bridge_open_it_whole, its_parts_come_back_out)


def uncovered():
    return set(DIFFUSION.values()) - CASES.keys() - set(_OWN_VAES)
