"""The forward passes of Calibrate, Repair and Sample Grid. The stock KSampler's are the judge."""

import pytest
import torch

from support import models
from support.graphs import Graph

SETTINGS = {"steps": 4, "cfg": 1, "sampler_name": "euler", "scheduler": "simple"}


def jobs(server, name, cancel_in=0):
    """A graph for each node. All sample one watched model, from a latent that was made for another."""
    file, graphs = server.add(f"diffusion_models/{name}.safetensors", models.wan(depth=3)), {}
    for node in ("KSampler", "Calibrate", "Repair"):
        graph = graphs[node] = Graph()
        model = graph.stock("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default")
        model = graph.stock("ProbeWatched", model=model, cancel_in=cancel_in)
        prompt = graph.stock("ProbeInputs", width=4096, pooled=0, shape="1,4,1,4,6")
        latent = graph.stock("ProbeMadeFor", latent=[prompt[0], 1], spacial=16, temporal=8)
        inputs = SETTINGS | {"positive": prompt, "negative": prompt, "latent_image": latent}
        if node == "KSampler":
            graph.stock("ProbeKeep", value=graph.stock(node, model=model, seed=0, denoise=1, **inputs))
        elif node == "Calibrate":
            graph.add("SaveProfile", profile=graph.add(node, model=model, **inputs), filename=name)
        else:
            pruned = graph.add("Prune", graph.load(file), keep="0,2")
            graph.add("Inspect", graph.add(node, pruned, original=model, samples=2, **inputs))
    return graphs


def passes(server, name):
    graph = Graph()
    noted = graph.stock("ProbePasses", round=name)
    return {key: it.tolist() for key, it in server.run(graph).tensors(noted).items()}


@pytest.mark.parametrize(("server", "size"), [("comfy", [2, 8, 12]), ("oldest_comfy", [1, 4, 6])])
def test_passes_have_ksamplers_size_run_plainly_and_end(request, server, size):
    server = request.getfixturevalue(server)
    graphs = jobs(server, "sized")
    for node in ("Calibrate", "Repair", "KSampler"):  # the last shows that all is as it was
        server.run(graphs[node])
        noted = passes(server, f"sized {node}")
        assert all(it == size for it in noted["size"]) and all(noted["has_ended"])
        assert set(noted["is_plain"]) == {node != "KSampler"}


def test_sample_grid_gives_ksamplers_latent(any_comfy):
    graph = jobs(any_comfy, "gridded")["KSampler"]
    (inputs,) = (it["inputs"] for it in graph.values() if it["class_type"] == "KSampler")
    expected, settings = [str(len(graph)), 0], {name: it for name, it in inputs.items() if name != "model"}
    grid = graph.add("SampleGrid", graph.load("diffusion_models/gridded.safetensors"), **settings)
    found = graph.stock("ProbeKeep", value=[grid[0], 2])
    run = any_comfy.run(graph)
    assert torch.equal(run.each(found)[0], run.each(expected)[0])


@pytest.mark.parametrize("cancel_in", [2, 50], ids=["sampling", "fitting"])
def test_a_cancelled_repair_ends_its_pass_and_then_stops(comfy, cancel_in):
    graphs = jobs(comfy, f"cancelled_{cancel_in}", cancel_in)
    assert "execution_interrupted" in comfy.run(graphs["Repair"]).events
    ended = passes(comfy, f"cancelled {cancel_in}")["has_ended"]
    assert all(ended) and cancel_in <= len(ended) <= max(cancel_in, SETTINGS["steps"])  # the bar skips quick steps
    if cancel_in == 2:  # KSampler's layers notice a cancel again
        assert "execution_interrupted" in comfy.run(graphs["KSampler"]).events
        assert passes(comfy, "cancelled KSampler") == {
            "size": [[2, 8, 12]] * 2,
            "is_plain": [False, False],
            "has_ended": [True, False],
        }
