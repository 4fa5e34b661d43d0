"""Tiny networks that diffusers and ComfyUI both build. Each side has a module, which lists them by name."""

from pathlib import Path

import torch

from support.comfy import printed_in
from support.layouts.networks import LAUNCH


def answers_of(comfy, questions, folder):
    """What that ComfyUI makes of each question. It is slow to start, so ask them all at once."""
    torch.save(questions, folder / "questions")
    script = Path(__file__).with_name("in_comfy.py")
    printed_in(comfy, "-c", LAUNCH, script, "--cpu", "--disable-api-nodes", TWINS=str(folder), OMP_NUM_THREADS="1")
    return torch.load(folder / "answers")
