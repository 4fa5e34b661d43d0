"""What Save reports is what the stock loaders open."""

import os

import torch

from support import models
from support.graphs import Graph
from support.tensors import assert_same, read_all, written


def saving(source, **options):
    graph = Graph()
    return graph, graph.add("Save", graph.load(source), **options)


def test_a_name_that_the_models_folder_has_is_numbered(any_comfy):
    any_comfy.add("diffusion_models/twin.safetensors", models.wan(0))
    any_comfy.add("unet/twin_2.safetensors", models.wan(0))
    graph, save = saving(any_comfy.add("diffusion_models/not_twin.safetensors", models.wan(1)), filename="twin")
    report = any_comfy.run(graph).text(save)
    assert "diffusion_models/twin_3.safetensors" in report and "same name" not in report
    saved, new, old = (any_comfy.sample_file(f"{name}.safetensors", "wan") for name in ("twin_3", "not_twin", "twin"))
    assert torch.equal(saved, new) and not torch.equal(saved, old)


def test_a_name_that_may_not_be_numbered_is_warned_of(comfy):
    other = comfy.models / comfy.add("loras/sub/double.safetensors", {"a": torch.zeros(2)})
    source = comfy.add("checkpoints/single.safetensors", {"a": torch.ones(2)})
    graph, save = saving(source, filename="loras/sub/double", if_exists="replace")
    assert f"Warning: {other} has the same name" in comfy.run(graph).text(save)
    assert_same(read_all(other), {"a": torch.zeros(2)})
    assert_same(read_all(comfy.output / "loras" / "sub" / "double.safetensors"), {"a": torch.ones(2)})


def test_a_source_swapped_for_one_of_equal_size_and_time_is_loaded_again(comfy):
    graph, _ = saving("checkpoints/swapped.safetensors", filename="swapped/x", if_exists="replace")
    for value in (0.0, 1.0):
        tensors = {"a": torch.full((2,), value)}
        os.utime(written(comfy.models / "checkpoints" / "swapped.safetensors", tensors), (1e9, 1e9))
        comfy.run(graph)
        assert_same(read_all(comfy.output / "swapped" / "x.safetensors"), tensors)
