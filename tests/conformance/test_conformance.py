"""Every model, text encoder and VAE that ComfyUI loads, built from its own classes and judged by its own loaders."""

import json
import subprocess
from pathlib import Path

import pytest

from support.comfy import find_comfy, python_of


@pytest.fixture(scope="module", params=["diffusion", "checkpoint", "text", "vae", "sample"])
def result(request):
    if (comfy := find_comfy()) is None:
        pytest.skip("no ComfyUI was found: set COMFYUI_DIR")
    command = [python_of(comfy), Path(__file__).parent / "in_host" / "main.py", comfy, f"{request.param}_checks"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_all_that_the_host_loads_has_a_case(result):
    assert result["uncovered"] == []


def test_every_case_passes_every_check(result):
    checks = result["failures"]
    failed = [f"{case}: {check}: {text}" for check, cases in checks.items() for case, text in cases.items() if text]
    assert checks and not failed, "\n".join(failed)
