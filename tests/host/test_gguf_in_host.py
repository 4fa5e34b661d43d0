"""Our GGUFs in the real ComfyUI-GGUF, and its models in our nodes."""

import pytest
import torch

from support import models
from support.comfy import sample
from support.gguf_files import stored_in, values_in
from support.graphs import Graph
from support.tensors import lazy, read_all, relative_error
from weightloom import core

pytestmark = pytest.mark.usefixtures("gguf_pack")
MODELS = {"wan": models.wan, "flux": models.flux, "unet": lambda: models.unet(dtype=torch.bfloat16)}
KEY = "blocks.1.ffn.0.weight"


def saved_by(server, family, format, keys=""):
    name, graph = f"{family}_{format}", Graph()
    model = graph.load(server.add(f"diffusion_models/{name}.safetensors", MODELS[family]()))
    save = graph.add(
        "Save", graph.add("Quantize", model, format=format, keys=keys), filename=f"{name}.gguf", if_exists="replace"
    )
    assert "ComfyUI-GGUF loads this as" in server.run(graph).text(save)
    return server.output / "diffusion_models" / f"{name}.gguf"


def assert_samples_as_its_twin(server, family, format, keys=""):
    path, graph = saved_by(server, family, format, keys), Graph()
    twin = f"{path.stem}_twin.safetensors"
    server.add(f"diffusion_models/{twin}", values_in(path))
    loaded = (
        graph.stock("UNETLoader", unet_name=twin, weight_dtype="default"),
        graph.stock("UnetLoaderGGUF", unet_name=path.name),
        graph.add("ToModel", graph.load(f"diffusion_models/{path.name}")),
        graph.stock("UNETLoader", unet_name=f"{path.stem}.safetensors", weight_dtype="default"),
    )
    latents = [sample(graph, model, family) for model in loaded]
    run = server.run(graph)
    expected, in_the_pack, bridged, unquantized = (run.tensors(it)["samples"] for it in latents)
    cost = relative_error(unquantized, expected)
    assert relative_error(in_the_pack, expected) < 0.05 * cost and relative_error(bridged, expected) < 0.15 * cost


@pytest.mark.parametrize(
    ("family", "format", "keys"),
    [
        ("wan", "Q3_K_M", ""),
        ("wan", "Q2_K", "*"),
        ("flux", "Q4_K_M", ""),
        ("flux", "Q4_0", "*"),
        ("unet", "Q5_K_M", "*"),
    ],
)
def test_it_samples_as_its_dequantized_twin(comfy, family, format, keys):
    assert_samples_as_its_twin(comfy, family, format, keys)


def test_also_in_the_oldest_host(oldest_comfy):
    assert_samples_as_its_twin(oldest_comfy, "wan", "Q4_K_M")


def test_from_model_keeps_the_packs_blocks_and_a_weak_lora_on_them(any_comfy):
    path, graph, generator = saved_by(any_comfy, "wan", "Q4_K_S"), Graph(), torch.Generator().manual_seed(0)
    before, up, down = (
        values_in(path)[KEY],
        torch.randn(256, 4, generator=generator),
        torch.randn(4, 128, generator=generator),
    )
    up *= 0.005 * before.norm() / (up @ down).norm()
    lora = {
        "diffusion_model.blocks.1.ffn.0.lora_up.weight": up,
        "diffusion_model.blocks.1.ffn.0.lora_down.weight": down,
    }
    any_comfy.add("loras/on_gguf.safetensors", lora)
    model = graph.stock("UnetLoaderGGUF", unet_name=path.name)
    model = graph.stock("LoraLoaderModelOnly", model=model, lora_name="on_gguf.safetensors", strength_model=1)
    sampled = graph.stock("ProbeAfter", model=model, latent=graph[sample(graph, model, "wan")[0]]["inputs"]["value"])
    graph.add(
        "Save", graph.add("Quantize", graph.add("FromModel", model=sampled), format="Q4_K_S"), filename="again.gguf"
    )
    any_comfy.run(graph)

    old, new = stored_in(path), stored_in(path.with_name("again.gguf"))
    assert {key for key in old | new if old[key] != new[key]} == {KEY}
    change = values_in(path.with_name("again.gguf"))[KEY] - before
    assert float((change * (up @ down)).sum() / (up @ down).square().sum()) == pytest.approx(1, abs=0.02)


def test_a_text_encoder_encodes_as_its_twin_and_comes_back_by_from_model(comfy):
    t5, graph = lazy(models.t5(depth=12, d=768, words=32128, heads=12)), Graph()
    path = core.save(core.quantize(t5, "Q8_0", "*"), comfy.models / "text_encoders" / "t5_q8.gguf").path
    comfy.add("text_encoders/t5_q8_twin.safetensors", {key: it.bfloat16() for key, it in values_in(path).items()})
    clips = (
        graph.stock("CLIPLoader", clip_name="t5_q8_twin.safetensors", type="stable_audio"),
        graph.stock("CLIPLoaderGGUF", clip_name=path.name, type="stable_audio"),
        graph.add("ToClip", graph.load(f"text_encoders/{path.name}"), type="stable_audio"),
    )
    kept = [graph.stock("ProbeKeep", value=graph.stock("CLIPTextEncode", clip=it, text="a loom")) for it in clips]
    graph.add("Save", graph.add("FromModel", clip=clips[1]), filename="t5_again.gguf")
    run = comfy.run(graph)
    expected, in_the_pack, bridged = (run.tensors(it)["samples"] for it in kept)
    assert relative_error(in_the_pack, expected) < 0.2 and torch.equal(bridged, expected)
    old, new = stored_in(path), stored_in(comfy.output / "clip" / "t5_again.gguf")
    assert all(new[key] == it for key, it in old.items() if it[0] == "Q8_0")


def test_a_gguf_is_listed_once(comfy):
    name = saved_by(comfy, "wan", "Q8_0").name
    listed = comfy.call("/object_info/WeightloomLoad")["WeightloomLoad"]["input"]["required"]["checkpoint"][0]
    assert [it for it in listed if it.endswith(name)] == [f"diffusion_models/{name}"]


@pytest.mark.parametrize("format", ["convrot_w4a4", "asym_w4a8_int8"])
def test_the_stock_loader_computes_with_our_values_in_its_4_bit_integer_formats(comfy, format):
    graph, key = Graph(), "blocks.1.ffn.2.weight"
    model = graph.load(comfy.add("diffusion_models/for_w4.safetensors", models.wan()))
    save = graph.add("Save", graph.add("Quantize", model, format=format), filename=format)
    assert "ComfyUI loads this as Wan" in comfy.run(graph).text(save)
    graph = Graph()
    model = graph.stock("UNETLoader", unet_name=f"{format}.safetensors", weight_dtype="default")
    weight, latent = graph.stock("ProbeRealWeight", model=model, key=key), sample(graph, model, "wan")
    graph.add(
        "Save",
        graph.add("Cast", graph.load(f"diffusion_models/{format}.safetensors"), dtype="fp32", dequantize=True),
        filename=f"{format}_wide",
    )
    run = comfy.run(graph)
    ours = read_all(comfy.output / "diffusion_models" / f"{format}_wide.safetensors")[key]
    assert relative_error(run.tensors(weight)["weight"], ours) < 1e-5 < relative_error(ours, models.wan()[key]) < 0.15
    assert relative_error(run.tensors(latent)["samples"], comfy.sample_file("for_w4.safetensors", "wan")) < 0.15
