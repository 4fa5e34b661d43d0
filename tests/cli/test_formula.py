"""Inspect tells a saved model's recipe in a few words."""

import json

import pytest

from support import models
from support.graphs import Graph
from support.tensors import written
from weightloom.cli.main import main
from weightloom.host.recipes.formula import describe_recipe


def formula(build):
    graph = Graph()
    graph.add("Save", build(graph, *(graph.load(name) for name in "abc")))
    used = {link[0] for node in graph.values() for link in node["inputs"].values() if isinstance(link, list)}
    return describe_recipe({name: node for name, node in graph.items() if name in used or name == str(len(graph))})


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (lambda g, a, b, c: g.add("Merge", state_dict_1=a, state_dict_3=b, weight_1=7, weight_3=3), "0.7 A + 0.3 B"),
        (
            lambda g, a, b, c: g.add("Merge", state_dict_1=a, state_dict_2=b, weight_2=-0.5, normalize=False),
            "1 A - 0.5 B",
        ),
        (
            lambda g, a, b, c: g.add("Blend", state_dict_a=a, state_dict_b=b, share_b=0.25, keys="ffn"),
            "0.75 A + 0.25 B, on ffn",
        ),
        (
            lambda g, a, b, c: g.add("Blend", state_dict_a=a, state_dict_b=b, share_b=g.add("BlockWeights")),
            "(1 - by block) A + (by block) B",
        ),
        (lambda g, a, b, c: g.add("AddDifference", state_dict_a=a, state_dict_b=b, state_dict_c=c), "A + 1 (B - C)"),
        (
            lambda g, a, b, c: g.add("Quantize", g.add("BakeLora", a, lora=b, strength=0.8), format="nvfp4"),
            "A + 0.8 LoRA B, then Quantize (nvfp4)",
        ),
    ],
)
def test_a_recipe_in_words(build, text):
    assert formula(build)[:3] == [("Recipe", text), ("A", "a"), ("B", "b")]


def test_a_merge_inside_a_merge_gets_a_letter():
    rows = formula(
        lambda g, a, b, c: g.add("Blend", state_dict_a=g.add("Blend", state_dict_a=a, state_dict_b=b), state_dict_b=c)
    )
    assert rows == [("Recipe", "0.5 C + 0.5 D"), ("A", "a"), ("B", "b"), ("C", "0.5 A + 0.5 B"), ("D", "c")]


def test_inspect_shows_it_and_the_metadata_whole(tmp_path, capsys):
    words = "trigger " * 50 + "last"
    paths = [str(written(tmp_path / f"{n}.safetensors", models.wan(n, depth=1), {"words": words})) for n in (0, 1)]
    assert main(["merge", "--models", *paths, "--ratios", "0.7", "0.3", "--output", str(tmp_path / "x")]) == 0
    capsys.readouterr()
    assert main(["inspect", str(tmp_path / "x.safetensors"), "--all"]) == 0
    shown = capsys.readouterr().out
    assert "0.7 A + 0.3 B" in shown and words in shown


@pytest.mark.parametrize(
    "nodes", [None, [], {"1": 2}, {"1": {"class_type": "WeightloomSave", "inputs": {"state_dict": ["1", 0]}}}]
)
def test_a_damaged_recipe_does_not_stop_inspect(nodes, tmp_path, capsys):
    recipe = json.dumps({"format": 1, "nodes": nodes})
    assert main(["inspect", str(written(tmp_path / "a.safetensors", models.wan(depth=1), {"weightloom": recipe}))]) == 0
    assert "Recipe" not in capsys.readouterr().out


def test_a_missing_model_is_looked_for_in_other_folders_first(tmp_path, capsys):
    for name in ("checkpoints/mine_v2", "diffusion_models/wan/Mine"):
        written(tmp_path / f"{name}.safetensors", models.wan(depth=1))
    graph = Graph()
    graph.add("Inspect", graph.load("checkpoints/mine.safetensors"))
    (tmp_path / "w.json").write_text(json.dumps(graph))
    assert main(["run", str(tmp_path / "w.json"), "--models", str(tmp_path)]) == 1
    assert "Did you mean diffusion_models/wan/Mine.safetensors?" in capsys.readouterr().err
