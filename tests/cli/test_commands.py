import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import models
from support.comfy import PACK
from support.graphs import Graph
from support.tensors import (
    assert_same,
    files_under,
    lazy,
    metadata_of,
    read_all,
    real_values,
    relative_error,
    sharded,
    written,
)
from weightloom import __version__, core
from weightloom.cli.main import main


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def weightloom(line):
    return main(line.split())


@pytest.mark.parametrize(
    ("flags", "ratios", "dtype"),
    [("", (0.5, 0.5), torch.float32), ("--ratios 1 0.5 --saving_precision bf16", (1, 0.5), torch.bfloat16)],
)
def test_merge(flags, ratios, dtype, capsys):
    a, b = models.checkpoint(0) | {"model.diffusion_model.only_a": torch.ones(1)}, models.checkpoint(1)
    written(Path("one/m.safetensors"), a), written(Path("two/m.safetensors"), b)
    line = "merge --models one/m.safetensors two/m.safetensors --output out --unet_only --show_skipped"
    assert weightloom(f"{line} --precision fp16 --device cuda {flags}") == 0
    expected = {
        key: it.to(dtype) if it.is_floating_point() and key != "alphas_cumprod" else it for key, it in a.items()
    }
    for key in (key for key in b if key.startswith("model.")):
        expected[key] = (a[key].float() * ratios[0] + b[key].float() * ratios[1]).to(dtype)
    assert_same(read_all(Path("out.safetensors")), expected)
    shown = capsys.readouterr()
    assert (
        "--precision changes nothing" in shown.err
        and "--device changes nothing" in shown.err
        and "Skipped in" in shown.out
    )
    assert str(Path.cwd()) not in json.dumps(metadata_of("out.safetensors"))
    assert weightloom("merge --models one two --ratios 1 --output other") == 1


def test_convert(capsys, monkeypatch):
    sharded(Path("in"), models.wan(), index=None)
    assert weightloom("convert --input in --convert a.b --dtype float16 --key_target ffn.0 --weights_only False") == 0
    assert_same(
        read_all(Path("a.b.safetensors")), {key: it.half() for key, it in models.wan().items() if "ffn.0" in key}
    )
    notes = capsys.readouterr().err
    assert "no code in a file is ever run" in notes and "a.b becomes a.b.safetensors" in notes

    again = "convert --input in --convert a.b.safetensors --dtype fp8_e4m3fn_scaled"
    assert weightloom(again) == 1 and "--force" in capsys.readouterr().err
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    for answer, status in (("", 1), ("y", 0)):
        monkeypatch.setattr("builtins.input", lambda question, answer=answer: answer)
        assert weightloom(again) == status
    assert_same(read_all(Path("a.b.safetensors")), core.to_tensors(core.quantize(lazy(models.wan()))))
    assert weightloom("convert --input in --convert a.b --force") == weightloom("convert --input in --inspect") == 0
    assert_same(read_all(Path("a.b.safetensors")), models.wan())


def test_convert_joins_a_folder_only_when_told_to(capsys):
    written(Path("in/a.safetensors"), models.vae()), written(Path("in/b.safetensors"), models.t5())
    assert weightloom("convert --input in --convert out") == 1 and "2 separate models" in capsys.readouterr().err
    assert weightloom("convert --input in --convert in/ --join") == 1 and "is a folder" in capsys.readouterr().err
    assert weightloom("convert --input in --convert out --join") == 0
    assert_same(read_all(Path("out.safetensors")), models.vae() | models.t5())


def test_shard_and_prune():
    sharded(Path("in"), models.t5(), 2, "pytorch_model-{:05}-of-{:05}.bin", "pytorch_model.bin.index.json")
    Path("in/config.json").write_text('{"num_layers": 3}')
    Path("each").mkdir()
    assert weightloom("shard in each") == weightloom("shard in one --size 5GB --format safetensors") == 0
    assert len(list(Path("each").glob("pytorch_model-*.bin"))) == len(models.t5())
    assert files_under(Path("one")) == ["config.json", "model.safetensors"]
    assert_same(core.load("each"), models.t5())
    assert weightloom("prune one less --keep 0,2") == 0
    assert json.loads(Path("less/config.json").read_text()) == {"num_layers": 2}


def test_a_dry_run_gives_the_size_and_memory_and_writes_nothing(capsys):
    written(Path("a.safetensors"), models.wan())
    assert weightloom("convert --input a.safetensors --convert out/b --dtype fp8_scaled --dry-run") == 0
    shown = capsys.readouterr().out
    assert "Would save" in shown and "Memory" in shown and not Path("out").exists()
    assert f"{core.save(core.quantize(lazy(models.wan())), 'real').nbytes / 1e6:.2f} MB" in shown.split("Would save")[1]


@pytest.mark.parametrize("full_hash", [False, True])
def test_a_saved_file_makes_itself_again_and_says_if_a_source_differs(full_hash, capsys):
    for seed in (0, 1):
        sharded(Path(f"models/checkpoints/{seed}"), models.wan(seed))
    graph = Graph()
    a, b = (graph.load(f"checkpoints\\{seed}\\model.safetensors.index.json") for seed in (0, 1))
    merged = graph.add("MergeDeltas", base=a, state_dict_1=b, weight_1=1 / 3, method="dare", mask_seed=7)
    graph.add("Save", merged, filename="./made", if_exists="replace", full_hash=full_hash)
    Path("w.json").write_text(json.dumps(graph))
    assert weightloom("run w.json") == weightloom("run output/made.safetensors") == 0
    assert_same(read_all(Path("output/made_2.safetensors")), read_all(Path("output/made.safetensors")))
    assert "differs" not in capsys.readouterr().err

    metadata = metadata_of("output/made.safetensors")
    recipe = json.loads(metadata["weightloom"])
    assert (recipe["format"], recipe["version"], list(recipe["nodes"])) == (1, __version__, ["1", "2", "3", "4"])
    assert len(recipe["sources"]) == 6 and all(("sha256" in it) == full_hash for it in recipe["sources"].values())
    assert json.loads(metadata["prompt"]) == recipe["nodes"]

    sharded(Path("models/checkpoints/1"), models.wan(2))
    assert weightloom("run output/made.safetensors") == 0
    assert "checkpoints\\1\\model.safetensors.index.json differs" in capsys.readouterr().err


def test_a_file_with_no_recipe_or_a_newer_one(capsys):
    for metadata, words in ((None, "no Weightloom recipe"), ({"weightloom": '{"format": 2}'}, "Update Weightloom")):
        written(Path("a.safetensors"), models.vae(), metadata)
        assert weightloom("run a.safetensors") == 1 and words in capsys.readouterr().err


@pytest.mark.parametrize(
    "workflow",
    [
        {"nodes": [1]},
        {
            "nodes": [
                {"id": 1, "type": "Reroute", "inputs": [{"link": 1}]},
                {"id": 2, "type": "X", "inputs": [{"name": "a", "link": 1}]},
            ],
            "links": [[1, 1, 0, 1, 0]],
        },
        {
            "nodes": [{"id": 1, "type": "s"}],
            "definitions": {"subgraphs": [{"id": "s", "nodes": [{"id": n, "type": "s"} for n in range(9)]}]},
        },
    ],
)
def test_a_damaged_or_endless_workflow_is_refused(workflow, capsys):
    Path("w.json").write_text(json.dumps(workflow))
    assert weightloom("run w.json") == 1 and "w.json" in capsys.readouterr().err


@pytest.mark.slow  # and pip downloads setuptools
def test_installed_outside_the_checkout_the_demo_runs(tmp_path):
    def python(*arguments, **options):
        return subprocess.run(
            [sys.executable, *map(str, arguments)], check=True, capture_output=True, text=True, **options
        ).stdout

    if not (PACK / ".git").exists():
        pytest.skip("this is no git checkout")
    python("-m", "pip", "install", "--no-deps", "--target", "site", f"git+{PACK.resolve().as_uri()}")  # via a wheel
    script = "import sys; sys.path.insert(0, 'site'); from weightloom.cli import main; print(main.__file__)"
    script += "; sys.exit(main.main(['demo']))"
    shown = python("-I", "-c", script)
    assert shown.startswith(("site", str(tmp_path))) and "Peak memory" in shown
    assert (tmp_path / "site/weightloom/web/views/curve.js").exists()


@pytest.mark.parametrize("total", [None, 1, 1.5])
@pytest.mark.slow
def test_merge_takes_any_number_of_models(total, tmp_path):
    checkpoints = [models.checkpoint(seed, c=4) for seed in range(21)]
    lacks = "first_stage_model."
    checkpoints[9] = {key: it for key, it in checkpoints[9].items() if not key.startswith(lacks)}
    paths = [str(written(tmp_path / f"{n}.safetensors", it)) for n, it in enumerate(checkpoints)]
    ratios = [(total or 1) * (n + 1 if total else 11) / 231 for n in range(21)]
    flags = ["--ratios", *map(str, ratios)] if total else []
    assert main(["merge", "--models", *paths, *flags, "--output", str(tmp_path / "out")]) == 0
    for key, tensor in read_all(tmp_path / "out.safetensors").items():
        if key.endswith((".weight", ".bias")):
            expected = sum(
                ratio * it.get(key, checkpoints[0][key]).double() for ratio, it in zip(ratios, checkpoints, strict=True)
            )
            torch.testing.assert_close(tensor, expected.float() / ((total or 1) if key.startswith(lacks) else 1))


def test_many_ratios_of_zero_do_not_hide_the_one_that_counts(tmp_path, capsys):
    paths = [str(written(tmp_path / f"{n}.safetensors", {"a.weight": torch.full((2, 2), 2.0 * n)})) for n in range(10)]
    ratios = ["0.5", *["0"] * 8, "0.5"]
    assert main(["merge", "--models", *paths, "--ratios", *ratios, "--output", str(tmp_path / "out")]) == 0
    assert read_all(tmp_path / "out.safetensors")["a.weight"].tolist() == [[9, 9], [9, 9]]
    assert "Nothing was merged" not in "".join(capsys.readouterr())


def test_dtype_in_any_case_on_merge_and_prune_and_then_compare(tmp_path, capsys):
    a = str(written(tmp_path / "a.safetensors", models.wan()))
    assert main(["merge", "--models", a, a, "--dtype", "FP8", "--output", str(tmp_path / "m")]) == 0
    assert "plain kind" in capsys.readouterr().err
    assert read_all(tmp_path / "m.safetensors")["blocks.0.ffn.0.weight"].dtype == torch.float8_e4m3fn
    assert main(["prune", a, str(tmp_path / "p"), "--keep", "0,3", "--dtype", "q4_k_m"]) == 0
    assert main(["compare", a, str(tmp_path / "p.gguf"), "--keys", "blocks.3.self_attn.q.weight"]) == 0
    error = relative_error(
        real_values(core.load(tmp_path / "p.gguf"))["blocks.1.self_attn.q.weight"],
        models.wan()["blocks.3.self_attn.q.weight"],
    )
    assert f"{error:.2%}" in capsys.readouterr().out


def test_a_folder_of_loose_files_names_join(tmp_path, capsys):
    for name in "ab":
        written(tmp_path / "loose" / f"{name}.safetensors", {name: torch.ones(1)})
    assert main(["convert", "--input", str(tmp_path / "loose"), "--convert", str(tmp_path / "x")]) == 1
    assert "--join" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("Comfy/models/unet/wan/a.safetensors", "diffusion_models/wan/a.safetensors"),
        ("Comfy/models/checkpoints/a.safetensors", "checkpoints/a.safetensors"),
        ("Comfy/output/clip/a.safetensors", "text_encoders/a.safetensors"),
        ("Comfy/models/unet/wan/", "diffusion_models/wan/model.safetensors.index.json"),
        ("Jo Smith/a.safetensors", "diffusion_models/a.safetensors"),
        ("Jo Smith/vae.safetensors", "vae/vae.safetensors"),
        ("models/Jo Smith/a.safetensors", "diffusion_models/a.safetensors"),
        ("Jo Smith/", "diffusion_models/model/model.safetensors.index.json"),
    ],
)
def test_a_recipe_names_a_source_as_load_would_and_no_private_folder(path, name):
    Path("Comfy/models").mkdir(parents=True)
    (sharded if path.endswith("/") else written)(Path(path), models.vae() if "vae" in path else models.wan(depth=1))
    assert main(["convert", "--input", path, "--convert", "made"]) == 0
    metadata = metadata_of("made.safetensors")
    assert json.loads(metadata["prompt"])["1"]["inputs"] == {"checkpoint": name} and "Smith" not in str(metadata)
    if path.startswith("Comfy"):
        assert weightloom("run made.safetensors --models Comfy/models --output Comfy/output") == 0


def test_two_sources_of_one_name_are_told_apart_without_their_folders():
    paths = [
        str(written(Path(it, "a.safetensors"), {"w.weight": torch.full((2, 2), n)}))
        for it, n in (("Jo", 1.0), ("Al", 3.0))
    ]
    assert main(["merge", "--models", *paths, "--output", "made"]) == 0
    assert read_all(Path("made.safetensors"))["w.weight"].tolist() == [[2, 2], [2, 2]]
    sources = json.loads(metadata_of("made.safetensors")["weightloom"])["sources"]
    assert list(sources) == ["diffusion_models/a.safetensors", "diffusion_models/a_2/a.safetensors"]


@pytest.mark.parametrize("line", ["convert --input a.safetensors --convert", "merge --models a.safetensors --output"])
def test_saving_onto_a_source_advises_only_what_can_be_done_here(line, capsys):
    written(Path("a.safetensors"), models.wan(depth=1))
    assert weightloom(f"{line} a.safetensors --force") == 1
    assert capsys.readouterr().err.endswith("Save under another name.\n")


def test_a_warning_is_printed_once(capsys):
    written(Path("models/vae/a.safetensors"), models.wan(depth=1))
    graph = Graph()
    graph.add("Save", graph.load("vae/a.safetensors"), format="pytorch")
    graph.add("Save", ["1", 0], format="pytorch")
    Path("w.json").write_text(json.dumps(graph))
    assert weightloom("run w.json --models models --output out") == 0
    assert capsys.readouterr().out.count("has no place for metadata") == 1
