import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import models
from support.graphs import Graph
from support.tensors import assert_same, files_under, metadata_of, read_all, sharded, written
from weightloom import core
from weightloom.cli.main import main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def graph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sharded(tmp_path / "models" / "unet" / "a", models.wan(0))
    written(tmp_path / "models" / "checkpoints" / "b.safetensors", models.wan(1))
    graph = Graph()
    a, b = graph.load("diffusion_models\\a\\model.safetensors.index.json"), graph.load("checkpoints/b.safetensors")
    graph.add("Save", graph.add("Merge", state_dict_1=a, state_dict_2=b, weight_2=3))
    return graph


def run(graph, *flags, encoding="utf-8"):
    Path("workflow.json").write_bytes(json.dumps(graph, indent=1).replace("\n", "\r\n").encode(encoding))
    return main(["run", "workflow.json", "--models", "models", "--output", "output", *flags])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_workflow_runs_with_its_defaults_filled_in(graph, encoding, capsys):
    graph.stock("KSampler", model=graph.add("ToModel", ["3", 0]))
    assert run(graph, encoding=encoding) == 0
    a, b, saved = models.wan(0), models.wan(1), Path("output/diffusion_models/weightloom.safetensors")
    assert_same(read_all(saved), {key: (a[key].float() * 0.25 + b[key].float() * 0.75).bfloat16() for key in a})
    assert json.loads(metadata_of(saved)["prompt"])["3"] == graph["3"]
    assert "To Model #5, KSampler #6" in capsys.readouterr().out


def test_set_changes_an_input_by_id_or_type(graph):
    assert run(graph, "--set", "3.weight_1=0", "--set", "Save.filename=./a=b", "--set", "Merge #3.normalize=true") == 0
    assert_same(read_all(Path("output/a=b.safetensors")), models.wan(1))


@pytest.mark.parametrize(
    ("node", "name", "value", "words"),
    [
        ("2", "checkpoint", "checkpoints/bb.safetensors", "Did you mean checkpoints/b.safetensors"),
        ("2", "checkpoint", "checkpoints/../../workflow.json", "outside the model folders"),
        ("2", "checkpoint", "/etc/hostname", "outside the model folders"),
        ("3", "weight_1", "0,5", "`weight_1` is '0,5'"),
        ("3", "weight_1", 11, "from -10 to 10"),
        ("3", "weight_1", None, "`weight_1` is"),
        ("3", "normalize", "maybe", "true or false"),
        ("3", "on_mismatch", "ignore", "stop, keep_first"),
        ("2", "checkpoint", "diffusion_models/b.safetensors", "Did you mean checkpoints/b.safetensors?"),
        ("3", "wieght_1", 1, "Did you mean weight_1"),
        ("3", "state_dict_2", "b.safetensors", "must be a link"),
        ("3", "state_dict_2", ["9", 0], "not there"),
        ("3", "state_dict_2", ["2", 1], "does not fit"),
        ("3", "state_dict_2", ["4", 0], "form a loop"),
        ("4", "filename", "..\\x", "outside the output folder"),
        ("4", "filename", "D:\\x", "outside the output folder"),
        ("4", "filename", "a/nul", "not every system allows"),
        ("4", "filename", "", "names no file"),
    ],
)
def test_a_refusal_is_one_plain_line_and_writes_nothing(graph, node, name, value, words, capsys):
    graph.add("Save", ["1", 0], filename="good")
    graph[node]["inputs"][name] = value
    assert run(graph) == 1
    error = capsys.readouterr().err
    assert words in error and error.count("\n") == 1 and not Path("output").exists()


def test_a_foreign_node_that_a_save_needs_is_named(graph, capsys):
    graph["2"]["class_type"] = "SomeoneElsesLoader"
    assert run(graph) == 1 and "SomeoneElsesLoader #2" in capsys.readouterr().err


def test_a_node_from_a_later_version_asks_for_an_update(graph, capsys):
    graph["3"]["class_type"] = "WeightloomDistil"
    assert run(graph) == 1 and "no WeightloomDistil #3. Update Weightloom" in capsys.readouterr().err


def test_a_graph_beyond_the_limit_is_refused(graph, capsys):
    assert run({str(n): graph["2"] for n in range(5001)}) == 1 and "too many nodes" in capsys.readouterr().err


def test_a_file_directly_in_a_model_folder_takes_no_neighbours_along(graph):
    Path("models/checkpoints/config.json").write_text("{}")
    graph = Graph()
    graph.add("Save", graph.load("checkpoints/b.safetensors"), as_folder=True)
    assert run(graph) == 0 and files_under(Path("output")) == ["diffusion_models/weightloom/b.safetensors"]


def test_inspect_shows_a_files_text_as_text(tmp_path, capsys):
    path = written(tmp_path / "a.safetensors", models.wan() | {"x\x1b[2J": torch.arange(2)}, {"title": "\x1b[31mred"})
    assert main(["inspect", str(path)]) == 0
    shown = capsys.readouterr().out
    assert "\x1b" not in shown and "title = \\x1b[31mred" in shown and "blocks: 4 blocks (0-3)" in shown
    assert f"{sum(tensor.numel() for tensor in models.wan().values()):,}" in shown


def test_wrong_usage_exits_with_2():
    with pytest.raises(SystemExit, match="2"):
        main(["run"])


@pytest.mark.slow
def test_the_demo_runs_from_a_clone_that_was_never_installed(tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT, "demo", "--keep", tmp_path], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    summary = dict(line.split("  ", 1) for line in done.stdout.split("\n\n")[-1].splitlines())
    assert {"Read", "Wrote", "Time", "Peak memory"} <= summary.keys()
    assert 1 < float(summary["Error"].split("%")[0]) < 3
    assert core.load(tmp_path / "output/diffusion_models/demo.safetensors").anatomy.stacks[0].depth == 13
