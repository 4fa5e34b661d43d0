"""No Save takes the place of a file that any part of its run reads or writes."""

import json

import pytest
import torch

from support.graphs import Graph
from support.tensors import files_under, read_all, refused, sharded, written
from weightloom import core, host
from weightloom.cli.command_graph import run_graph
from weightloom.cli.host import FolderHost

A, MINE = "checkpoints/a.safetensors", "diffusion_models/mine.safetensors"


def tensors(value):
    return {"a.weight": torch.full((2, 2), value), "b.weight": torch.full((2, 2), value)}


@pytest.fixture
def out(tmp_path):
    written(tmp_path / "models" / A, tensors(1.0))
    written(tmp_path / "out" / MINE, tensors(2.0))
    with host.using(FolderHost(tmp_path / "models", tmp_path / "out")):
        yield tmp_path / "out"


def replacing(*filenames, **options):
    """A harmless Save comes first: it must not run either."""
    graph = Graph()
    source = graph.load(A)
    for filename in ("harmless", *filenames):
        graph.add("Save", source, filename=filename, if_exists="replace", **options)
    return graph


def assert_stops(graph, out, *words):
    def contents():
        return {name: (out / name).read_bytes() for name in files_under(out) if (out / name).is_file()}

    before = contents()
    for dry_run in (True, False):
        with refused(*words):
            run_graph(graph, dry_run=dry_run)
    assert contents() == before


def test_a_cell_does_not_replace_the_source_of_another(out):
    written(out / "diffusion_models/mine_v2.safetensors", tensors(3.0))
    graph = Graph()
    sweep = graph.add("Sweep", x=f"{MINE}\ndiffusion_models/mine_v2.safetensors")
    graph.add("Save", graph.load(sweep), filename="{model}_v2", if_exists="replace")
    assert_stops(graph, out, "model = mine)", "mine_v2.safetensors, which is read")


@pytest.mark.parametrize("reader", ["Save", "Inspect"])
@pytest.mark.parametrize("by_wire", [False, True])
def test_nor_a_save_that_of_another_branch(out, reader, by_wire):
    graph = replacing("mine")
    graph.add(reader, graph.load(graph.stock("PrimitiveString", value=MINE) if by_wire else MINE))
    assert_stops(graph, out, "Save #3 would replace", "by Load #")


@pytest.mark.parametrize(
    ("filename", "as_folder"), [("vae/set", True), ("vae/set/model-00002-of-00002.safetensors", False)]
)
def test_nor_a_folder_or_a_shard_of_one(out, filename, as_folder):
    sharded(out / "vae/set", tensors(3.0), count=2)
    graph = replacing(filename, as_folder=as_folder)
    graph.add("Inspect", graph.load("vae/set/model.safetensors.index.json"))
    assert_stops(graph, out, "is read by this very graph")


@pytest.mark.usefixtures("links")
@pytest.mark.parametrize(("source", "filename"), [("checkpoints/link.safetensors", "mine"), (MINE, "other/mine")])
def test_nor_one_that_is_reached_by_a_link(out, source, filename):
    (out.parent / "models/checkpoints/link.safetensors").symlink_to(out / MINE)
    (out / "other").symlink_to(out / "diffusion_models")
    graph = replacing(filename)
    graph.add("Inspect", graph.load(source))
    assert_stops(graph, out, "is read by this very graph")


@pytest.mark.parametrize(
    "inputs",
    [
        lambda out: {"unet_name": "mine.safetensors"},
        lambda out: {"rows": [{"on": True, "file": "mine.safetensors"}]},
        lambda out: {"path": str(out / MINE)},
    ],
)
def test_nor_one_that_another_packs_loader_names(out, inputs):
    graph = replacing("mine")
    graph.stock("TheirLoader", **inputs(out))
    assert_stops(graph, out, "by TheirLoader #4")


@pytest.mark.parametrize(("kind", "name"), [("WeightloomLoad", "checkpoint"), ("UNETLoader", "unet_name")])
def test_nor_any_while_a_loaders_name_is_yet_to_be_worked_out(out, kind, name):
    graph = replacing("mine")
    sweep = graph.add("Sweep", x=graph.stock("StringReplace", string="diffusion_models/X", find="X", replace="mine"))
    graph.stock(kind, **{name: sweep})
    host.session().last_runs.remember(graph, sweep[0], (A, ""))  # the next run may give another
    assert_stops(graph, out, "#6 may have yet to read", "Type the name")


def test_a_name_that_a_sweep_had_to_number_replaces_nothing(out):
    for folder in "xy":
        written(out.parent / f"models/vae/{folder}/same.safetensors", tensors(1.0))
    named, unrelated = (written(out / f"{name}.safetensors", tensors(3.0)) for name in ("same", "same_2"))
    graph = Graph()
    sweep = graph.add("Sweep", x="vae/x/same.safetensors\nvae/y/same.safetensors")
    save = graph.add("Save", graph.load(sweep), filename="./{model}", if_exists="replace")
    assert run_graph(graph)[save[0]][1] == ["same.safetensors", "same_2_2.safetensors"]
    assert [read_all(it)["a.weight"][0, 0] for it in (named, unrelated)] == [1, 3]


def test_nor_a_profile(out):
    path = core.save(core.StateDict.from_tensors(tensors(0.0)), out / "weightloom_profiles/p").path
    graph = replacing("weightloom_profiles/p")
    graph.add("LoadProfile", file=f"weightloom_profiles/{path.name}")
    assert_stops(graph, out, "by LoadProfile #4")


def test_a_namesake_in_another_kind_of_folder_and_its_own_name_are_no_sources(out):
    written(out.parent / "models/loras/mine.safetensors", tensors(3.0))
    graph = replacing()
    graph.add("Save", ["1", 0], filename=graph.stock("PrimitiveString", value=MINE), if_exists="replace")
    graph.stock("LoraLoader", lora_name="mine.safetensors")
    run_graph(graph)
    assert read_all(out / MINE)["a.weight"][0, 0] == 1


@pytest.mark.parametrize("other", ["x", "diffusion_models\\x.safetensors", "diffusion_models/X"])
def test_two_saves_do_not_share_a_target(out, other):
    assert_stops(replacing("x", other), out, "Save #3", "Save #4", "would both write")


def test_nor_does_one_save_into_a_folder_that_another_replaces(out):
    graph = replacing("./set", as_folder=True)
    graph.add("Save", ["1", 0], filename="set/x")
    assert_stops(graph, out, "would both write")


def test_a_numbered_save_leaves_the_name_to_one_that_replaces(out):
    graph = Graph()
    graph.add("Save", graph.load(MINE), filename="./x")
    graph.add("Save", graph.load(A), filename="./x", if_exists="replace")
    run_graph(graph)
    assert [read_all(out / f"{name}.safetensors")["a.weight"][0, 0] for name in ("x", "x_2")] == [1, 2]


def test_a_sweep_that_fails_halfway_names_what_it_wrote(out, monkeypatch):
    written(out / "v_1.safetensors", tensors(3.0))
    graph = Graph()
    titled = graph.add("Metadata", graph.load(A), title=graph.add("Sweep", x="1, 2, 3"))
    graph.add("Save", titled, filename="./v", if_exists="replace")

    def fsync(descriptor):  # there is room for two files
        if len(list(out.rglob("*.partial"))) + len(list(out.glob("v_2.*"))) > 1:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fsync)
    with pytest.raises(core.WeightloomError) as error:
        run_graph(json.loads(json.dumps(graph)))
    text = str(error.value)
    assert f"already replaced {out / 'v_1.safetensors'}." in text and f"saved {out / 'v_2.safetensors'}." in text
    assert "With title = 3" in text and "Nothing was" not in text and not (out / "v_3.safetensors").exists()
