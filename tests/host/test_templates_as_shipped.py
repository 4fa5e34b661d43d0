"""Every template, on a model under either kind of names: no warning, and the stock loaders open what it saves."""

import json
import re

import pytest
import torch

from support import models
from support.comfy import PACK, sample
from support.graphs import Graph
from support.loras import wan_lora
from support.tensors import lazy
from weightloom import core

TEMPLATES = sorted(path.stem for path in (PACK / "example_workflows").glob("*.json"))
ALL_IN_ONE = "All-in-one checkpoint"  # it gets the parts of a small SD 1.5, and all others a Wan
COMPLAINT = re.compile(r".*(Warning|WARNING|unexpected|missing|not loaded|left over|ERROR).*")
# A tiny Wan has no text encoder or VAE. These take the place of the nodes that would use them.
PROBE = {"class_type": "ProbeInputs", "inputs": {"width": 4096, "pooled": 0, "shape": "1,16,1,8,8"}}
STAND_INS = {"CLIPTextEncode": PROBE, "VAELoader": {"class_type": "ProbeVae", "inputs": {}}}
# What each template's note asks the user to set, and fewer steps.
TYPED = {
    "Prune and sample": {"keep": "0-1,3"},
    "Quantize to a budget": {"budget": "3MB"},
    "Find ingredients": {"among": "shipped"},
    "Find the best ratio": {"x": "0.2, 0.8"},
}


@pytest.fixture(scope="module", params=["native", "diffusers"])
def picks(request, comfy):
    def add(name, tensors):
        named = core.to_diffusers_keys(lazy(tensors)) if request.param == "diffusers" else lazy(tensors)
        return comfy.add(f"diffusion_models/shipped/{request.param}_{name}.safetensors", core.to_tensors(named))

    def part(kind):
        return core.to_tensors(core.select(whole, f"@{kind}"))

    base, wan, whole = models.wan(), models.wan, lazy(models.loadable_checkpoint())
    tuned = [{key: it + 0.05 * wan(seed)[key] for key, it in base.items()} for seed in (1, 2)]
    return {
        "a model": [add(n, it) for n, it in enumerate([base, *tuned])],
        "a LoRA": [comfy.add(f"loras/shipped/{n}.safetensors", wan_lora(base, 100 * n)) for n in range(2)],
        "Load the model": [add("unet", part("diffusion"))],
        "Load the VAE": [comfy.add("vae/shipped.safetensors", part("vae"))],
        "Load the text encoder": [comfy.add("text_encoders/shipped.safetensors", part("text"))],
    }


def as_prompt(name, picks):
    workflow = json.loads((PACK / "example_workflows" / f"{name}.json").read_text())
    sources = {link[0]: [str(link[1]), link[2]] for link in workflow["links"]}
    latents = {str(it["id"]) for it in workflow["nodes"] if it["type"].startswith("Empty")}
    files, prompt = {kind: iter(names) for kind, names in picks.items()}, {}
    for node in (it for it in workflow["nodes"] if not re.search("Note|CLIPLoader|ToClip", it["type"])):
        inputs = dict(node.get("widgets_values_named") or {})
        inputs |= {it: value for it, value in (TYPED.get(name, {}) | {"steps": 4}).items() if it in inputs}
        for socket in (it for it in node.get("inputs", ()) if it["link"]):
            source, slot = sources[socket["link"]]
            inputs[socket["name"]] = [source, 1 if source in latents else slot]
        if node["type"] == "WeightloomLoad":
            inputs["checkpoint"] = next(
                files[node["title"] if name == ALL_IN_ONE else inputs["checkpoint"].removeprefix("pick ")]
            )
        if node["type"] == "WeightloomSampleGrid":
            prompt["99"], inputs["vae"] = STAND_INS["VAELoader"], ["99", 0]
        stand_in = PROBE if str(node["id"]) in latents else STAND_INS.get(node["type"])
        prompt[str(node["id"])] = stand_in or {"class_type": node["type"], "inputs": inputs}
    if name == "Prune by influence":  # Repair needs tokens to learn from
        return json.loads(json.dumps(prompt).replace("1,16,1,8,8", "1,16,1,32,32"))
    return prompt


def opened(path, picks):
    """A graph that samples the file through the loader that a user would take."""
    graph, kind = Graph(), path.parent.name
    if path.suffix == ".gguf":
        model = graph.stock("UnetLoaderGGUF", unet_name=path.name)
    elif kind == "checkpoints":
        model = graph.stock("CheckpointLoaderSimple", ckpt_name=path.name)
    elif kind == "loras":
        base = graph.add("ToModel", graph.add("ToComfyKeys", graph.load(picks["a model"][0])))
        model = graph.stock("LoraLoaderModelOnly", model=base, lora_name=path.name, strength_model=1)
    else:
        model = graph.stock("UNETLoader", unet_name=path.name, weight_dtype="default")
    return graph, sample(graph, model, "unet" if kind == "checkpoints" else "wan")


@pytest.mark.usefixtures("gguf_pack")
@pytest.mark.parametrize("name", TEMPLATES)
def test_it_runs_without_a_warning_and_its_files_load(comfy, picks, name):
    logged, prompt = len(comfy.log()), as_prompt(name, picks)
    outputs = comfy.run(prompt).outputs
    reports = [report for it in outputs.values() for report in it.get("weightloom", ())]
    saved = [comfy.output / path for it in reports for path in it["view"].get("saved", ())]
    for path in (it for it in saved if it.parent.parent.name != "resharded" and "profile" not in it.parent.name):
        graph, latent = opened(path, picks)
        assert torch.isfinite(comfy.run(graph).tensors(latent)["samples"]).all()
    warnings = [warning for it in reports for warning in it["warnings"]]
    assert [it for it in warnings if name != "Reshard" or "diffusers names" not in it] == []  # shards keep their names
    assert [it[0] for it in COMPLAINT.finditer(comfy.log()[logged:])] == []
    assert bool(saved) == any(node["class_type"] == "WeightloomSave" for node in prompt.values())
    assert any("images" in it for it in outputs.values()) == name.startswith(("Prune", "Find the best"))
