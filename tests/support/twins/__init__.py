"""Tiny networks that diffusers and ComfyUI both build. Each side has a module, which lists them by name."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from support.comfy import python_of
from support.layouts.networks import LAUNCH


def answers_of(comfy, questions, folder):
    """What that ComfyUI makes of each question. It is slow to start, so ask them all at once."""
    if comfy is None:
        pytest.skip("this ComfyUI was not found")
    torch.save(questions, folder / "questions")
    script = Path(__file__).with_name("in_comfy.py")
    command = [python_of(comfy), "-c", LAUNCH, script, "--cpu", "--disable-api-nodes"]
    environment = {**os.environ, "TWINS": str(folder), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=comfy, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return torch.load(folder / "answers")
