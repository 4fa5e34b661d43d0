"""Repair with ComfyUI's own networks and samplers. The stock loader's samples are the judge."""

import json

import pytest
import torch

from support import models
from support.comfy import Failure, sample
from support.graphs import Graph
from support.tensors import assert_same, lazy, metadata_of, read_all, relative_error
from weightloom import core
from weightloom.cli.main import main

KEEP = {"wan": "1,3", "flux": "double_blocks: 1; single_blocks: 0,2"}


def repairing(graph, loaded, original, family, **settings):
    model = graph.add("ToModel", loaded) if original is loaded else original
    wanted = sample(graph, model, family)
    sampler = graph[graph[wanted[0]]["inputs"]["value"][0]]["inputs"]
    inputs = {name: sampler[name] for name in ("positive", "negative", "latent_image")}
    pruned = graph.add("Prune", loaded, keep=KEEP[family])
    return wanted, pruned, graph.add("Repair", pruned, original=original, steps=4, samples=6, **inputs | settings)


@pytest.mark.parametrize(("server", "family"), [("comfy", "wan"), ("comfy", "flux"), ("oldest_comfy", "wan")])
def test_the_saved_file_samples_as_the_unsaved_and_nearer_to_the_original(request, server, family, tmp_path):
    any_comfy = request.getfixturevalue(server)  # the oldest builds Flux only at its full width
    graph, name = Graph(), any_comfy.add(f"diffusion_models/whole_{family}.safetensors", getattr(models, family)())
    loaded = graph.load(name)
    wanted, pruned, repaired = repairing(graph, loaded, loaded, family)
    before, after = (sample(graph, graph.add("ToModel", it), family) for it in (pruned, repaired))
    graph.add("Save", repaired, filename=f"repaired_{family}")
    graph.add("Save", [repaired[0], 1], filename=f"repair_{family}")
    run = any_comfy.run(graph)
    wanted, before, after = (run.each(it)[0] for it in (wanted, before, after))
    assert relative_error(after, wanted) < 0.8 * relative_error(before, wanted)
    assert torch.equal(any_comfy.sample_file(f"repaired_{family}.safetensors", family), after)

    lora = core.load(path := any_comfy.output / "loras" / f"repair_{family}.safetensors")
    layers = {key.split(".", 3)[3].rpartition(".")[0] for key in lora.tensors}
    assert layers == ({"ffn.2"} if family == "wan" else {"img_mlp.2", "txt_mlp.2", "linear2"})
    replay = Graph()
    fix = replay.load(any_comfy.add(f"loras/shared_{family}.safetensors", read_all(path), metadata_of(path)))
    baked = replay.add("BakeLora", replay.add("Prune", replay.load(name), keep=KEEP[family]), lora=fix)
    replay.add("Save", baked, filename="./again")
    (workflow := tmp_path / "replay.json").write_text(json.dumps(replay))
    assert main(["run", str(workflow), "--models", str(any_comfy.models), "--output", str(tmp_path)]) == 0
    saved = any_comfy.output / "diffusion_models" / f"repaired_{family}.safetensors"
    assert_same(read_all(tmp_path / "again.safetensors"), read_all(saved))


def test_a_quantized_and_offloaded_original_with_two_prompts_repairs_the_wide_model(comfy):
    graph = Graph()
    loaded = graph.load(comfy.add("diffusion_models/wide.safetensors", models.wan()))
    comfy.add("diffusion_models/narrow.safetensors", core.to_tensors(core.quantize(lazy(models.wan()), "int8_per_row")))
    narrow = graph.stock("UNETLoader", unet_name="narrow.safetensors", weight_dtype="default")
    prompt = graph.stock("ProbeInputs", width=4096, pooled=0, shape="1,16,1,8,8")
    other = graph.stock("ConditioningZeroOut", conditioning=prompt)
    both = graph.stock("ConditioningCombine", conditioning_1=prompt, conditioning_2=other)
    starved = graph.stock("ProbeStarved", model=narrow)
    wanted, pruned, repaired = repairing(graph, loaded, starved, "wan", positive=both, cfg=2)
    before, after = (sample(graph, graph.add("ToModel", it), "wan") for it in (pruned, repaired))
    run = comfy.run(graph)
    wanted, before, after = (run.each(it)[0] for it in (wanted, before, after))
    assert relative_error(after, wanted) < 0.8 * relative_error(before, wanted) and "Warning" not in run.text(repaired)


def test_another_model_as_the_original_is_refused(comfy):
    graph = Graph()
    loaded, other = (graph.load(comfy.add(f"diffusion_models/unlike_{n}.safetensors", models.wan(n))) for n in (0, 1))
    graph.add("Inspect", repairing(graph, loaded, graph.add("ToModel", other), "wan")[2])
    with pytest.raises(Failure, match="does not match `original`"):
        comfy.run(graph)
