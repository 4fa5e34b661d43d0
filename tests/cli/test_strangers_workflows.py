"""Whatever a workflow holds, it runs or is refused in our own words."""

import copy
import json
import random
import re
from pathlib import Path

import pytest
import torch

from support.graphs import Graph
from support.tensors import metadata_of, read_all, written
from weightloom.cli.main import main

TENSORS = {f"blocks.{number}.a.weight": torch.full((2, 2), number + 1.0) for number in range(3)}
MODEL, STATE_DICT = "checkpoints/a.safetensors", "WEIGHTLOOM_STATE_DICT"
VALUES = [None, True, 0, -1, 2, 4, 1.5, 10**400, float("nan"), "", "1", "-10", "\x1b[2J\n", "\ud800", "\0"]
VALUES += [[], [[]], ["1", 0], ["1", -1], ["2", 0], ["3", 9], {}, {"a": {}}, "PrimitiveString", "WeightloomSave"]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(Path("models", MODEL), TENSORS)


def run(document, *flags):
    Path("w.json").write_text(json.dumps(document))
    return main(["run", "w.json", "--models", "models", "--output", "output", *flags])


def api_workflow():
    graph = Graph()
    model, keep = graph.load(MODEL), graph.stock("PrimitiveString", value="0,2")
    weights = graph.add("BlockWeights", rules="0 -> 1", default=0.5)
    merged = graph.add("Merge", state_dict_1=model, state_dict_2=model, weight_2=weights, normalize=True, keys="")
    renamed = graph.add("Rename", graph.add("Prune", merged, keep=keep), find="a", replace="b", match="segments")
    graph.add("Save", graph.add("Metadata", renamed, title="t", entries="a = b"), filename="./made", if_exists="number")
    graph["1"]["_meta"] = {"title": "Source"}
    return dict(graph)


def ui_workflow():
    """Load, a reroute, a bypassed Cast, a Prune in a subgraph with `keep` promoted, and Save."""

    def node(node_id, kind, link=None, widgets=(), **more):
        inputs = [{"name": "state_dict", "type": STATE_DICT, "link": link}] if link else []
        return {"id": node_id, "type": kind, "mode": 0, "inputs": inputs, "widgets_values": list(widgets), **more}

    prune, save = node(1, "WeightloomPrune", 1), node(5, "WeightloomSave", 4, title="Out")
    prune["inputs"].append({"name": "keep", "type": "STRING", "widget": {"name": "keep"}, "link": 2})
    save["inputs"].append({"name": "filename", "type": "STRING", "link": 5})
    fields = ("id", "origin_id", "origin_slot", "target_id", "target_slot")
    subgraph = {
        "id": "s",
        "nodes": [prune],
        "inputs": [{"name": "state_dict", "linkIds": [1]}, {"name": "keep", "linkIds": [2]}],
        "links": [
            dict(zip(fields, it, strict=True)) for it in ((1, -10, 0, 1, 0), (2, -10, 1, 1, 1), (3, 1, 0, -20, 0))
        ],
    }
    nodes = [
        node(1, "WeightloomLoad", widgets=[MODEL]),
        node(2, "Reroute", 1),
        node(3, "WeightloomCast", 2, mode=4),
        node(4, "s", 3, ["0,2"], properties={"proxyWidgets": [["-1", "keep"]]}),
        save,
        node(6, "PrimitiveString", widgets=["./made"]),
    ]
    links = [[number, number, 0, number + 1, 0, STATE_DICT] for number in range(1, 5)] + [[5, 6, 0, 5, 1, "STRING"]]
    return {"nodes": nodes, "links": links, "definitions": {"subgraphs": [subgraph]}}


def places(value):
    """Every container with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutants(document, count):
    draw = random.Random(0)
    for _ in range(count):
        mutant = copy.deepcopy(document)
        container, key = draw.choice(list(places(mutant)))
        if draw.random() < 0.1:
            del container[key]
        else:
            container[key] = draw.choice(VALUES)
        yield mutant


def assert_only_plain_text(capsys):
    without_bars = (re.sub(r"\r(?=[^\r\n]*\[\d\d:\d\d)", "", shown) for shown in capsys.readouterr())  # of a slow run
    assert all(line.isprintable() for shown in without_bars for line in shown.split("\n"))


@pytest.mark.parametrize("workflow", [api_workflow, ui_workflow])
@pytest.mark.slow
def test_any_value_in_any_place_of_a_workflow(workflow, capsys):
    assert run(workflow()) == 0
    assert [tensor[0, 0] for tensor in read_all(Path("output/made.safetensors")).values()] == [1, 3]
    assert {run(mutant) for mutant in mutants(workflow(), 300)} == {0, 1}
    assert_only_plain_text(capsys)


def test_any_value_in_any_place_of_a_recipe(capsys):
    assert run(api_workflow()) == 0
    codes = set()
    for mutant in mutants(json.loads(metadata_of("output/made.safetensors")["weightloom"]), 200):
        written(Path("r.safetensors"), TENSORS, {"weightloom": json.dumps(mutant)})
        codes.add(main(["run", "r.safetensors", "--models", "models", "--output", "output", "--dry-run"]))
    assert codes == {0, 1}
    assert_only_plain_text(capsys)


@pytest.mark.parametrize("spelling", [float, str])
def test_whole_numbers_with_a_point_or_as_text(spelling):
    assert run(json.loads(json.dumps(ui_workflow()), parse_int=spelling)) == 0
    assert [tensor[0, 0] for tensor in read_all(Path("output/made.safetensors")).values()] == [1, 3]


@pytest.mark.parametrize("name", [None, 7, 1.5, True])
def test_a_socket_name_that_is_not_text(name, capsys):
    workflow = ui_workflow()
    workflow["nodes"][4]["inputs"][0]["name"] = name
    assert run(workflow) == 1 and "an input of node 5 has a name that is not text" in capsys.readouterr().err


@pytest.mark.parametrize("link", [["1", 0], ["3", 0], ["1", -1]])
def test_a_primitive_that_holds_a_link_to_what_is_no_value(link, capsys):
    graph = api_workflow()
    graph["2"]["inputs"]["value"] = link
    assert run(graph) == 1 and f"PrimitiveString #2: output {link[1]} of" in capsys.readouterr().err


def test_a_primitive_may_pass_on_anothers_value():
    graph = api_workflow() | {"9": {"class_type": "PrimitiveString", "inputs": {"value": "1"}}}
    graph["2"]["inputs"]["value"] = ["9", 0]
    assert run(graph) == 0
    assert [tensor[0, 0] for tensor in read_all(Path("output/made.safetensors")).values()] == [2]


def test_a_node_id_starts_no_line_of_its_own(capsys):
    graph = api_workflow()
    graph["x\nforged"] = graph.pop("8")
    assert run(graph) == 0 and "Save #x\\nforged\n" in capsys.readouterr().out
    graph["x\nforged"]["inputs"]["filename"] = ""
    assert run(graph) == 1 and capsys.readouterr().err.count("\n") == 1


@pytest.mark.slow
def test_reroutes_cannot_multiply_the_work_without_end(capsys):
    nodes = [{"id": number, "type": "Reroute", "inputs": [{"link": number - 1}]} for number in range(1, 4000)]
    nodes += [{"id": 0, "type": "X"}, {"id": 4000, "type": "X", "inputs": [{"name": "a", "link": 3999}] * 500_000}]
    links = [[number, number, 0, number + 1, 0] for number in range(4000)]
    assert run({"nodes": nodes, "links": links}) == 1 and "too many sockets and links" in capsys.readouterr().err


def test_a_path_that_is_the_end_of_another_gets_a_name_of_its_own(capsys):
    at_the_top = Path(Path.cwd().anchor, "a.safetensors")
    assert main(["merge", "--models", f"models/{MODEL}", str(at_the_top), "--output", "out"]) == 1
    assert f"{at_the_top} does not exist" in capsys.readouterr().err
