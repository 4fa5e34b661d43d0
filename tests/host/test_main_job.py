import json

import pytest
import torch

from support import models
from support.comfy import Failure, sample
from support.graphs import Graph
from support.layouts import sparse_file
from support.tensors import dequantized, files_under, metadata_of, read_all, relative_error, sharded, written


def chain(server, family, name, format="fp8_e4m3fn_scaled"):
    graph, stack = Graph(), {"wan": "", "flux": "single_blocks"}[family]
    for seed in (0, 1):
        sharded(server.models / "diffusion_models" / f"{name} {seed}", getattr(models, family)(seed))
    a, b = (graph.load(f"diffusion_models/{name} {seed}/model.safetensors.index.json") for seed in (0, 1))
    merged = graph.add("Merge", state_dict_1=a, state_dict_2=b, weight_2=0.25)
    quantized = graph.add("Quantize", graph.add("Prune", merged, keep="0,2", stack=stack), format=format)
    graph.add("Save", quantized, filename=name)
    return graph, sample(graph, graph.add("ToModel", quantized), family)


@pytest.mark.parametrize("family", ["wan", "flux"])
@pytest.mark.parametrize("format", ["fp8_e4m3fn_scaled", "fp8_e5m2_scaled"])
def test_the_unsaved_model_and_the_saved_file_give_the_same_latent(comfy, family, format):
    name = f"{family}_{format}"
    graph, latent = chain(comfy, family, name, format)
    unsaved = comfy.run(graph).tensors(latent)["samples"]
    assert torch.equal(unsaved, comfy.sample_file(f"{name}.safetensors", family))

    real_values = dequantized(read_all(comfy.output / "diffusion_models" / f"{name}.safetensors"))
    comfy.add(f"diffusion_models/{name}_wide.safetensors", real_values)
    assert relative_error(unsaved, comfy.sample_file(f"{name}_wide.safetensors", family)) < 1e-4


def test_the_default_fp8_file_samples_correctly_in_the_oldest_host(oldest_comfy):
    graph, latent = chain(oldest_comfy, "wan", "old")
    unsaved = oldest_comfy.run(graph).tensors(latent)["samples"]
    assert torch.equal(unsaved, oldest_comfy.sample_file("old.safetensors", "wan"))

    real_values = dequantized(read_all(oldest_comfy.output / "diffusion_models" / "old.safetensors"))
    oldest_comfy.add("diffusion_models/old_wide.safetensors", real_values)
    # That host also rounds the layers that we left wide to fp8. A load that loses its scales is off by 0.45 or more.
    assert relative_error(unsaved, oldest_comfy.sample_file("old_wide.safetensors", "wan")) < 0.06


def test_the_oldest_host_is_not_handed_a_format_that_it_would_ruin(oldest_comfy):
    with pytest.raises(Failure, match="fp8_e5m2_scaled, which this ComfyUI cannot load"):
        oldest_comfy.run(chain(oldest_comfy, "wan", "old_e5m2", "fp8_e5m2_scaled")[0])


def test_every_node_is_registered_and_explained(any_comfy):
    nodes = {name: it for name, it in any_comfy.call("/object_info").items() if name.startswith("Weightloom")}
    assert {"WeightloomLoad", "WeightloomSave", "WeightloomToModel", "WeightloomHold"} <= nodes.keys()
    for node in nodes.values():
        assert node["category"] == "Weightloom" and node["description"] and all(node["output_tooltips"])
        assert all(spec[1]["tooltip"] for group in ("required", "optional") for spec in node["input"][group].values())


def test_the_workflow_is_embedded_without_the_hosts_stamps(comfy):
    graph = Graph()
    graph.add("Save", graph.load(comfy.add("diffusion_models/embed.safetensors", models.wan())), filename="embedded")
    graph.add("Save", ["1", 0], filename="not_embedded", embed_workflow=False)
    comfy.run(graph, extra_data={"extra_pnginfo": {"workflow": {"nodes": [], "version": 0.4}}})
    metadata = metadata_of(comfy.output / "diffusion_models" / "embedded.safetensors")
    assert (
        json.loads(metadata["prompt"]) == {it: graph[it] for it in "12"}
        and json.loads(metadata["workflow"])["version"] == 0.4
    )
    assert metadata_of(comfy.output / "diffusion_models" / "not_embedded.safetensors") == {"format": "pt"}


def test_disable_metadata_keeps_the_workflow_out(comfy_with_flags):
    server, graph = comfy_with_flags, Graph()
    graph.add("Save", graph.load(server.add("diffusion_models/a.safetensors", models.wan())), filename="bare")
    server.run(graph, extra_data={"extra_pnginfo": {"workflow": {"nodes": [], "version": 0.4}}})
    assert metadata_of(server.output / "diffusion_models" / "bare.safetensors") == {"format": "pt"}


@pytest.mark.parametrize("linked", [False, True])
def test_it_runs_again_when_a_shard_changes_or_the_saved_file_goes(any_comfy, linked):
    folder, graph = any_comfy.models / "checkpoints" / f"again_{linked}", Graph()
    name = f"checkpoints\\{folder.name}\\model.safetensors.index.json"
    sharded(folder, {"a": torch.zeros(2), "b": torch.zeros(2)}, count=2)
    filename = f"{folder.name}/x"
    source = graph.load(name)
    graph.add(
        "Save",
        graph.add("Hold", source),
        filename=graph.stock("PrimitiveString", value=filename) if linked else filename,
    )
    output = any_comfy.output / folder.name

    def saved_after_a_run():
        any_comfy.run(graph)
        return files_under(output)

    assert saved_after_a_run() == saved_after_a_run() == ["x.safetensors"]
    written(folder / "model-00002-of-00002.safetensors", {"b": torch.ones(2)})
    assert saved_after_a_run() == ["x.safetensors", "x_2.safetensors"]
    assert read_all(output / "x_2.safetensors")["b"].tolist() == [1, 1]
    (output / "x.safetensors").unlink()
    assert saved_after_a_run() == ["x_2.safetensors"]
    (output / "x_2.safetensors").unlink()
    assert saved_after_a_run() == saved_after_a_run() == ["x.safetensors"]


BAD_INPUTS = {
    "missing shard": ("1", "checkpoint", "checkpoints/missing/model.safetensors.index.json", "00002-of-00003"),
    "cut-off shard": ("1", "checkpoint", "checkpoints/cut/model.safetensors.index.json", "is cut off"),
    "no such model": ("1", "checkpoint", "checkpoints/gooood.safetensors", "Did you mean checkpoints/good"),
    "model outside": ("1", "checkpoint", "checkpoints/../../log.txt", "outside the model folders"),
    "selector": ("3", "keys", "atention", "matches no key"),
    "block number": ("4", "keep", "0-4", "is numbered 0-3"),
    "output outside": ("5", "filename", "../x", "outside the output folder"),
    "shard size": ("5", "shard_size", "5", "no size"),
}
BAD_PARTNERS = {"wider": "is [512] there, not [256]", "flux": "none of the selected keys"}


@pytest.mark.parametrize("case", [*BAD_INPUTS, *BAD_PARTNERS])
def test_bad_input_is_blamed_on_the_node_at_fault_before_any_write(comfy, case):
    folder = comfy.models / "checkpoints"
    sharded(folder / "missing", models.wan()).with_name("model-00002-of-00003.safetensors").unlink()
    cut = sharded(folder / "cut", models.wan()).with_name("model-00003-of-00003.safetensors")
    cut.write_bytes(cut.read_bytes()[:-1])
    comfy.add("checkpoints/wider.safetensors", models.wan() | {"blocks.0.ffn.0.bias": torch.zeros(512)})
    comfy.add("checkpoints/flux.safetensors", models.flux())
    graph = Graph()
    a = graph.load(comfy.add("checkpoints/good.safetensors", models.wan()))
    b = graph.load(f"checkpoints/{case if case in BAD_PARTNERS else 'good'}.safetensors")
    graph.add("Save", graph.add("Prune", graph.add("Merge", state_dict_1=a, state_dict_2=b), keep="0-1"))
    node, name, value, words = BAD_INPUTS.get(case) or ("3", "keys", "", BAD_PARTNERS[case])
    graph[node]["inputs"][name] = value

    before = files_under(comfy.output)
    with pytest.raises(Failure) as failure:
        comfy.run(graph)
    assert failure.value.node == node and failure.value.message.count(words) == 1
    assert files_under(comfy.output) == before


def test_cancel_stops_a_save_and_leaves_nothing(any_comfy):
    (any_comfy.models / "checkpoints").mkdir(parents=True, exist_ok=True)
    path = sparse_file(any_comfy.models / "checkpoints" / "huge.safetensors", {"w": ("F32", [2**31])})
    graph, folder = Graph(), any_comfy.output / "cancelled"
    graph.add("Save", graph.add("Cast", graph.load("checkpoints/huge.safetensors")), filename="cancelled/x")
    prompt = any_comfy.queue(graph)
    any_comfy.wait_until(lambda: list(folder.glob("*/*/*.partial")))
    any_comfy.call("/interrupt", {})
    assert "execution_interrupted" in any_comfy.finish(prompt).events
    assert not list(folder.iterdir())
    path.unlink()
