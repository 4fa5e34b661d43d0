"""A recipe on another disk, where its models have other names, other metadata or other contents."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from support import models
from support.graphs import Graph
from support.loras import wan_lora
from support.tensors import assert_same, lazy, metadata_of, read_all, sharded, written
from weightloom import core
from weightloom.cli.main import main

A, B, LORA = "checkpoints/a.safetensors", "checkpoints/b/model.safetensors.index.json", "loras/ink.safetensors"


@pytest.fixture(autouse=True)
def made(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    written(Path("models", A), models.wan(0, depth=1))
    sharded(Path("models", B).parent, models.wan(1, depth=1))
    for seed, name in enumerate((LORA, "loras/first.safetensors")):
        written(Path("models", name), wan_lora(models.wan(depth=1), 100 * seed))
    graph = Graph()
    mixed = graph.add("Blend", state_dict_a=graph.load(A), state_dict_b=graph.load(B), share_b=0.3)
    baked = graph.add("BakeLora", mixed, lora=graph.load("loras/first.safetensors"), more_loras="<lora:ink:0.5>")
    graph.add("Save", baked, filename="./made")
    Path("w.json").write_text(json.dumps(graph))
    assert run("w.json") == 0
    capsys.readouterr()


def run(path="output/made.safetensors", *settings):
    return main(["run", path, "--models", "models", "--output", "output", *(f"--set={it}" for it in settings)])


def is_made_again():
    assert_same(read_all(Path("output/made_2.safetensors")), read_all(Path("output/made.safetensors")))
    return True


def as_first_release():
    path = Path("output/made.safetensors")
    recipe = json.loads(metadata_of(path)["weightloom"])
    del recipe["models"]
    recipe["nodes"]["5"]["inputs"]["more_loras"] = f"{LORA} = 0.5"
    written(path, {key: it.clone() for key, it in read_all(path).items()}, {"weightloom": json.dumps(recipe)})


@pytest.mark.parametrize("is_old", [False, True])
def test_renamed_and_moved_models_are_found_among_their_likes(is_old, capsys):
    if is_old:
        as_first_release()
    written(Path("models/diffusion_models/0 decoy.safetensors"), models.wan(7, depth=1))
    sharded(Path("models/diffusion_models/0 decoy"), models.wan(8, depth=1))
    Path("models", A).rename("models/diffusion_models/模型 (1).safetensors")
    Path("models", B).parent.rename("models/diffusion_models/moved")
    Path("models", LORA).rename("models/loras/ink v2.safetensors")
    assert run() == 0 and is_made_again()
    said = capsys.readouterr().err
    assert said.count("is used") == 3 and "differs" not in said and "decoy" not in said


def test_two_models_that_swapped_their_names_are_told_apart():
    ink, first = (Path("models/loras", f"{it}.safetensors") for it in ("ink", "first"))
    ink.rename("spare"), first.rename(ink), Path("spare").rename(first)
    assert run() == 0 and is_made_again()


def test_all_missing_models_are_listed_at_once(capsys):
    shutil.rmtree("models/checkpoints")
    Path("models", LORA).unlink()
    assert run() == 1
    said = capsys.readouterr().err
    assert "3 models are not" in said and all(it in said for it in (A, B, "ink (node 5)"))


def test_other_metadata_is_no_alarm_and_one_other_value_is(capsys):
    tensors = models.wan(0, depth=1)
    written(Path("models", A), tensors, {"notes": "x" * 1001})
    assert run() == 0 and is_made_again() and "note" not in capsys.readouterr().err
    tensors["blocks.0.ffn.0.weight"][3, 5] += 1
    written(Path("models", A), tensors)
    assert run() == 0 and f"{A} differs from the file" in capsys.readouterr().err


def test_one_other_layer_of_a_large_model_is_noticed(capsys):
    tensors = {f"blocks.{n}.mix.weight": torch.randn(256, 256) for n in range(50)}
    written(Path("models", A), tensors)
    assert main(["convert", "--input", f"models/{A}", "--convert", "large.safetensors"]) == 0
    written(Path("models", A), tensors | {"blocks.13.mix.weight": torch.randn(256, 256)})
    assert run("large.safetensors") == 0 and "differs" in capsys.readouterr().err


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("seed", [0, 5])
def test_a_file_that_is_set_in_its_place_is_warned_of_unless_it_is_the_same(is_old, seed, capsys):
    if is_old:
        as_first_release()
    written(Path("models/checkpoints/mine.safetensors"), models.wan(seed, depth=1))
    assert run("output/made.safetensors", "1.checkpoint=checkpoints/mine.safetensors") == 0
    assert (f"mine.safetensors differs from {A}" in capsys.readouterr().err) == bool(seed)


def test_inspect_shows_the_parents_and_their_own_recipes(capsys):
    Path("output/made.safetensors").rename("models/checkpoints/made.safetensors")
    assert main(["merge", "--models", "models/checkpoints/made.safetensors", f"models/{A}", "--output", "child"]) == 0
    Path("models/checkpoints/made.safetensors").rename("models/checkpoints/renamed.safetensors")
    Path("models", LORA).unlink()
    capsys.readouterr()
    assert main(["inspect", "child.safetensors", "--models", "models"]) == 0
    shown = capsys.readouterr().out
    assert "made.safetensors, which you have as checkpoints/renamed.safetensors. Its recipe: " in shown
    assert "0.7 A + 0.3 B" in shown and "+ 0.5 LoRA" in shown and "ink, which is not in your model folders" in shown
    assert B not in str(metadata_of("child.safetensors"))


def test_inspect_fits_a_screen_unless_asked_for_all(capsys):
    tensors = models.prefixed("model.diffusion_model.", models.sdxl())
    written(Path("xl.safetensors"), tensors, {f"ss_{n}": "word " * 100 for n in range(80)})
    assert main(["inspect", "xl.safetensors"]) == 0
    assert len(capsys.readouterr().out.splitlines()) <= 24
    assert main(["inspect", "xl.safetensors", "--all"]) == 0
    shown = capsys.readouterr().out
    assert all(key in shown for key in tensors) and "ss_79" in shown


def baked_with(more_loras):
    graph = Graph()
    baked = graph.add("BakeLora", graph.load(A), lora=graph.load(LORA), strength=0.25, more_loras=more_loras)
    graph.add("Save", baked, filename="./stack")
    Path("w.json").write_text(json.dumps(graph))
    return run("w.json")


@pytest.mark.parametrize(
    "text",
    [
        "loras/first.safetensors = 0.8\nink.safetensors",
        "\ufeff# mine\r\n  FIRST: 0,8,\r\n\r\nloras\\ink.safetensors = 1\r\n",
        "a cat, <lora:first:0.8> on a mat <lora:ink>",
    ],
)
def test_a_list_of_loras_is_a_chain_of_bakes(text, capsys):
    ink, first = (core.load(f"models/loras/{it}.safetensors") for it in ("ink", "first"))
    wanted = lazy(models.wan(0, depth=1))
    for lora, strength in ((ink, 0.25), (first, 0.8), (ink, 1.0)):
        wanted = core.bake_lora(wanted, lora, strength)
    assert baked_with(text) == 0 and f"{LORA} is there twice" in capsys.readouterr().out
    assert_same(read_all(Path("output/stack.safetensors")), core.to_tensors(wanted))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("frist = 1", "Did you mean first"),
        ("first = much", "strength `much`"),
        ("../checkpoints/a", "no such LoRA"),
        ("first = 0.5, ink = 1", "a line of its own"),
        ("<lora:first:0.5> ink = 1", "a line of its own"),
    ],
)
def test_a_bad_list_of_loras_says_why(text, words, capsys):
    assert baked_with(text) == 1 and words in capsys.readouterr().err
