"""What a long-running server must keep right: its caches, its log and its lists."""

import json
import os

import pytest
import torch

from support.comfy import Failure
from support.graphs import Graph
from support.tensors import read_all, sharded, written
from weightloom import core, host
from weightloom.cli.host import FolderHost
from weightloom.host import catalogue
from weightloom.nodes.load import Load
from weightloom.nodes.profiles import LoadProfile


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "models" / "checkpoints").mkdir(parents=True)
    with host.using(FolderHost(tmp_path / "models", tmp_path / "output")):
        yield tmp_path / "models" / "checkpoints"


def test_a_preview_does_not_hide_a_changed_file_from_a_linked_load(comfy):
    name, graph = comfy.add("checkpoints/watched.safetensors", {"a": torch.zeros(2)}), Graph()
    text = graph.stock("PrimitiveString", value=name)
    source = graph.load(graph.stock("ComfySwitchNode", switch=True, on_true=text, on_false=text))
    graph.add("Save", source, filename="watched/x", if_exists="replace")
    comfy.run(graph)
    assert source[0] in comfy.run(graph).cached

    comfy.add(name, {"a": torch.ones(3)})
    previewed = Graph()
    assert "report" in comfy.call("/weightloom/preview", {"graph": previewed, "node": previewed.load(name)[0]})
    comfy.run(graph)
    assert read_all(comfy.output / "watched" / "x.safetensors")["a"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("method", ["run", "preview"])
def test_another_load_of_a_changed_file_does_not_hide_the_change(folder, method):
    written(folder / "a.safetensors", {"a": torch.zeros(2)})
    before = Load.IS_CHANGED(None)
    Load().run("checkpoints/a.safetensors")
    assert Load.IS_CHANGED(None) == before
    written(folder / "a.safetensors", {"a": torch.zeros(3)})
    getattr(Load(), method)(checkpoint="checkpoints/a.safetensors")
    assert Load.IS_CHANGED(None) != before


@pytest.mark.parametrize(("node", "is_linked"), [(Load, True), (LoadProfile, False)])
def test_a_file_swapped_for_one_of_equal_size_and_time_is_a_change(folder, node, is_linked):
    path, name = written(folder / "a.safetensors", {"a": torch.zeros(2)}), "checkpoints/a.safetensors"
    before, time = node.IS_CHANGED(None if is_linked else name), path.stat().st_mtime_ns
    Load().run(name)
    assert node.IS_CHANGED(None if is_linked else name) == before
    written(folder / "b.safetensors", {"a": torch.ones(2)}).replace(path)
    os.utime(path, ns=(time, time))
    assert node.IS_CHANGED(None if is_linked else name) != before
    assert folder.name not in before  # ComfyUI stores it in pictures


def settle(folder):
    for path in (folder, *folder.rglob("*")):
        if path.is_dir():
            os.utime(path, (1000, 1000))
    return catalogue.model_names()


def test_unchanged_folders_are_not_walked_again(folder, monkeypatch):
    written(folder / "deep" / "a.safetensors", {"a": torch.zeros(2)})
    settle(folder)
    listed = []
    monkeypatch.setattr(os, "walk", lambda path, walk=os.walk: listed.append(path) or walk(path))
    assert Load.INPUT_TYPES()["required"]["checkpoint"][0] == ["checkpoints/deep/a.safetensors"]
    assert listed == []


def test_the_list_follows_new_files_edited_indexes_and_new_folders(folder):
    index = sharded(folder / "deep", {"a": torch.zeros(2)}, count=1, pattern="a.safetensors")
    assert settle(folder) == [f"checkpoints/deep/{index.name}"]
    written(folder / "deep" / "b.safetensors", {"a": torch.zeros(2)})
    assert "checkpoints/deep/b.safetensors" in catalogue.model_names()
    settle(folder)
    index.write_text(json.dumps({"weight_map": {"a": "b.safetensors"}}))
    assert catalogue.model_names() == ["checkpoints/deep/a.safetensors", f"checkpoints/deep/{index.name}"]
    written(host.current().output_folder() / "loras" / "c.safetensors", {"a": torch.zeros(2)})
    assert "loras/c.safetensors" in catalogue.model_names()


def test_a_file_added_within_one_tick_of_the_clock_is_listed(folder):
    time = folder.stat().st_mtime_ns
    assert catalogue.model_names() == []
    written(folder / "a.safetensors", {"a": torch.zeros(2)})
    os.utime(folder, ns=(time, time))
    assert catalogue.model_names() == ["checkpoints/a.safetensors"]


def test_control_characters_do_not_reach_the_log(any_comfy):
    name = any_comfy.add("checkpoints/loud.safetensors", {"key\x1b[2J\nforged": torch.tensor([1e30])})
    graph = Graph()
    graph.add("Save", graph.add("Rename", graph.load(name), find="no\x1b[2Jsuch"), filename="loud/x")
    with pytest.raises(Failure, match=r"no\\x1b\[2Jsuch.*key\\x1b\[2J\\nforged"):
        any_comfy.run(graph)
    assert "\x1b[2J" not in any_comfy.log() and "\nforged" not in any_comfy.log()


def test_a_progress_bars_label_spells_out_control_characters():
    assert Load().placed("1\x1b[2J\r\n\u202e", None, None).label == "Load #1\\x1b[2J\\r\\n\\u202e"


def test_wide_spaces_in_names_stay_as_they_are():
    assert str(core.WeightloomError("猫\u3000犬\t")) == "猫\u3000犬\\t"


@pytest.mark.parametrize("value", ["a.safetensors", 3, True, {}])
def test_a_value_in_place_of_a_wire_is_our_own_error(comfy, value):
    graph = Graph()
    graph.stock("WeightloomInspect", state_dict=value)
    with pytest.raises(Failure, match="`state_dict`, which takes only a wire"):
        comfy.run(graph)
