import pytest
import torch

from support import models
from support.comfy import sample
from support.graphs import Graph
from support.loras import wan_lora
from support.tensors import lazy, real_values, relative_error
from weightloom import core


@pytest.mark.parametrize("format", ["int8_per_row", "int8_rotated", "mxfp8", "nvfp4"])
def test_every_format_loads_in_the_stock_loader_and_samples_like_its_real_values(comfy, format):
    graph = Graph()
    quantized = graph.add(
        "Quantize", graph.load(comfy.add("diffusion_models/formats.safetensors", models.wan())), format=format
    )
    graph.add("Save", quantized, filename=format)
    graph.add("Save", graph.add("Cast", quantized, dtype="fp32", dequantize=True), filename=f"{format}_wide")
    taken = graph.add("FromModel", model=graph.add("ToModel", quantized))
    compared = graph.add("Compare", state_dict_a=quantized, state_dict_b=taken)
    assert "Differing  0 of 123" in comfy.run(graph).text(compared)
    assert (
        relative_error(*(comfy.sample_file(f"{format}{suffix}.safetensors", "wan") for suffix in ("", "_wide"))) < 0.01
    )
    assert (
        real_values(core.load(comfy.output / "diffusion_models" / f"{format}.safetensors")).keys()
        == models.wan().keys()
    )


def calibrated(graph, model, family):
    sampler = graph[graph[sample(graph, model, family)[0]]["inputs"]["value"][0]]["inputs"]
    return graph.add("Calibrate", **{name: sampler[name] for name in ("model", "positive", "negative", "latent_image")})


def test_every_layer_of_an_int8_model_is_heard(comfy):
    def measured(name, state_dict):
        graph = Graph()
        comfy.add(f"diffusion_models/{name}.safetensors", core.to_tensors(state_dict))
        model = graph.stock("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default")
        graph.add("SaveProfile", profile=calibrated(graph, model, "wan"), filename=name)
        comfy.run(graph)
        return core.load_profile(comfy.output / "weightloom_profiles" / f"{name}.safetensors").energy

    wan = lazy(models.wan())
    narrow, wide = measured("heard_int8", core.quantize(wan, "int8_per_row")), measured("heard_wide", wan)
    assert narrow.keys() == wide.keys() and "blocks.0.ffn.2.weight" in narrow
    assert max(relative_error(narrow[key][0], wide[key][0]) for key in wide) < 0.05


@pytest.mark.parametrize("quantized", [False, True])
def test_a_block_that_does_next_to_nothing_is_ranked_last_and_pruned(any_comfy, quantized):
    is_output = ("blocks.2.self_attn.o.", "blocks.2.cross_attn.o.", "blocks.2.ffn.2.")
    wan = lazy({key: it * 0.01 if key.startswith(is_output) else it for key, it in models.wan().items()})
    name, graph = f"idle_{quantized}.safetensors", Graph()
    loaded = graph.load(
        any_comfy.add(f"diffusion_models/{name}", core.to_tensors(core.quantize(wan) if quantized else wan))
    )
    model = graph.stock("UNETLoader", unet_name=name, weight_dtype="default")
    profile = calibrated(graph, model, "wan")
    pruned = graph.add(
        "Prune", loaded, profile=graph.add("AddProfiles", profile_a=profile, profile_b=profile), target="3"
    )
    graph.add("Inspect", pruned)
    run = any_comfy.run(graph)
    assert "4 blocks, 40 linear layers" in run.text(profile) and "keep = 0-1,3" in run.text(pruned)


def test_an_offloaded_model_with_a_lora_gives_the_same_profile(comfy):
    comfy.add("diffusion_models/offloaded.safetensors", models.wan())
    comfy.add("loras/offloaded.safetensors", wan_lora(models.wan()))

    def measured(offloaded):
        graph, already_logged = Graph(), len(comfy.log())
        model = graph.stock("UNETLoader", unet_name="offloaded.safetensors", weight_dtype="default")
        model = graph.stock("LoraLoaderModelOnly", model=model, lora_name="offloaded.safetensors", strength_model=1)
        profile = calibrated(graph, graph.stock("ProbeStarved", model=model) if offloaded else model, "wan")
        graph.add("SaveProfile", profile=profile, filename=f"offloaded_{offloaded}")
        comfy.run(graph)
        assert ("loaded partially" in comfy.log()[already_logged:]) == offloaded
        return core.load_profile(comfy.output / "weightloom_profiles" / f"offloaded_{offloaded}.safetensors")

    offloaded, loaded = measured(True), measured(False)
    torch.testing.assert_close(offloaded.influence, loaded.influence, rtol=1e-4, atol=0)
    torch.testing.assert_close(offloaded.energy, loaded.energy, rtol=1e-4, atol=0)


def test_flux_has_two_streams_and_a_cancel_leaves_no_hook(comfy):
    graph = Graph()
    comfy.add("diffusion_models/listened.safetensors", models.flux())
    model = graph.stock("UNETLoader", unet_name="listened.safetensors", weight_dtype="default")
    profile = calibrated(graph, model, "flux")
    graph.add("SaveProfile", profile=profile, filename="flux")
    assert "5 blocks, 29 linear layers" in comfy.run(graph).text(profile)

    graph[profile[0]]["inputs"] |= {"steps": 200, "sampler_name": "heunpp2"}
    prompt = comfy.queue(graph)
    comfy.wait_until(lambda: comfy.call("/queue")["queue_running"])
    comfy.call("/interrupt", {})
    assert "execution_interrupted" in comfy.finish(prompt).events
    graph = Graph({model[0]: graph[model[0]]})
    hooks = graph.stock("ProbeHooks", model=model)
    run = comfy.run(graph)
    assert model[0] in run.cached and torch.equal(run.tensors(hooks)["count"], torch.tensor(0))
