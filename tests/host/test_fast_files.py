"""Fast files in the real host. `support/fast_matmul.py` says what stands in for the card."""

import pytest
import torch

from support import models
from support.comfy import Failure, find_comfy, sample
from support.fast_matmul import predictions
from support.graphs import Graph
from support.tensors import assert_same, lazy, read_all, relative_error, written
from weightloom import core
from weightloom.core.ops.quantizing.matmul import is_fast

FORMATS = {"fp8_e4m3fn_scaled": 0.05, "mxfp8": 0.05, "nvfp4": 0.15}  # the most error


def loud_wan():
    """The same function as the usual one, but the inputs of each attention's `o` are far beyond the range of fp8."""
    factors = {"_attn.v.weight": 2**14, "_attn.v.bias": 2**14, "_attn.o.weight": 2**-14}
    wan = models.wan(depth=2)
    return {key: it * next((by for end, by in factors.items() if key.endswith(end)), 1) for key, it in wan.items()}


def calibrated(graph, loaded):
    sampler = graph[graph[sample(graph, graph.add("ToModel", loaded), "wan")[0]]["inputs"]["value"][0]]["inputs"]
    return graph.add("Calibrate", **{name: sampler[name] for name in ("model", "positive", "negative", "latent_image")})


def test_calibrated_files_take_the_fast_path_and_need_their_input_scales(comfy, tmp_path):
    graph = Graph()
    loaded = graph.load(comfy.add("diffusion_models/loud.safetensors", loud_wan()))
    profile = calibrated(graph, loaded)
    for format in FORMATS:
        fast = graph.add("Quantize", loaded, format=format, profile=profile, matmul="fast")
        graph.add("Save", fast, filename=f"fast_{format}")
    comfy.run(graph)
    files = [comfy.output / "diffusion_models" / f"fast_{format}.safetensors" for format in FORMATS]
    ones = {key: torch.ones(()) if "input" in key else it for key, it in read_all(files[0]).items()}
    others = [
        comfy.models / "diffusion_models" / "loud.safetensors",
        core.save(core.quantize(lazy(loud_wan()), "nvfp4"), tmp_path / "precise").path,
        written(tmp_path / "ones.safetensors", ones),
    ]

    torch.manual_seed(0)
    calls = [(torch.randn(1, 16, 2, 8, 8), torch.tensor([700.0]), torch.randn(1, 8, 4096))]
    *found, ((wanted,), _), (_, fast_unasked), ((unscaled,), _) = predictions(find_comfy(), files + others, calls)
    errors = [relative_error(output, wanted) for (output,), _ in found]
    assert all(error < most for error, most in zip(errors, FORMATS.values(), strict=True)), errors
    assert relative_error(unscaled, wanted) > 3 * errors[0] and not fast_unasked
    for file, (_, fast) in zip(files, found, strict=True):
        assert len(fast) >= 18 and set(fast) == {key for key, it in core.load(file).tensors.items() if is_fast(it)}


def test_a_release_with_some_fast_layers_samples_through_to_model_on_both_hosts(any_comfy):
    """0.3.64 reads no tags, so it gets the legacy layout."""
    precise = core.to_tensors(core.quantize(lazy(models.wan(depth=2))), "tagged")
    fast_tag = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
    mixed = precise | {"blocks.0.ffn.0.comfy_quant": fast_tag, "blocks.0.ffn.0.input_scale": torch.tensor(0.1)}
    graph = Graph()
    loaded = [
        graph.load(any_comfy.add(f"diffusion_models/some_fast_{n}.safetensors", it))
        for n, it in enumerate((precise, mixed))
    ]
    samples = [sample(graph, graph.add("ToModel", it), "wan") for it in loaded]
    run = any_comfy.run(graph)
    assert_same(*map(run.tensors, samples))


def test_the_oldest_host_saves_no_tags_unless_it_is_asked_to(oldest_comfy):
    def save(layout):
        graph = Graph()
        quantized = graph.add("Quantize", graph.load(plain), like=graph.load(tagged))
        saved = graph.add("Save", quantized, filename=f"like_{layout}", quant_layout=layout)
        return oldest_comfy.run(graph).text(saved)

    plain = oldest_comfy.add("diffusion_models/for_like.safetensors", models.wan(depth=1))
    release = core.to_tensors(core.quantize(lazy(models.wan(depth=1))), "tagged")
    tagged = oldest_comfy.add("diffusion_models/tagged_release.safetensors", release)
    with pytest.raises(Failure, match="`quant_layout` to `legacy`"):
        save("auto")
    assert "ComfyUI loads this as Wan" in save("legacy") and "may make noise" in save("tagged")


def test_a_format_that_only_newer_hosts_know_is_saved_with_a_warning(comfy):
    graph = Graph()
    loaded = graph.load(comfy.add("diffusion_models/for_w6a8.safetensors", models.wan(depth=1)))
    quantized = graph.add("Quantize", loaded, format="w6a8_int8")
    saved = graph.add("Save", quantized, filename="w6a8")
    run = comfy.run(graph)
    assert "newer than 0.33" in run.text(quantized)
    if "w6a8_int8" in (find_comfy() / "comfy" / "quant_ops.py").read_text(encoding="utf-8"):
        pytest.skip("this ComfyUI loads w6a8_int8")
    assert "This ComfyUI cannot load w6a8_int8" in run.text(saved)
