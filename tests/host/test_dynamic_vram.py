"""The mode that ComfyUI takes on an NVIDIA card. `support/dynamic_vram.py` says what stands in for the card."""

import json
import sys
from pathlib import Path

import pytest

from support import models
from support.comfy import find_comfy, printed_in
from support.layouts import layout, sparse_file
from support.tensors import written
from weightloom.cli.demo.random_wan import wan_shapes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it looks into /proc")


def faulty_files():
    flux, wan = layout("flux1_dev_allinone"), layout("wan21_t2v_1_3b")
    clip = "text_encoders.clip_l.transformer.text_model.encoder.layers.3.self_attn.k_proj.weight"
    return {
        "no t5": {key: it for key, it in flux.items() if ".t5xxl." not in key},
        "a square text layer missing": {key: it for key, it in flux.items() if key != clip},
        "no encoder": {key.removeprefix("vae."): it for key, it in flux.items() if key.startswith("vae.decoder.")},
        "half the layers missing": {key: it for key, it in wan.items() if ".ffn.2." not in key},
        "misshapen": wan | {"blocks.1.ffn.2.weight": ("F32", [8960, 1536])},
        "whole": wan,
    }


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    comfy = find_comfy()
    folder = tmp_path_factory.mktemp("dynamic")
    (folder / "faulty").mkdir()
    for name, tensors in faulty_files().items():
        sparse_file(folder / "faulty" / f"{name}.safetensors", tensors)
    for name, tensors in {"a": models.wan(0), "b": models.wan(1), "checkpoint": models.loadable_checkpoint()}.items():
        written(folder / f"{name}.safetensors", tensors)
    sparse_file(folder / "large.safetensors", {key: ("BF16", it) for key, it in wan_shapes(5, 1536, 8960).items()})
    return json.loads(printed_in(comfy, Path(__file__).parent / "in_host" / "dynamic_bridges.py", comfy, folder)[-1])


def test_the_verdicts_are_those_of_the_classic_mode_and_cost_no_ram(seen):
    verdicts = seen["dynamic verdicts"]
    assert verdicts == seen["classic verdicts"] and seen["ram of verdicts"] < 256e6
    assert [name for name, text in verdicts.items() if "Warning" not in text] == ["whole"]


def test_every_bridge_gives_the_stock_loaders_weights_backed_by_files_as_those_are(seen):
    assert len(seen["differences"]) == 9 and not any(seen["differences"].values())


def test_a_model_costs_next_to_no_ram(seen):
    assert max(seen["ram"].values()) < 0.1, seen["ram"]


def test_a_source_that_is_overwritten_leaves_the_model_as_it_was(seen):
    assert seen["survives its source"]


def test_calibrate_and_repair_watch_the_classic_copy_only_for_a_prompt_with_hooks(seen):
    assert seen["watches what is sampled"] == [[True, True], [True, False]]
