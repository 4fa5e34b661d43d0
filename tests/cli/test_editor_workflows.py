"""support/record_workflows.py saves the files that are read here."""

import json
from pathlib import Path

import pytest

from support.tensors import refused
from weightloom.graphs.api_format import run_order
from weightloom.graphs.ui_format import to_api_format


@pytest.mark.parametrize(
    "name", ["bypass", "mute", "reroute_native", "reroute_node", "primitive", "linked_widget", "subgraph"]
)
def test_workflows_saved_by_the_real_frontend(name):
    path = Path(__file__).with_name("editor_workflows") / f"{name}.json"
    pair = json.loads(path.read_text())
    ours = to_api_format(pair["workflow"], path)
    assert {key: (it["class_type"], it["inputs"]) for key, it in ours.items()} == {
        key: (it["class_type"], it["inputs"]) for key, it in pair["output"].items()
    }


def node(node_id, kind, values=(), **links):
    inputs = [{"name": name, "type": "*", "link": link} for name, link in links.items()]
    return {"id": node_id, "type": kind, "widgets_values": list(values), "inputs": inputs}


def scope(*nodes, **more):
    """Each link has the number of the node that it comes from."""
    return {"nodes": list(nodes), "links": [[it["id"], it["id"], 0, 0, 0] for it in nodes], **more}


def recorded(name):
    return json.loads((Path(__file__).with_name("editor_workflows") / f"{name}.json").read_text())["workflow"]


def test_values_go_by_position_and_not_by_their_stale_names():
    workflow = recorded("primitive")
    workflow["nodes"][2]["widgets_values"][0] = "edited"
    workflow["nodes"][4]["widgets_values"][0] = "1,3"
    graph = to_api_format(workflow, "w")
    assert (graph["3"]["inputs"]["filename"], graph["2"]["inputs"]["keep"]) == ("edited", "1,3")


@pytest.mark.parametrize("proxies", [None, [["-1", "keep"]], [["1", "stack"], ["-1", "keep"]]])
def test_so_do_those_of_a_subgraphs_instance(proxies):
    prune = node(1, "WeightloomPrune", ["0", "inner"], keep=1)
    prune["inputs"][0]["widget"] = {"name": "keep"}
    inner = {"id": "s", "nodes": [prune], "links": [[1, -10, 0, 1, 0]], "inputs": [{"name": "keep", "linkIds": [1]}]}
    values = ["outer", "1,3"][-len(proxies or [0]) :]
    instance = node(2, "s", values) | {"widgets_values_named": {"keep": "2"}, "properties": {"proxyWidgets": proxies}}
    graph = to_api_format(scope(instance, definitions={"subgraphs": [inner]}), "w")
    assert graph["2:1"]["inputs"] == {"keep": "1,3", "stack": "outer" if len(values) == 2 else "inner"}


def with_sets(root=(), middle=(), inner=()):
    """An Inspect, two subgraphs deep, gets `model`. Each scope has a Load, and Sets of the names given."""

    def sets(names):
        return [node(1, "WeightloomLoad"), *(node(10 + n, "SetNode", [it], value=1) for n, it in enumerate(names))]

    getting = node(2, "GetNode", ["model"]), node(3, "WeightloomInspect", state_dict=2)
    subgraphs = [scope(*sets(middle), node(2, "inner"), id="middle"), scope(*sets(inner), *getting, id="inner")]
    return to_api_format(scope(*sets(root), node(2, "middle"), definitions={"subgraphs": subgraphs}), "w")


@pytest.mark.parametrize(
    ("sets", "source"),
    [
        ({"root": ["model"], "inner": ["other"]}, "1"),
        ({"root": ["other"], "middle": ["model"]}, "2:1"),
        ({"root": ["model"], "inner": ["model"]}, "2:2:1"),
    ],
)
def test_a_get_finds_its_set_beside_it_or_around_it(sets, source):
    graph = with_sets(**sets)
    assert graph["2:2:3"]["inputs"] == {"state_dict": [source, 0]} and len(graph) == 4


@pytest.mark.parametrize(
    ("sets", "words"), [({"root": ["Model"]}, "no Set node"), ({"root": ["model"], "middle": ["model"]}, "several Set")]
)
def test_a_get_with_no_one_set_stops_only_what_it_leads_to(sets, words):
    graph = with_sets(**sets)
    with refused("Get #2:2:2 asks for `model`", words):
        run_order(graph, ["2:2:3"])
    assert run_order(graph, ["1"]) == ["1"]


def test_a_set_passes_its_input_on_and_is_not_seen_from_outside_its_subgraph():
    inner = scope(node(1, "WeightloomLoad"), node(2, "SetNode", ["inside"], value=1), id="s")
    nodes = node(1, "WeightloomLoad"), node(2, "SetNode", ["a"], value=1), node(3, "s"), node(4, "GetNode", ["inside"])
    compare = node(5, "WeightloomCompare", state_dict_a=2, state_dict_b=4)
    graph = to_api_format(scope(*nodes, compare, definitions={"subgraphs": [inner]}), "w")
    assert graph["5"]["inputs"]["state_dict_a"] == ["1", 0]
    with refused("`inside`", "no Set node"):
        run_order(graph, ["5"])
