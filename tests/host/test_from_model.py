"""From Model against what the host's own layers multiply by."""

import json
from pathlib import Path

import pytest
import torch

from support import models
from support.comfy import find_comfy, printed_in, sample
from support.graphs import Graph
from support.loras import wan_lora
from support.tensors import lazy, metadata_of, read_all, relative_error, written
from weightloom import core

FORMATS = (
    *("nvfp4", "nvfp4", "fp8_e4m3fn_scaled", "fp8_e5m2_scaled", "mxfp8"),
    *("int8_per_row", "int8_rotated", "convrot_w4a4", "asym_w4a8_int8"),
)


def in_every_format():
    """A Wan whose blocks each end in another format. The first also scales its input."""
    model = lazy(models.wan(depth=len(FORMATS)))
    for block, format in enumerate(FORMATS):
        model = core.quantize(model, format, f"blocks.{block}.ffn.2")
    return core.to_tensors(model, "tagged") | {"blocks.0.ffn.2.pre_quant_scale": torch.linspace(0.25, 2, 256)}


def assert_as_the_layers(server, name, graph, layers, *patched, is_exact=False):
    """Before sampling, and after the last model has sampled. Only 0.33's offloaded layers do not round a patch in."""

    def save(model, filename):
        taken = graph.add("Select", graph.add("FromModel", model=model), keys=", ".join(layers), strip_prefix=False)
        graph.add("Save", graph.add("Cast", taken, dtype="fp32"), filename=f"{name}/{filename}")

    for number, model in enumerate(patched):
        save(model, f"before_{number}")
    server.run(graph)
    latent = graph[sample(graph, patched[-1], "wan")[0]]["inputs"]["value"]
    for number, model in enumerate(patched):
        save(graph.stock("ProbeAfter", model=model, latent=latent), f"after_{number}")
    server.run(graph)
    for number, model in enumerate(patched):
        model = graph.stock("ProbeStarved", model=model) if is_exact else model
        probe = graph.stock("ProbeMultipliers", model=model, layers=" ".join(layers))
        expected = server.run(graph).tensors(probe)
        for moment in ("before", "after"):
            found = read_all(server.output / name / f"{moment}_{number}.safetensors")
            assert len(found) == 2 * len(layers)  # a weight and a bias each, and no scale
            errors = {it: relative_error(found[f"{it}.weight"], expected[it]) for it in layers}
            assert max(errors.values()) < (1e-4 if is_exact else 0.07), (moment, number, errors)


def loaded(server, graph, name, tensors):
    server.add(f"diffusion_models/{name}.safetensors", tensors)
    return graph.stock("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default")


@pytest.mark.parametrize(("server", "layout"), [("comfy", "tagged"), ("comfy", "legacy"), ("oldest_comfy", "legacy")])
def test_every_format_with_and_without_a_lora_before_and_after_sampling(request, server, layout):
    is_exact, is_tagged = server == "comfy", layout == "tagged"
    server, graph, name = request.getfixturevalue(server), Graph(), f"every_{layout}"
    tensors = in_every_format() if is_tagged else core.to_tensors(core.quantize(lazy(models.wan(depth=2))), layout)
    depth = len(FORMATS) if is_tagged else 2
    server.add(f"loras/{name}.safetensors", wan_lora(models.wan(depth=depth)))
    plain = loaded(server, graph, name, tensors)
    patched = graph.stock("LoraLoaderModelOnly", model=plain, lora_name=f"{name}.safetensors", strength_model=1)
    layers = [f"blocks.{it}.ffn.2" for it in range(depth)]
    assert_as_the_layers(server, name, graph, layers, plain, patched, is_exact=is_exact)


def test_a_stock_merge_that_mixes_the_scales_too(oldest_comfy):
    graph, wan = Graph(), models.wan(depth=2)
    first, second = (
        loaded(oldest_comfy, graph, f"scales_{size}", core.to_tensors(core.quantize(lazy(tensors))))
        for size, tensors in ((1, wan), (0.5, {key: it * 0.5 for key, it in wan.items()}))
    )
    merged = graph.stock("ModelMergeSimple", model1=first, model2=second, ratio=0.5)
    assert_as_the_layers(oldest_comfy, "mixed_scales", graph, ["blocks.1.ffn.2"], first, merged)


def test_a_round_trip_keeps_the_metadata_and_the_kept_blocks(any_comfy):
    graph, metadata = Graph(), {"config": json.dumps({"transformer": {"eps": 1e-5}}), "modelspec.title": "Loom"}
    wan = models.prefixed("model.diffusion_model.", models.wan())
    pruned = graph.add("Prune", graph.load(any_comfy.add("checkpoints/trip.safetensors", wan, metadata)), keep="0,2-3")
    clone = graph.stock("ModelSamplingSD3", model=graph.add("ToModel", pruned), shift=3)
    graph.add("Save", graph.add("FromModel", model=clone), filename="trip")
    any_comfy.run(graph)
    saved = metadata_of(any_comfy.output / "diffusion_models" / "trip.safetensors")
    assert saved["modelspec.title"] == "Loom" and json.loads(saved["config"])["transformer"]["eps"] == 1e-5
    assert json.loads(saved["weightloom.kept_blocks"])["stacks"] == {"blocks": {"kept": [0, 2, 3], "depth": 4}}


def test_embeddings_experts_settings_lost_files_and_dynamic_vram(tmp_path):
    comfy = find_comfy()
    wan = models.wan(depth=len(FORMATS))
    written(tmp_path / "formats.safetensors", in_every_format())
    written(tmp_path / "wide.safetensors", wan)
    written(tmp_path / "lora.safetensors", wan_lora(wan))
    printed_in(comfy, Path(__file__).parent / "in_host" / "from_model.py", comfy, tmp_path)
