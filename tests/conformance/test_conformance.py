"""Every model, text encoder and VAE that ComfyUI loads, built from its own classes and judged by its own loaders."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.comfy import find_comfy, python_of

SUITES = ("diffusion", "checkpoint", "text", "vae", "sample")


@pytest.fixture(scope="module")
def results():
    if (comfy := find_comfy()) is None:
        pytest.skip("no ComfyUI was found: set COMFYUI_DIR")

    def run(suite):
        command = [python_of(comfy), Path(__file__).parent / "in_host" / "main.py", comfy, f"{suite}_checks"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        return dict(zip(SUITES, pool.map(run, SUITES), strict=True))


@pytest.mark.parametrize("suite", SUITES)
def test_all_that_the_host_loads_has_a_case(results, suite):
    assert results[suite]["uncovered"] == []


@pytest.mark.parametrize("suite", SUITES)
def test_every_case_passes_every_check(results, suite):
    checks = results[suite]["failures"]
    failed = [f"{case}: {check}: {text}" for check, cases in checks.items() for case, text in cases.items() if text]
    assert checks and not failed, "\n".join(failed)
