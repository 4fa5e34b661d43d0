"""What Save reports is what the stock loaders open."""

import json
import os

import pytest
import torch

from support import models
from support.comfy import Failure, sample
from support.graphs import Graph
from support.tensors import assert_same, metadata_of, read_all, written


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


def test_no_save_runs_if_a_later_one_would_replace_what_a_stock_loader_reads(any_comfy):
    old = written(any_comfy.output / "diffusion_models" / "in_use.safetensors", models.wan(0, depth=1))
    graph, _ = saving(any_comfy.add("checkpoints/newer.safetensors", {"a": torch.ones(2)}), filename="in_use/first")
    graph.add("Save", graph.add("Cast", ["1", 0]), filename="in_use", if_exists="replace")
    sample(graph, graph.stock("UNETLoader", unet_name=old.name, weight_dtype="default"), "wan")
    with pytest.raises(Failure, match=r"Save #4 would replace .*in_use.* by UNETLoader #5"):
        any_comfy.run(graph)
    assert_same(read_all(old), models.wan(0, depth=1))
    assert not (any_comfy.output / "in_use").exists()


def test_a_name_that_a_text_node_works_out_is_not_guessed_at(any_comfy):
    old = written(any_comfy.output / "diffusion_models" / "worked.safetensors", {"a": torch.zeros(2)})
    source = any_comfy.add("checkpoints/worker.safetensors", {"a": torch.ones(2)})
    graph, _ = saving(source, filename="diffusion_models/worked", if_exists="replace")
    name = graph.stock("StringConcatenate", string_a="diffusion_models/work", string_b="ed.safetensors", delimiter="")
    graph.add("Save", graph.load(graph.add("Sweep", x=name)), filename="worked/backup", if_exists="replace")
    with pytest.raises(Failure, match=r"Save #2 would replace .*worked.*Load #5"):
        any_comfy.run(graph)
    assert_same(read_all(old), {"a": torch.zeros(2)})
    del graph["2"]
    backup = written(any_comfy.output / "worked" / "backup_worked.safetensors", {"a": torch.ones(2)})
    any_comfy.run(graph)  # a Save knows the names of its own Loads
    assert_same(read_all(backup), read_all(old))


def test_a_save_behind_another_packs_node_does_not_replace_what_the_run_wrote(any_comfy):
    source = any_comfy.add("checkpoints/twice.safetensors", {"a": torch.ones(2)})
    graph, first = saving(source, filename="twice/x")
    held = graph.stock("ProbeWait", value=graph.add("Rename", first, replace="b."), until=str(any_comfy.base))
    graph.add("Save", held, filename="twice/x", if_exists="replace")
    with pytest.raises(Failure, match=r"would both write.*already saved output/twice/x\.safetensors"):
        any_comfy.run(graph)
    assert list(read_all(any_comfy.output / "twice" / "x.safetensors")) == ["a"]


def test_what_another_packs_node_only_shows_is_not_embedded(any_comfy):
    graph = Graph()
    source = graph.load(any_comfy.add("checkpoints/shown.safetensors", {"a": torch.ones(2)}))
    given = {"value": source, "seed": 1, "api_key": "", "folder": "kept", "url": ""}
    graph.add("Save", graph.stock("ProbeService", **given, last_answer="private"), filename="shown/x")
    any_comfy.run(graph)
    assert json.loads(metadata_of(any_comfy.output / "shown" / "x.safetensors")["prompt"])["2"]["inputs"] == given
