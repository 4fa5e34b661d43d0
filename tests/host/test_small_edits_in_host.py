"""What the stock loader makes of the saved file."""

import pytest
import torch

from support import models
from support.comfy import Failure
from support.graphs import Graph
from support.tensors import lazy, relative_error, sharded
from weightloom import core

KEY = "blocks.1.ffn.0.weight"


def stock_weight(server, name):
    graph = Graph()
    model = graph.stock("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default")
    weight = graph.stock("ProbeRealWeight", model=model, key=KEY)
    return server.run(graph).tensors(weight)["weight"]


def strength_kept(server, format, route):
    name, wan = f"weak_{format}_{route}", lazy(models.wan())
    narrowing = ("Cast", {"dtype": format}) if format == "fp8_e4m3fn" else ("Quantize", {"format": format})
    narrow = core.cast(wan, format) if narrowing[0] == "Cast" else core.quantize(wan, format)
    server.add(f"diffusion_models/{name}.safetensors", core.to_tensors(narrow))
    before, generator = stock_weight(server, name), torch.Generator().manual_seed(0)
    up, down = torch.randn(256, 4, generator=generator), torch.randn(4, 128, generator=generator)
    up *= 0.005 * before.norm() / (up @ down).norm()
    module = "diffusion_model.blocks.1.ffn.0"
    server.add(f"loras/{name}.safetensors", {f"{module}.lora_up.weight": up, f"{module}.lora_down.weight": down})

    graph = Graph()
    model = graph.stock("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default")
    if route == "stock_lora":
        model = graph.stock("LoraLoaderModelOnly", model=model, lora_name=f"{name}.safetensors", strength_model=1)
        baked = graph.add("FromModel", model=model)
    else:
        loaded, lora = (graph.load(f"{folder}/{name}.safetensors") for folder in ("diffusion_models", "loras"))
        baked = graph.add(
            "BakeLora", graph.add("FromModel", model=model) if route == "stock_model" else loaded, lora=lora
        )
    if route == "round_trip":
        baked = graph.add("FromModel", model=graph.add("ToModel", baked))
    graph.add("Save", graph.add(narrowing[0], baked, **narrowing[1]), filename=f"{name}_baked")
    server.run(graph)
    change = stock_weight(server, f"{name}_baked") - before
    return float((change * (up @ down)).sum() / (up @ down).square().sum())


@pytest.mark.parametrize("format", ["fp8_e4m3fn", "fp8_e5m2_scaled", "int8_per_row", "mxfp8", "nvfp4"])
def test_a_weak_lora_baked_into_a_narrow_model_arrives(comfy, format):
    assert strength_kept(comfy, format, "load") == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("server", "format"),
    [*(("comfy", it) for it in ("fp8_e4m3fn_scaled", "int8_per_row", "nvfp4")), ("oldest_comfy", "fp8_e4m3fn")],
)
def test_it_arrives_by_way_of_to_model_and_from_model(request, server, format):
    """The loaded weights were rounded once more, which adds a little chance."""
    assert strength_kept(request.getfixturevalue(server), format, "round_trip") == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("format", ["fp8_e4m3fn", "fp8_e4m3fn_scaled"])
@pytest.mark.parametrize("route", ["load", "stock_lora", "stock_model"])
def test_it_arrives_in_every_host_also_by_way_of_from_model(any_comfy, format, route):
    assert strength_kept(any_comfy, format, route) == pytest.approx(1, abs=0.02)


def test_a_compressed_tensors_folder_is_quantized_for_the_stock_loader(comfy):
    tensors = core.to_tensors(core.quantize(lazy(models.wan())), "tagged")
    tensors = {
        key: it.view(1).bfloat16() if "_scale" in key else it for key, it in tensors.items() if "quant" not in key
    }
    index = sharded(comfy.models / "diffusion_models" / "compressed", tensors)
    index.with_name("config.json").write_text('{"quantization_config": {"quant_method": "compressed-tensors"}}')
    graph = Graph()
    quantized = graph.add("Quantize", graph.load(f"diffusion_models/compressed/{index.name}"))
    graph.add("Save", quantized, filename="respelled")
    bridged = graph.stock("ProbeRealWeight", model=graph.add("ToModel", quantized), key=KEY)
    expected = tensors[KEY].float() * tensors[KEY + "_scale"].float()
    assert relative_error(comfy.run(graph).tensors(bridged)["weight"], expected) < 1e-6
    assert relative_error(stock_weight(comfy, "respelled"), expected) < 1e-6


@pytest.mark.parametrize("loader", ["stock", "ours"])
def test_the_file_behind_a_model_is_not_replaced(comfy, loader):
    name, graph = f"own_{loader}.safetensors", Graph()
    core.save(lazy(models.wan()), comfy.output / "diffusion_models" / name)
    if loader == "stock":
        model = graph.stock("UNETLoader", unet_name=name, weight_dtype="default")
    else:
        model = graph.add("ToModel", graph.load(f"diffusion_models/{name}"))
    graph.add("Save", graph.add("FromModel", model=model), filename=name, if_exists="replace")
    with pytest.raises(Failure, match="is read by this very graph"):
        comfy.run(graph)
