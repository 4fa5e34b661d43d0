"""Every model, text encoder and VAE that ComfyUI loads, built from its own classes and judged by its own loaders."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support.comfy import find_comfy, find_gguf_pack, python_of


@pytest.fixture(scope="module", params=["diffusion", "checkpoint", "text", "vae", "sample", "gguf"])
def result(request):
    if (comfy := find_comfy()) is None:
        pytest.skip("no ComfyUI was found: set COMFYUI_DIR")
    command = [python_of(comfy), Path(__file__).parent / "in_host" / "main.py", comfy, f"{request.param}_checks"]
    if request.param == "gguf" and find_gguf_pack() is None:
        pytest.skip("ComfyUI-GGUF was not found: set COMFYUI_GGUF_DIR")
    if request.param == "sample" and os.environ.get("WEIGHTLOOM_DYNAMIC_VRAM"):
        pytest.skip("dynamic VRAM samples only on a card")
    environment = os.environ | {"COMFYUI_GGUF_DIR": str(find_gguf_pack())}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_all_that_the_host_loads_has_a_case(result):
    assert result["uncovered"] == []


def test_every_case_passes_every_check(result):
    checks = result["failures"]
    failed = [f"{case}: {check}: {text}" for check, cases in checks.items() for case, text in cases.items() if text]
    assert checks and not failed, "\n".join(failed)
