"""Sweeps without ComfyUI. Each result is held against plain torch, or against the job done alone."""

import hashlib
import json
import random

import pytest
import torch

from support import models
from support.gguf_files import stored_in
from support.graphs import Graph
from support.tensors import assert_same, files_under, lazy, metadata_of, read_all, real_values, refused, written
from weightloom import core, host
from weightloom.cli.command_graph import run_graph
from weightloom.cli.host import FolderHost
from weightloom.cli.main import main
from weightloom.core.steps.sources import FileRange
from weightloom.graphs.editor import ANSWERS
from weightloom.graphs.running import run_nodes
from weightloom.host.sweeps.values import Value, read_axis

A, B = (models.wan(seed, depth=3, dtype=torch.float32) for seed in (0, 1))


@pytest.fixture
def base(tmp_path):
    for name, tensors in (("a", A), ("mine/b", B), ("mine/c [v1.2]", A)):
        written(tmp_path / "models" / "checkpoints" / f"{name}.safetensors", tensors)
    with host.using(FolderHost(tmp_path / "models", tmp_path / "out")):
        yield tmp_path


def blend(x, y="", filename="mix", **wires):
    graph = Graph()
    sweep = graph.add("Sweep", x=x, y=y)
    a, b = graph.load("checkpoints/a.safetensors"), graph.load("checkpoints/mine/b.safetensors")
    mixed = graph.add("Blend", state_dict_a=a, state_dict_b=b, **{name: [sweep[0], it] for name, it in wires.items()})
    return graph, graph.add("Save", mixed, filename=filename)


def assert_replays(base, path):
    again = base / "again" / path.name
    assert main(["run", str(path), "--models", str(base / "models"), "--output", str(again)]) == 0
    (copy,) = (it for it in again.rglob("*") if it.is_file())
    assert copy.name == path.name
    assert (
        stored_in(copy) == stored_in(path)
        if path.suffix == ".gguf"
        else assert_same(read_all(copy), read_all(path)) is None
    )


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0.2,0.5", [0.2, 0.5]),
        (" 0.2  .5;1 ", [0.2, 0.5, 1]),
        ("[1,2,3]", [1, 2, 3]),
        ("0,1,2", [0, 1, 2]),
        ("0,0.5,1", [0, 0.5, 1]),
        ("\ufeff0.2,\r\n\r\n# mine\r\n\u22120.5,\r\n", [0.2, -0.5]),
        ("0.1 to 0.7 in 7", [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]),
        ("From 1 TO 0, 3 steps", [1, 0.5, 0]),
        ("-1--0.5 [2]", [-1, -0.5]),
        ("0..1 x4", [0, 0.3333, 0.6667, 1]),
        ("0-1 (+0.4)", [0, 0.4, 0.8]),
        ("0 -> 100% (3)", [0, 0.5, 1]),
        ("0.001 to 100 in 2", [0.001, 100]),
        ("0.123456 to 1.000001 in 3", [0.123456, 0.5617, 1.000001]),
        ("0.001 to 21 by 10.00005", [0.001, 10.00105, 20.0011]),
        ("a \u2013 b\uff0cc", ["a \u2013 b", "c"]),
        ("10 to 30 by 10, 100", [10, 20, 30, 100]),
        ("18446744073709551615", [2**64 - 1]),
        ("True, false", [True, False]),
        ("0 -> 1, 1 -> 0", ["0 -> 1", "1 -> 0"]),
        ("0-2,4\n0,3", ["0-2,4", "0,3"]),
        ("* = 0.5\n*.bias", ["* = 0.5", "*.bias"]),
        ("a = 1\n\nb = 2\n---\nc, d\n---", ["a = 1\n\nb = 2", "c, d"]),
    ],
)
def test_values_as_people_type_them(text, values):
    assert [(type(it.typed), it.typed) for it in read_axis(text, "x")] == [(type(it), it) for it in values]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("0,2; 0,5", "could be 0.2"),
        ("0,2, 0,5", "could be 0.2"),
        ("0,2,0,5", "could be 0.2"),
        ("0 to 1 in 1", "does not reach"),
        ("0 to 1 by 0", "does not reach"),
        ("0 to 1 in 999999999", "limit is 256"),
        ("0 to 1e99 by 1e-99", "limit is 256"),
        pytest.param("\n---\n".join(map(str, range(257))), "limit is 256", id="257 with dividers"),
    ],
)
def test_what_could_mean_two_things_or_too_much_is_refused(text, words):
    with refused(words):
        read_axis(text, "x")


def test_any_value_can_be_typed_alone_and_any_text_gives_values_or_our_error(base):
    generator = random.Random(0)
    pieces = [*"0159.,;-*/\n\\[]()%xe+#= ", " to ", " in ", " by ", "---", "0.5", "checkpoints"]
    for _ in range(3000):
        try:
            values = read_axis("".join(generator.choices(pieces, k=generator.randint(1, 9))), "x")
        except core.WeightloomError:
            continue
        for value in (it for it in values if it.text and not it.text.startswith("---")):
            assert [it.typed for it in read_axis(value.alone, "x")] == [Value(value.text).typed]


def test_every_pair_is_saved_under_its_values_and_replays_to_itself(base):
    graph, save = blend("0.25, 0.5", "blocks.0\nblocks.1, head", share_b=0, keys=1)
    _, paths, (table,) = run_graph(graph)[save[0]]
    names = [f"mix_{x}_{y}.safetensors" for y in ("blocks.0", "blocks.1_head") for x in (0.25, 0.5)]
    assert paths == [f"diffusion_models/{name}" for name in names] and table.count("\n") == 6
    for path, share, starts in zip(
        paths, (0.25, 0.5) * 2, [("blocks.0",)] * 2 + [("blocks.1", "head")] * 2, strict=True
    ):
        expected = {key: (1 - share) * it + share * B[key] if key.startswith(starts) else it for key, it in A.items()}
        assert_same(read_all(base / "out" / path), expected)
        assert "Sweep" not in metadata_of(base / "out" / path)["weightloom"]
        assert_replays(base, base / "out" / path)


def test_a_release_has_both_kinds_of_file_and_a_true_table(base):
    graph = Graph()
    formats = graph.add("Sweep", x="fp8_e4m3fn_scaled, Q4_K_M")
    small = graph.add(
        "Quantize", graph.add("Cast", graph.load("checkpoints/mine/c [v1.2].safetensors")), format=formats
    )
    save = graph.add("Save", graph.add("Rename", graph.add("Hold", small), replace="net."), filename="{model}/{x}")
    _, paths, (table,) = run_graph(graph)[save[0]]
    assert paths == ["c_v1.2/fp8_e4m3fn_scaled.safetensors", "c_v1.2/Q4_K_M.gguf"]
    exact = torch.cat([it.view(-1) for it in A.values()]).double()
    for path, row in zip((base / "out" / it for it in paths), table.splitlines()[2:], strict=True):
        values = {key.removeprefix("net."): it for key, it in real_values(core.load(path)).items()}
        error = (torch.cat([values[key].view(-1) for key in A]) - exact).norm() / exact.norm()
        cells = [path.name, f"{path.stat().st_size / 1e6:.2f} MB", f"{100 * error:.3g}%"]
        assert row == f"| {' | '.join(cells)} | `{hashlib.sha256(path.read_bytes()).hexdigest()}` |"
        assert_replays(base, path)


def test_a_folder_of_models_with_keep_lists(base):
    graph = Graph()
    sweep = graph.add("Sweep", x="checkpoints\\MINE\\", y="0,2\n1")
    graph.add("Save", graph.add("Prune", graph.load(sweep), keep=[sweep[0], 1]), filename="./{model}")
    run_graph(graph)
    assert files_under(base / "out") == [
        f"{name}_{keep}.safetensors" for name in ("b", "c_v1.2") for keep in ("0_2", 1)
    ]
    assert torch.equal(read_all(base / "out" / "b_1.safetensors")["blocks.0.ffn.0.weight"], B["blocks.1.ffn.0.weight"])
    assert_replays(base, base / "out" / "c_v1.2_0_2.safetensors")
    with refused("matches no model", "checkpoints/mine/*"):
        read_axis("checkpoints/mien/*", "x")


def test_names_never_collide_or_leave_the_folder(base):
    graph = Graph()
    titles = graph.add("Sweep", x="../../up\n/up\nUP\n..\n.hidden\n" + "é" * 200)
    named = graph.add("Metadata", graph.load("checkpoints/a.safetensors"), title=titles)
    save = graph.add("Save", named, filename="all/{x}.safetensors", if_exists="replace")
    names = [f"all/{it}.safetensors" for it in ("up", "up_2", "UP_3", "_", "hidden", "é" * 30)]
    assert run_graph(graph)[save[0]][1] == names and files_under(base / "out") == sorted(names)
    assert metadata_of(base / "out" / names[1])["modelspec.title"] == "/up"


@pytest.mark.parametrize(
    ("x", "y", "wires", "words"),
    [
        ("0.5, 11", "", {"share_b": 0}, ["`11` in `x`", "`share_b` of Blend", "-10 to 10"]),
        ("GRAD_V, FLAT_25", "", {"share_b": 0}, ["Block Weights"]),
        ("0 to 1", "", {"share_b": 0}, ["0 to 1 in 5"]),
        ("linear, slurp", "", {"method": 0}, ["`slurp`", "slerp"]),
        ("0.5", "", {"share_b": 0, "keys": 1}, ["`y` is wired", "no values"]),
        ("", "", {"share_b": 0}, ["`x` has no values"]),
        ("0 to 1 in 20", "1 to 20 by 1", {"share_b": 0}, ["400", "256"]),
        ("head, tail", "", {"keys": 0}, ["With keys = tail", "matches no key"]),
    ],
)
def test_a_value_that_does_not_fit_stops_before_any_work(base, x, y, wires, words):
    with refused(*words):
        run_graph(blend(x, y, **wires)[0])
    assert not (base / "out").exists()


def test_so_does_a_file_that_stands_in_the_way_of_the_last(base):
    graph, save = blend("0.1, 0.2", share_b=0)
    graph[save[0]]["inputs"]["if_exists"] = "stop"
    written(base / "out" / "diffusion_models" / "mix_0.2.safetensors", {"a": torch.ones(1)})
    with refused("With share_b = 0.2", "exists"):
        run_graph(graph)
    assert files_under(base / "out") == ["diffusion_models/mix_0.2.safetensors"]


def test_two_sweeps_that_would_be_paired_off_are_refused(base):
    graph, save = blend("0.1, 0.2, 0.3", share_b=0)
    graph[graph[save[0]]["inputs"]["state_dict"][0]]["inputs"]["method"] = graph.add("Sweep", x="linear, slerp")
    with refused("Two Sweeps", "`x` and `y`"):
        run_graph(graph)


def test_the_command_line_sets_the_values_and_a_dry_run_writes_nothing(base, capsys):
    (workflow := base / "w.json").write_text(json.dumps(blend("0.5", share_b=0)[0]))
    command = [
        "run",
        str(workflow),
        "--models",
        str(base / "models"),
        "--output",
        str(base / "out"),
        "--set",
        "Sweep.x=0 to 1 in 3",
    ]
    assert main([*command, "--dry-run"]) == 0 and not (base / "out").exists()
    assert "Would save" in capsys.readouterr().out and main(command) == 0
    assert_same(read_all(base / "out" / "diffusion_models" / "mix_1.safetensors"), B)


def test_the_editor_is_shown_the_values_and_the_first_result(base):
    graph, save = blend("0.1, 12", share_b=0)
    assert "`12` in `x`" in ANSWERS["preview"]({"graph": graph, "node": "1"})["error"]
    graph["1"]["inputs"]["x"] = "0 to 1 in 3"
    assert ("x", "0, 0.5, 1") in ANSWERS["preview"]({"graph": graph, "node": "1"})["report"]["rows"]
    assert ANSWERS["preview"]({"graph": graph, "node": save[0]})["report"]["warnings"] == []


def test_an_axis_that_does_not_reach_the_model_adds_no_files(base):
    run_graph(blend("25%, 0.5", "1, 2", share_b=0)[0])
    assert sorted(it.name for it in (base / "out").rglob("*.safetensors")) == [
        "mix_0.5.safetensors",
        "mix_25%.safetensors",
    ]


def test_a_pattern_may_not_take_in_its_own_results(base):
    graph = Graph()
    save = graph.add("Save", graph.add("Load", checkpoint=graph.add("Sweep", x="mine/*")), filename="mine/{model}-2")
    with refused("would be among the Sweep's `mine/*`"):
        run_graph(graph)
    graph[save[0]]["inputs"]["filename"] = "converted/{model}"
    run_graph(graph)
    assert len(list((base / "out" / "converted").iterdir())) == 2


TEXTS = ["1.10", "007", "50%", "true", "1e3"]


@pytest.mark.parametrize("through_a_primitive", [False, True])
def test_text_stays_as_typed_in_the_input_the_name_and_the_recipe(base, through_a_primitive):
    graph = Graph()
    title = graph.add("Sweep", x=", ".join(TEXTS))
    title = graph.stock("PrimitiveString", value=title) if through_a_primitive else title
    graph.add("Save", graph.add("Metadata", graph.load("checkpoints/a.safetensors"), title=title), filename="./v{x}")
    run_graph(graph)
    for text in TEXTS:
        metadata = metadata_of(base / "out" / f"v{text}.safetensors")
        nodes = json.loads(metadata["weightloom"])["nodes"]
        assert metadata["modelspec.title"] == text
        assert text == (nodes["2"]["inputs"]["value"] if through_a_primitive else nodes["3"]["inputs"]["title"])


def test_one_wire_gives_a_number_its_number_and_a_text_its_text(base):
    graph, save = blend("50%, 0.250", filename="./{x}", share_b=0)
    graph[save[0]]["inputs"]["state_dict"] = graph.add("Metadata", ["4", 0], title=["1", 0])
    run_graph(graph)
    for text, share in (("50%", 0.5), ("0.250", 0.25)):
        path = base / "out" / f"{text}.safetensors"
        assert_same(read_all(path), {key: (1 - share) * it + share * B[key] for key, it in A.items()})
        nodes = json.loads(metadata_of(path)["prompt"])
        assert (nodes["4"]["inputs"]["share_b"], nodes["6"]["inputs"]["title"]) == (share, text)
        assert metadata_of(path)["modelspec.title"] == text


@pytest.mark.parametrize(("filename", "wires"), [("mix_{x}_{y}", {"share_b": 0}), ("{x}/mix", {})])
def test_a_field_that_nothing_fills_stops_the_run(base, filename, wires):
    with refused("`filename` has {y}" if wires else "`filename` has {x}", "Take it out"):
        run_graph(blend("0.5", filename=filename, **wires)[0])
    assert not (base / "out").exists()


def test_a_sweep_of_sweeps_has_the_same_limit(base):
    graph, _ = blend("", share_b=0)
    graph["1"]["inputs"]["x"] = graph.add("Sweep", x="a\n---\n".replace("a", "0 to 1 in 200") * 2)
    with refused("limit is 256"):
        run_graph(graph)


def test_a_quantized_source_is_not_shown_as_exact(base):
    core.save(core.quantize(core.load(base / "models/checkpoints/a.safetensors")), base / "models/checkpoints/q")
    graph = Graph()
    small = graph.load("checkpoints/q.safetensors")
    copy = graph.add("Save", small, full_hash=True)
    smaller = graph.add("Quantize", graph.add("Cast", small, dequantize=True), format="Q4_K_M")
    requantized = graph.add("Save", smaller, filename="q4.gguf", full_hash=True)
    results = run_graph(graph)
    assert "| that of its quantized source |" in results[copy[0]][2][0]
    assert "% on top of its quantized source's |" in results[requantized[0]][2][0]


def test_values_go_into_rules_and_keys_and_each_file_makes_itself_again(tmp_path, capsys):
    a, b = ({f"blocks.{n}.mix.weight": torch.full((2, 2), value) for n in range(3)} for value in (0.0, 1.0))
    for name, tensors in (("a", a), ("b", b)):
        written(tmp_path / "checkpoints" / f"{name}.safetensors", tensors)
    graph = Graph()
    first, second = (graph.load(f"checkpoints/{name}.safetensors") for name in "ab")
    swept = [graph.add("Sweep", first, x="0, 1", y="0.25, 0.5")[0], 2]
    weights = graph.add("BlockWeights", swept, rules="blocks.{x} = {y}", default=1)
    mixed = graph.add("Blend", state_dict_a=swept, state_dict_b=second, share_b=weights, keys="blocks.{x}, blocks.2")
    graph.add("Save", mixed, filename="fields/{x}_{y}")

    def run(workflow, output):
        return main(["run", str(workflow), "--models", str(tmp_path), "--output", str(tmp_path / output)])

    (workflow := tmp_path / "w.json").write_text(json.dumps(graph))
    assert run(workflow, "out") == 0 and "Warning" not in capsys.readouterr().out
    for block, share in ((0, 0.25), (1, 0.25), (0, 0.5), (1, 0.5)):
        path = tmp_path / "out" / "fields" / f"{block}_{share}.safetensors"
        assert [float(it[0, 0]) for it in read_all(path).values()] == [share * (block == 0), share * (block == 1), 1]
        assert run(path, "again") == 0 and "Sweep" not in metadata_of(path)["prompt"]
        assert_same(read_all(tmp_path / "again" / "fields" / path.name), read_all(path))

    del graph[weights[0]]["inputs"]["state_dict"]
    workflow.write_text(json.dumps(graph))
    assert run(workflow, "out") == 1 and "`rules` has {x}, but no Sweep" in capsys.readouterr().err


def test_a_sweep_of_formats_takes_bf16(tmp_path):
    tensors, graph = models.wan(depth=1, dtype=torch.float32), Graph()
    written(tmp_path / "checkpoints" / "a.safetensors", tensors)
    formats = graph.add("Sweep", x="BF16, Q8_0")
    graph.add("Save", graph.add("Quantize", graph.load("checkpoints/a.safetensors"), format=formats), filename="./{x}")
    (tmp_path / "w.json").write_text(json.dumps(graph))
    assert main(["run", str(tmp_path / "w.json"), "--models", str(tmp_path), "--output", str(tmp_path)]) == 0
    assert_same(read_all(tmp_path / "BF16.safetensors"), {key: it.bfloat16() for key, it in tensors.items()})
    assert (tmp_path / "Q8_0.gguf").is_file()


def test_the_files_of_a_sweep_share_their_reading_and_keep_their_own_reports(tmp_path, monkeypatch):
    for seed in (0, 1):
        tensors = models.random_tensors({f"blocks.{n}.mix.weight": (256, 512) for n in range(3)}, seed)
        written(
            tmp_path / "checkpoints" / f"{seed}.safetensors", core.to_tensors(core.cast(lazy(tensors), "fp8_e4m3fn"))
        )
    read, fill = [], FileRange.fill
    monkeypatch.setattr(
        FileRange, "fill", lambda step, out, *it: read.append((step, out.nbytes)) or fill(step, out, *it)
    )

    def run(formats, folder):
        graph = Graph()
        a, b = (graph.load(f"checkpoints/{seed}.safetensors") for seed in (0, 1))
        mixed = graph.add("Blend", state_dict_a=a, state_dict_b=b, share_b=0.1)
        formatted = graph.add("Quantize", mixed, format=graph.add("Sweep", x=formats))
        save = graph.add("Save", formatted, filename=f"{folder}/{{x}}", embed_workflow=False)
        read.clear()
        with host.using(FolderHost(tmp_path, tmp_path)):
            (report,) = {it: reports for it, reports, _ in run_nodes(graph, list(graph))}[save[0]]
        return sum(size for step, size in read if step.file.path.parent.name == "checkpoints"), report

    formats = ["fp8_e4m3fn_scaled", "int8_rotated", "Q8_0", "Q5_K_M", "Q4_K_M"]
    together, report = run(", ".join(formats), "together")
    for name in formats:
        alone, own = run(name, "alone")
        (path,) = (tmp_path / "alone").glob(f"{name}.*")
        assert together < 1.2 * alone and path.read_bytes() == (tmp_path / "together" / path.name).read_bytes()
        (kept,) = (f"  {label}: {text}" for label, text in own.rows if "of the edit is kept" in text)
        assert kept in report.detail and dict(own.rows)[path.name] == dict(report.rows)[path.name]
