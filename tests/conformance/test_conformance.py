"""Every model, text encoder and VAE that ComfyUI loads, built from its own classes and judged by its own loaders."""

import json
import os
from pathlib import Path

import pytest

from support.comfy import find_comfy, find_gguf_pack, printed_in

LISTED_BY_THE_HOST = ["diffusion", "checkpoint", "text", "vae", "gguf"]
NO_PACK = find_gguf_pack() is None and "ComfyUI-GGUF is neither in ComfyUI's custom_nodes nor beside it"
LEFT_OUT = {
    "gguf": NO_PACK,
    "mmproj": NO_PACK,
    "sample": os.environ.get("WEIGHTLOOM_DYNAMIC_VRAM") and "dynamic VRAM samples only on a card",
}


@pytest.fixture(scope="module")
def results(request):
    """The suites that are asked for share one process, since the host is slow to import."""
    asked = dict.fromkeys(it.callspec.params["suite"] for it in request.session.items if it.path == request.path)
    suites, comfy = [it for it in asked if not LEFT_OUT.get(it)], find_comfy()
    script = Path(__file__).parent / "in_host" / "main.py"
    return json.loads(printed_in(comfy, script, comfy, ",".join(suites), COMFYUI_GGUF_DIR=str(find_gguf_pack()))[-1])


@pytest.fixture
def result(results, suite):
    if reason := LEFT_OUT.get(suite):
        pytest.skip(reason)
    return results[suite]


@pytest.mark.parametrize("suite", LISTED_BY_THE_HOST)
def test_all_that_the_host_loads_has_a_case(result):
    assert result["uncovered"] == []


@pytest.mark.parametrize("suite", [*LISTED_BY_THE_HOST, "sample", "mmproj"])
def test_every_case_passes_every_check(result):
    assert result["checked"] and not result["failures"], "\n".join(result["failures"])
