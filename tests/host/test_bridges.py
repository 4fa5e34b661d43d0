"""Each bridge against the stock loader on the saved file."""

import os
import sys
from copy import deepcopy
from pathlib import Path

import pytest
import torch

from support import models
from support.comfy import Failure, sample
from support.graphs import Graph
from support.layouts import sparse_file
from support.loras import lora_of, wan_lora
from support.tensors import lazy, read_all, relative_error
from support.tiers import full_tier_only
from weightloom import core
from weightloom.cli.demo.random_wan import wan_shapes


def assert_equal_outputs(server, graph, *pairs):
    run = server.run(graph)
    for ours, stock in pairs:
        ours, stock = (run.tensors(node)["samples"] for node in (ours, stock))
        assert torch.equal(ours, stock) and ours.isfinite().all() and ours.std() > 0
    return run


@pytest.fixture(scope="module")
def full_checkpoint():
    full_tier_only()
    return models.loadable_checkpoint()


def picture(graph, model, clip, vae):
    text = graph.stock("CLIPTextEncode", clip=clip, text="a loom")
    latent = graph[sample(graph, model, "unet", text)[0]]["inputs"]["value"]
    return graph.stock("ProbeKeep", value=graph.stock("VAEDecode", samples=latent, vae=vae))


def outputs(node):
    return [[node[0], slot] for slot in range(3)]


def test_a_checkpoint_in_and_out(any_comfy, full_checkpoint):
    name, graph = any_comfy.add("checkpoints/sd.safetensors", full_checkpoint), Graph()
    loaded, stock = graph.load(name), outputs(graph.stock("CheckpointLoaderSimple", ckpt_name="sd.safetensors"))
    expected = picture(graph, *stock)
    apart = [graph.add(bridge, loaded) for bridge in ("ToModel", "ToClip", "ToVae")]
    again = graph.add("FromModel", **dict(zip(("model", "clip", "vae"), stock, strict=True)))
    compared = graph.add("Compare", state_dict_a=loaded, state_dict_b=again, keys="@diffusion, @text")
    run = assert_equal_outputs(
        any_comfy,
        graph,
        *(
            (picture(graph, *parts), expected)
            for parts in (apart, *(outputs(graph.add("ToCheckpoint", it)) for it in (loaded, again)))
        ),
    )
    assert "Differing  0 of" in run.text(compared) and "Only in A" not in run.text(compared)


def test_a_text_encoder_lora_is_baked_and_extracted_as_the_stock_loader_applies_it(comfy, full_checkpoint):
    name, graph = comfy.add("checkpoints/sd_lora.safetensors", full_checkpoint), Graph()
    modules = {
        "lora_te_text_model_encoder_layers_3_mlp_fc1": (3072, 768),
        "lora_unet_input_blocks_1_1_proj_in": (320, 320, 1, 1),
    }
    comfy.add("loras/both.safetensors", lora_of("lora", modules))
    baked = graph.add("BakeLora", graph.load(name), lora=graph.load("loras/both.safetensors"))
    graph.add(
        "Save",
        graph.add("ExtractLora", tuned=baked, base=["1", 0], rank=3, keys="layers.3, proj_in", dtype="fp32"),
        filename="extracted",
    )
    comfy.run(graph)

    model, clip, _ = outputs(graph.stock("CheckpointLoaderSimple", ckpt_name="sd_lora.safetensors"))
    comparisons = []
    for lora in ("both", "extracted"):
        patched = graph.stock(
            "LoraLoader", model=model, clip=clip, lora_name=f"{lora}.safetensors", strength_model=1, strength_clip=1
        )
        stock = graph.add("FromModel", model=patched, clip=[patched[0], 1])
        comparisons.append(graph.add("Compare", state_dict_a=baked, state_dict_b=stock, keys="layers.3, proj_in"))
    run = comfy.run(graph)
    assert all(float(run.text(it).split("error ")[1].split("%")[0]) < 1e-3 for it in comparisons)


def test_to_clip_with_t5_in_plain_fp8(any_comfy):
    graph = Graph()
    t5 = graph.load(any_comfy.add("text_encoders/t5.safetensors", models.t5(depth=12, d=768, words=32128, heads=12)))
    t5 = graph.add("Cast", t5, dtype="fp8_e4m3fn")
    graph.add("Save", t5, filename="t5_fp8")
    any_comfy.run(graph)
    clips = (
        graph.add("ToClip", t5, type="stable_audio"),
        graph.stock("CLIPLoader", clip_name="t5_fp8.safetensors", type="stable_audio"),
    )
    assert_equal_outputs(
        any_comfy,
        graph,
        [graph.stock("ProbeKeep", value=graph.stock("CLIPTextEncode", clip=it, text="a loom")) for it in clips],
    )


@pytest.mark.parametrize(
    ("bridge", "key", "shape", "words"),
    [
        (
            "ToModel",
            "model.diffusion_model.input_blocks.1.1.transformer_blocks.0.ff.net.2.weight",
            None,
            "lacks 1 weight",
        ),
        ("ToModel", "model.diffusion_model.time_embed.2.weight", (3, 3), r"is \[3, 3\], not \[1280, 1280\]"),
        *(
            (bridge, "cond_stage_model.transformer.text_model.encoder.layers.5.mlp.fc2.bias", None, "lacks 1 weight")
            for bridge in ("ToClip", "ToCheckpoint")
        ),
        ("ToClip", "cond_stage_model.transformer.text_model.encoder.layers.5.mlp.fc2.weight", (3, 3), r"is \[3, 3\]"),
        *(
            (bridge, "first_stage_model.decoder.conv_out.bias", None, "lacks 1 weight")
            for bridge in ("ToVae", "ToCheckpoint")
        ),
        ("ToVae", "first_stage_model.encoder.conv_in.weight", (3, 3), r"is \[3, 3\]"),
    ],
)
def test_a_missing_or_misshapen_weight_stops_with_its_name(any_comfy, full_checkpoint, bridge, key, shape, words):
    if not (any_comfy.models / "checkpoints" / "whole.safetensors").exists():
        any_comfy.add("checkpoints/whole.safetensors", full_checkpoint)
    graph = Graph()
    damaged = graph.add("Select", graph.load("checkpoints/whole.safetensors"), keys=f"!{key}")
    if shape:
        odd = graph.load(any_comfy.add("checkpoints/odd.safetensors", {key: torch.ones(shape)}))
        damaged = graph.add("Combine", damaged, addition=odd, mode="add_keys")
    graph.stock("ProbeMemory", after=graph.add(bridge, damaged), round=0)
    with pytest.raises(Failure, match=words) as failure:
        any_comfy.run(graph)
    assert ".".join(key.split(".")[-2:]) in failure.value.message


def test_inspect_and_save_give_the_hosts_verdict(any_comfy):
    graph = Graph()
    wan = graph.load(any_comfy.add("diffusion_models/verdict.safetensors", models.wan(depth=16)))
    good = graph.add("Inspect", wan), graph.add("Save", wan, filename="verdict_out")
    holed = graph.add("Inspect", graph.add("Select", wan, keys="!blocks.3.ffn.2.bias"))
    unknown = graph.add("Inspect", graph.add("Select", wan, keys="blocks"))
    run = any_comfy.run(graph)
    assert all("ComfyUI loads this as Wan 2.1, 16 blocks" in run.text(node) for node in good)
    assert "lacks 1 weight: blocks.3.ffn.2.bias" in run.text(holed) and "does not recognise" in run.text(unknown)


def test_loras_and_deep_clones_work_on_our_model_and_change_nothing_that_is_held(comfy):
    comfy.add("loras/on_ours.safetensors", wan_lora(models.wan()))
    graph = Graph()
    held = graph.add(
        "Hold", graph.add("Quantize", graph.load(comfy.add("diffusion_models/held.safetensors", models.wan())))
    )
    graph.add("Save", held, filename="held_before")
    comfy.run(graph)

    def with_lora(model):
        return graph.stock("LoraLoaderModelOnly", model=model, lora_name="on_ours.safetensors", strength_model=1)

    ours, stock = (
        graph.add("ToModel", held),
        graph.stock("UNETLoader", unet_name="held_before.safetensors", weight_dtype="default"),
    )
    expected = sample(graph, with_lora(stock), "wan")
    assert_equal_outputs(
        comfy,
        graph,
        *(
            (sample(graph, it, "wan"), expected)
            for it in (with_lora(ours), graph.stock("ProbeDeepClone", model=with_lora(ours)))
        ),
    )
    graph.add("Save", held, filename="held_after")
    comfy.run(graph)
    before, after = (
        read_all(comfy.output / "diffusion_models" / f"held_{when}.safetensors") for when in ("before", "after")
    )
    assert all(torch.equal(before[key].float(), after[key].float()) for key in before)


def test_hooks_work_on_our_model(comfy):
    comfy.add("loras/hook.safetensors", wan_lora(models.wan()))
    graph = Graph()
    ours = graph.add("ToModel", graph.load(comfy.add("diffusion_models/hooked.safetensors", models.wan())))
    hook = graph.stock("CreateHookLoraModelOnly", lora_name="hook.safetensors", strength_model=1)
    prompt = graph.stock("ProbeInputs", width=4096, pooled=0, shape="1")
    hooked = graph.stock("ConditioningSetProperties", cond_NEW=prompt, strength=1, set_cond_area="default", hooks=hook)
    stock = graph.stock("UNETLoader", unet_name="hooked.safetensors", weight_dtype="default")
    latents = [sample(graph, model, "wan", hooked) for model in (ours, stock)]
    run = assert_equal_outputs(comfy, graph, latents)
    assert relative_error(run.tensors(latents[0])["samples"], comfy.sample_file("hooked.safetensors", "wan")) > 0.05


def test_changing_a_weight_reruns_only_what_follows_and_memory_stays_level(comfy_with_flags):
    """With the classic cache: the default one keeps old results on purpose, until RAM runs short."""
    server, graph, used = comfy_with_flags, Graph(), []
    a, b = (graph.load(server.add(f"diffusion_models/{n}.safetensors", models.wan(n, depth=24))) for n in (0, 1))
    merged = graph.add("Merge", state_dict_1=graph.add("Hold", a), state_dict_2=b)
    latent = graph[sample(graph, graph.add("ToModel", merged), "wan")[0]]["inputs"]["value"]
    probe = graph.stock("ProbeMemory", after=latent, round=0)
    for round in range(12):
        graph[merged[0]]["inputs"]["weight_2"] = 1 + round / 10
        run = server.run(graph)
        used.append(int(run.tensors(probe)["bytes"]))
        assert not round or ({"1", "2", "3"} <= run.cached and merged[0] not in run.cached)
    one_model = 4 * sum(tensor.numel() for tensor in models.wan(depth=24).values())
    assert min(used[-3:]) - max(used[:3]) < 2 * one_model


def temporary_files(server):
    """They have no names, so they are found among the server's descriptors."""
    links = (it for it in Path(f"/proc/{server.process.pid}/fd").iterdir() if it.exists())
    return {it.stat().st_ino for it in links if os.readlink(it).startswith(str(server.base / "temp"))}


@pytest.mark.skipif(sys.platform != "linux", reason="it looks into /proc")
def test_twenty_changes_of_a_ratio_leave_one_temporary_file(comfy):
    """The host keeps quantized weights as it is given them, and its default cache keeps old models."""
    comfy.add("loras/on_ratios.safetensors", wan_lora(models.wan()))
    graph = Graph()
    a, b = (graph.load(comfy.add(f"diffusion_models/ratio_{n}.safetensors", models.wan(n))) for n in (0, 1))
    blend = graph.add("Blend", state_dict_a=a, state_dict_b=b)
    model = graph.add("ToModel", graph.add("Quantize", blend))
    model = graph.stock("LoraLoaderModelOnly", model=model, lora_name="on_ratios.safetensors", strength_model=1)
    sample(graph, model, "wan")
    for change in range(20):
        graph[blend[0]]["inputs"]["share_b"] = (1 + change) / 21
        run = comfy.run(graph)
        assert len(temporary_files(comfy)) == 1 and (not change or {a[0], b[0]} <= run.cached)


@pytest.mark.skipif(sys.platform != "linux", reason="Windows refuses the writer")
def test_a_model_that_is_lost_to_a_writer_is_never_sampled(comfy):
    """The writer changes nothing, so the host would take the lost model from its cache."""
    graph, path = Graph(), comfy.models / "diffusion_models/lost.safetensors"
    core.save(core.quantize(lazy(models.wan())), path)
    model = graph.add("ToModel", graph.load("diffusion_models/lost.safetensors"))
    spoiled = deepcopy(graph)
    sample(spoiled, spoiled.stock("ProbeOpenedForWriting", model=model, path=str(path)), "wan")
    assert "execution_interrupted" in comfy.run(spoiled).events and "a copy needs" in comfy.log()
    ours = sample(graph, model, "wan")
    assert torch.equal(comfy.run(graph).tensors(ours)["samples"], comfy.sample_file(path.name, "wan"))


@pytest.mark.parametrize(("node", "words"), [("ToModel", "ComfyUI would need"), ("Hold", "Holding")])
def test_too_little_ram_stops_before_the_work(any_comfy, node, words):
    graph, shapes = Graph(), wan_shapes(2, 65536, 1024)
    shapes |= {key: tuple(2**22 if size == 1024 else size for size in it) for key, it in shapes.items()}
    (any_comfy.models / "diffusion_models").mkdir(parents=True, exist_ok=True)
    path = sparse_file(
        any_comfy.models / "diffusion_models/vast.safetensors", {k: ("BF16", it) for k, it in shapes.items()}
    )
    graph.stock("ProbeMemory", after=graph.add(node, graph.load("diffusion_models/vast.safetensors")), round=0)
    with pytest.raises(Failure, match=rf"{words} .*\d TB of RAM.* this computer has [\d.]+ GB"):
        any_comfy.run(graph)
    path.unlink()
