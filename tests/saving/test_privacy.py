"""A saved file holds what leads to its Save, and nothing private. All that must stay out has PRIVATE in it."""

import json
from pathlib import Path

import pytest
import torch

from support import models
from support.graphs import Graph
from support.tensors import assert_same, metadata_of, read_all, refused, written
from weightloom import core, host, nodes
from weightloom.cli.command_graph import run_graph
from weightloom.cli.host import FolderHost
from weightloom.graphs.files import apply_settings, read_workflow
from weightloom.graphs.ui_format import to_api_format
from weightloom.host.recipes.cleaning import Cleaner
from weightloom.host.recipes.secrets import is_secret

MODEL = "checkpoints/a.safetensors"


@pytest.fixture(autouse=True)
def out(tmp_path):
    written(tmp_path / "models" / MODEL, models.wan(depth=1))
    with host.using(FolderHost(tmp_path / "models", tmp_path / "out")):
        yield tmp_path / "out"


def saved(graph, out, canvas=None, **options):
    """Runs only the graph's last node, a Save, so other packs' nodes may lead to it. Gives its report and metadata."""
    model = core.StateDict.from_tensors({"a": torch.ones(1)})
    save = nodes.Save().placed(list(graph)[-1], graph, {"workflow": canvas})
    report, _ = save.call("run", {"state_dict": model, "filename": "./x", **options})
    (path,) = out.iterdir()
    assert b"PRIVATE" not in path.read_bytes() and "PRIVATE" not in path.name
    return str(report), {name: json.loads(it) for name, it in metadata_of(path).items() if name != "format"}


def test_the_names_of_secrets():
    secrets = (
        "api_key apiKey APIKEY x-api-key key openai_key token hf_token HF_TOKEN_2 accessToken token_value password"
    )
    secrets += " db_pass passwd client_secret aws_secret_access_key Authorization auth credentials model.api_key cookie"
    others = "keys max_tokens tokenizer token_normalization eos_token max_token tokens keyframe monkey author passes"
    others += " first_pass sort_key key_frames keep bypass"
    assert [it for it in secrets.split() if not is_secret(it)] == [it for it in others.split() if is_secret(it)] == []


def test_none_of_our_own_inputs_is_taken_for_one():
    assert not [name for node in nodes.NODES for name in node.INPUTS if is_secret(name)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://jo:PRIV@TE@a.b/c?page=2&api_key=PRIVATE&sig=PRIVATE", "https://a.b/c"),
        ("see postgres://jo:PRI/VATE@db:5432/x", "see postgres://db:5432/x"),
        ("https://PRIVATE@a.b/c#access_token=PRIVATE", "https://a.b/c"),
        ("jo:PRIVATE@proxy.b:80", "proxy.b:80"),
        ("https://a.b/api/webhooks/1/PRIVATE", "https://a.b/api/webhooks/"),
        (
            '{"a": [{"token": "PRIVATE", "n": 1}], "f": "D:\\\\a b\\\\x.png"}',
            '{"a": [{"token": "", "n": 1}], "f": "x.png"}',
        ),
        (json.dumps({"a": json.dumps({"password": 12345})}), json.dumps({"a": json.dumps({"password": 0})})),
        ('[{"name": "X-Api-Key", "value": "PRIVATE"}]', '[{"name": "X-Api-Key", "value": ""}]'),
        ("send {'api_key': 'PRIVATE one', 'n': 1}", "send {'api_key': '', 'n': 1}"),
        ("Authorization: Bearer PRIVATE\nTOKEN=PRIVATE\nsize = 2", "Authorization: \nTOKEN=\nsize = 2"),
        ("run --api-key PRIVATE --n 2\npassword: PRIVATE and more", "run --api-key  --n 2\npassword: "),
        ("https://a.b/?to=ftp://jo:PRIVATE@c.d/&file=C:/PRIVATE/x", "https://a.b/"),
        ("get a.b/x?rlkey=PRIVATE&dl=1 now", "get a.b/x now"),
        ("a.b?token=PRIVATE", "a.b?token="),
        ("https://a.b/?u=https%3A%2F%2Fh%2F%3Ftoken%3DPRIVATE", "https://a.b/"),
        ("https://a.b/to/https%3A%2F%2Fjo%3APRIVATE%40h", "https://a.b/to/https"),
        ("https://a.b/to/https://jo:PRIVATE@c.d", "https://a.b/to/https"),
        ("https://jo:pa@ss/PRIVATE@a.b/x or jo:pa@ss/PRIVATE@a.b", "https://a.b/x or a.b"),
        ("https://jo:p#PRIVATE@a.b/x https://jo:x@a.b/?pw=p@PRIVATE", "https:// https://"),
        (r"\Users\PRIVATE\x.png, \my pictures\PRIVATE\y.png", "x.png, y.png"),
        ("hf_wan2_14b_mergedwitheverything.safetensors", "hf_wan2_14b_mergedwitheverything.safetensors"),
        ("use hf_PRIVATEPRIVATEPRIVATE1 here", "use  here"),
        *(
            (it, it)
            for it in (
                "(secret:1.2), low key: dark",
                "https://a.b:80/@jo",
                r"^\w+\.(\d+)\.(?P=a)",
                '{ "max_tokens":5 }',
            )
        ),
    ],
)
def test_secrets_within_text(text, expected):
    assert Cleaner().cleaned(text) == expected


def test_a_secret_that_comes_by_wire_goes_wherever_else_it_stands(out):
    graph = Graph()
    key = graph.stock("PrimitiveString", value="PRIVATE-key")
    joined = graph.stock("StringConcatenate", string_a=graph.stock("Text", text="PRIVATE"), string_b="", delimiter="")
    theirs = graph.stock("Theirs", api_key=key, password=joined, other=key, note="it is PRIVATE-key", max_tokens=5)
    graph.stock("Downstream", text="PRIVATE", model=["6", 0])
    graph.add("Save", theirs)
    report, metadata = saved(graph, out)
    assert list(metadata["prompt"]) == ["1", "4", "6"] and metadata["weightloom"]["nodes"] == metadata["prompt"]
    expected = {"api_key": "", "password": "", "other": key, "note": "it is ", "max_tokens": 5}
    assert metadata["prompt"]["4"]["inputs"] == expected
    assert "3 nodes up to this Save" in report and "`api_key` of Theirs #4" in report


@pytest.mark.parametrize(("name", "value"), [("token", "PRIVATE"), ("folder", "D:/PRIVATE one/x"), (None, "PRIVATE")])
def test_a_sweep_gives_nothing_away_in_the_name_or_by_an_axis_that_goes_elsewhere(out, name, value):
    graph = Graph()
    sweep = graph.add("Sweep", x="0.5", y=value)
    theirs = graph.stock("Theirs", share=sweep, **({name: [sweep[0], 1]} if name else {}))
    graph.stock("CLIPTextEncode", text=[sweep[0], 1])
    graph.add("Save", theirs)
    drawn = {"id": 2, "type": "Theirs", "widgets_values": [0.1, "PRIVATE"][: 1 + bool(name)]}
    assert "workflow" in saved(graph, out, {"nodes": [drawn]})[1]


@pytest.mark.parametrize(
    ("first", "glue", "second"),
    [("https://a.b/x?token=", "", "PRIVATE"), ("C:\\Users", "\\", "PRIVATE\\out"), ("password", ": ", "PRIVATE")],
)
def test_a_secret_or_a_path_that_is_joined_from_pieces(out, first, glue, second):
    graph = Graph()
    piece = graph.stock("PrimitiveString", value=second)
    joined = graph.stock("StringConcatenate", string_a=first, string_b=piece, delimiter=glue)
    harmless = graph.stock("StringConcatenate", string_a="a loom", string_b="see /tmp/a/b.png", delimiter=", ")
    graph.add("Save", graph.stock("Theirs", where=joined, prompt=harmless))
    assert saved(graph, out)[1]["prompt"]["3"]["inputs"]["string_a"] == "a loom"


def replay(path, *settings):
    workflow = read_workflow(path)
    apply_settings(workflow.graph, settings)
    run_graph(workflow.graph)
    again = path.with_stem(f"{path.stem}_2")
    assert_same(read_all(again), read_all(path))
    return metadata_of(again)


def test_titles_and_labels_take_nothing_from_our_nodes(out, capsys):
    graph = Graph()
    weight, keys = graph.stock("PrimitiveFloat", value=0.3), graph.stock("PrimitiveString", value="blocks.0.*")
    merged = graph.add("Merge", state_dict_1=graph.load(MODEL), weight_1=weight, keys=keys, normalize=False)
    notes = {"description": r"Trigger token: ohwx, from D:\a\b", "entries": "token = ohwx\nw = https://a.b/c?v=2"}
    graph.add("Save", graph.add("Metadata", merged, **notes), filename="./x")
    drawn = []
    for node_id, node in graph.items():
        node["_meta"] = {"title": "Secret Sauce v2"}
        sockets = [{"name": name, "label": "SECRET"} for name in node["inputs"]]
        drawn.append({"id": int(node_id), "type": node["class_type"], "inputs": sockets})
    run_graph(graph, {"nodes": drawn})
    assert "Kept private" not in capsys.readouterr().out
    assert json.loads(replay(out / "x.safetensors")["prompt"])["5"]["inputs"] == graph["5"]["inputs"]


def test_a_titled_text_for_another_pack_goes_and_so_does_a_note_that_the_file_lacks(out):
    graph = Graph()
    text, number = graph.stock("PrimitiveString", value="PRIVATE"), graph.stock("PrimitiveFloat", value=0.3)
    graph["1"]["_meta"] = graph["2"]["_meta"] = {"title": "Key"}
    theirs = graph.stock("Theirs", login=text, strength=number)
    graph.add("Save", graph.add("Metadata", theirs, description="api_key=PRIVATE"))
    assert saved(graph, out)[1]["prompt"]["2"]["inputs"] == {"value": 0.3}


def test_a_replay_stops_for_a_secret_that_our_nodes_need(out):
    graph = Graph()
    keys = graph.stock("PrimitiveString", value="blocks.0.*")
    graph.stock("Theirs", api_key=keys)
    graph.add("Save", graph.add("Cast", graph.load(MODEL), dtype="fp16", keys=keys), filename="./x")
    run_graph(graph)
    with refused("`value` of PrimitiveString #1 was kept private", "--set 1.value="):
        replay(out / "x.safetensors")
    with refused("was kept private"):  # as in ComfyUI, which calls the node alone
        saved(read_workflow(out / "x.safetensors").graph, out)
    replay(out / "x.safetensors", "1.value=blocks.0.*")


def test_only_layout_is_taken_from_the_canvas(out):
    widget = {"name": "text", "type": "STRING", "widget": {"name": "text"}, "link": 1, "label": "PRIVATE"}
    promoted = {"name": "login", "type": "STRING", "widget": {"name": "login"}, "link": 2}
    theirs = {"id": 2, "type": "Theirs", "pos": [5, 6], "size": [70, 80], "inputs": [widget, promoted]}
    theirs["widgets_values"] = [7, "randomize", "PRIVATE stale", "PRIVATE", "PRIVATE", "kept", "PRIVATE result"]
    theirs["properties"] = {"cnr_id": "their-pack", "last_result": "PRIVATE"}
    note = {"id": 9, "type": "Note", "widgets_values": ["PRIVATE"]}
    used = {"id": "s", "name": "PRIVATE", "nodes": [theirs, note], "inputs": [{"name": "password", "linkIds": [2]}]}
    canvas = {
        "nodes": [note, {"id": 4, "type": "s", "widgets_values": ["PRIVATE"]}, {"id": 1, "type": "PrimitiveString"}],
        "definitions": {"subgraphs": [used, {"id": "unused", "nodes": [note]}]},
        "groups": [{"title": "PRIVATE"}],
        "extra": {"theirs": "PRIVATE"},
    }
    inputs = {"seed": 7, "text": ["1", 0], "api_key": "PRIVATE", "login": "PRIVATE", "style": "kept"}
    graph = {
        "1": {"class_type": "PrimitiveString", "inputs": {"value": "a loom"}, "stash": "PRIVATE"},
        "4:2": {"class_type": "Theirs", "inputs": inputs, "_meta": {"stash": "PRIVATE"}},
        "5": {"class_type": "WeightloomSave", "inputs": {"state_dict": ["4:2", 0]}},
    }
    drawn = {it["type"]: it for it in saved(graph, out, canvas)[1]["workflow"]["nodes"]}
    assert drawn["Theirs"]["widgets_values"] == [7, "fixed", "", "", "", "kept"]
    assert (drawn["Theirs"]["size"], drawn["Theirs"]["properties"]) == ([70, 80], {"cnr_id": "their-pack"})
    assert drawn["PrimitiveString"]["pos"][0] < drawn["Theirs"]["pos"][0] < drawn["WeightloomSave"]["pos"][0]


@pytest.mark.parametrize("name", ["bypass", "reroute_node", "primitive", "linked_widget", "subgraph"])
def test_the_drawing_of_a_real_canvas_is_the_graph_that_ran(out, name):
    pair = json.loads((Path(__file__).parents[1] / "cli" / "editor_workflows" / f"{name}.json").read_text())
    graph = {key: it for key, it in pair["output"].items() if key not in "34"} | {"3": pair["output"]["3"]}
    again = to_api_format(saved(graph, out, pair["workflow"])[1]["workflow"], name)
    ran = json.loads(json.dumps(graph).replace('"5:2"', '"4"'))  # out of its subgraph, it gets the next free number
    assert {key: it["inputs"] for key, it in again.items()} == {key: it["inputs"] for key, it in ran.items()}


@pytest.mark.parametrize("source", ["old.safetensors", "old.gguf", "old"])
@pytest.mark.parametrize("options", [{}, {"format": "gguf"}, {"format": "pytorch"}, {"shard_size": "1MB"}])
def test_the_workflow_of_a_source_is_not_carried_on(out, source, options):
    old = dict.fromkeys(("prompt", "workflow", "weightloom"), '{"note": "PRIVATE"}')
    model, folder = core.load(out.parent / "models" / MODEL), out.parent / "models"
    path = core.save(model, folder / "checkpoints" / source, "" if "." in source else "1MB", embedded=old).path
    graph = Graph()
    name = next(path.glob("*.json"), path).relative_to(folder).as_posix()
    graph.add("Save", graph.load(name), embed_workflow=False, **options)
    run_graph(graph)
    assert not [it for it in out.rglob("*") if it.is_file() and b"PRIVATE" in it.read_bytes()]
