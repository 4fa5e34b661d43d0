"""Sweeps through ComfyUI's own lists, against its stock nodes."""

import base64
import io
import json
import re
import shutil
import subprocess

import pytest
import torch
from PIL import Image

from support import models
from support.comfy import Failure, sample
from support.graphs import Graph
from support.loras import wan_lora
from support.tensors import assert_same, metadata_of, read_all
from weightloom.cli.main import main

SAMPLING = {"seed": 1, "steps": 2, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}


def pair(server, graph, depth=2):
    names = (server.add(f"diffusion_models/swept_{depth}_{n}.safetensors", models.wan(n, depth)) for n in (0, 1))
    return dict(zip(("state_dict_a", "state_dict_b"), map(graph.load, names), strict=True))


def grid_of(graph, state_dict, **settings):
    inputs = graph.stock("ProbeInputs", width=4096, pooled=0, shape="1,16,2,8,8")
    wires = {"positive": inputs, "negative": inputs, "latent_image": [inputs[0], 1]}
    return graph.add("SampleGrid", state_dict, **wires, **SAMPLING | settings)


def kept(graph, node, slot):
    return graph.stock("ProbeKeep", value=[node[0], slot])


def test_each_cell_is_what_ksampler_makes_of_that_merge_alone(any_comfy):
    graph = Graph()
    both, sweep = pair(any_comfy, graph), graph.add("Sweep", x="0.25 to 0.75 in 3", y="linear, slerp")
    blend = graph.add("Blend", **both, share_b=sweep, method=[sweep[0], 1])
    grid = grid_of(graph, blend, vae=(vae := graph.stock("ProbeVae")))
    sheet, images, latents = (kept(graph, grid, slot) for slot in range(3))
    cells = [(share, method) for method in ("linear", "slerp") for share in (0.25, 0.5, 0.75)]
    alone = [
        sample(graph, graph.add("ToModel", graph.add("Blend", **both, share_b=x, method=y)), "wan") for x, y in cells
    ]
    decoded = kept(graph, graph.stock("VAEDecode", vae=vae, samples=graph[alone[-1][0]]["inputs"]["value"]), 0)
    run = any_comfy.run(graph)

    assert_same(dict(enumerate(run.each(latents))), {n: run.each(it)[0] for n, it in enumerate(alone)})
    assert torch.equal(run.each(images)[-1], run.each(decoded)[0])
    assert [text.split("\n")[0].split(None, 1)[1] for text in run.outputs[blend[0]]["text"]] == [
        f"share_b = {x}, method = {y}" for x, y in cells
    ]
    (picture,) = run.each(sheet)[0]
    for place, frames in enumerate(run.each(images)):  # counted from the corner that has no captions
        bottom, right = -4 - 132 * (1 - place // 3), -4 - 132 * (2 - place % 3)
        torch.testing.assert_close(picture[bottom - 128 : bottom, right - 128 : right], frames[1], atol=0.002, rtol=0)
    assert picture[: -2 * 132].min() < 0.2 and picture[:, : -3 * 132].min() < 0.2


def test_a_plain_model_and_another_packs_list_give_latents_without_a_vae(comfy):
    graph = Graph()
    a, b = pair(comfy, graph).values()
    single, listed = grid_of(graph, a), grid_of(graph, graph.stock("ProbeList", first=b, second=a))
    nodes = kept(graph, single, 2), kept(graph, listed, 2), sample(graph, graph.add("ToModel", a), "wan")
    run = comfy.run(graph)
    (one,), (other, second), (expected,) = map(run.each, nodes)
    assert torch.equal(one, expected) and torch.equal(second, expected) and not torch.equal(other, expected)
    assert "rough previews" in run.text(single)


def test_models_are_freed_one_by_one_and_on_cancel(comfy):
    def models_alive(after):
        graph = Graph()
        probe = graph.stock("ProbeModelsAlive", round=after)
        return int(comfy.run(graph).tensors(probe)["count"])

    comfy.call("/free", {"unload_models": True, "free_memory": True})
    before, graph = models_alive(0), Graph()
    sweep = graph.add("Sweep", x="0.1, 0.2, 0.3", y="2, 9000")
    vae = graph.stock("ProbeVae")
    kept(
        graph, grid_of(graph, graph.add("Blend", **pair(comfy, graph), share_b=sweep), steps=[sweep[0], 1], vae=vae), 0
    )
    seen, job = comfy.log().count("ProbeVae sees"), comfy.queue(graph)
    comfy.wait_until(lambda: "/9000" in comfy.log())
    comfy.call("/interrupt", {})
    assert "execution_interrupted" in comfy.finish(job).events
    counts = [int(line.split()[2]) for line in comfy.log().splitlines() if line.startswith("ProbeVae sees")][seen:]
    assert len(counts) == 3 and max(counts) <= before + 1 and models_alive(1) <= before


@pytest.mark.parametrize(
    ("name", "x", "words"), [("cfg", "1, 200", "0 to 100"), ("sampler_name", "euler, eular", "euler")]
)
def test_a_value_is_checked_against_a_stock_input_before_any_work(any_comfy, name, x, words):
    graph = Graph()
    latent = sample(graph, graph.add("ToModel", pair(any_comfy, graph)["state_dict_a"]), "wan")
    graph[graph[latent[0]]["inputs"]["value"][0]]["inputs"][name] = sweep = graph.add("Sweep", x=x)
    with pytest.raises(Failure, match=f"does not fit `{name}` of KSampler.*{words}") as failure:
        any_comfy.run(graph)
    assert failure.value.node == sweep[0]


def test_each_file_replays_to_itself_with_its_thumbnail(any_comfy, tmp_path):
    graph = Graph()
    sweep = graph.add("Sweep", x="GRAD_V\nblocks.0 = 1; head = 0.2")
    mixed = graph.add("Blend", **pair(any_comfy, graph), share_b=graph.add("BlockWeights", rules=sweep))
    picture = graph.stock("EmptyImage", width=1024, height=512, batch_size=2, color=0x2060C0)
    save = graph.add("Save", graph.add("Metadata", mixed, title="Mine", thumbnail=picture), filename="swept/{model}")
    assert "2 files in output/swept" in any_comfy.run(graph).text(save)
    paths = sorted((any_comfy.output / "swept").iterdir())
    assert [it.stem for it in paths] == ["swept_2_0_GRAD_V", "swept_2_0_blocks.0_1_head_0.2"]
    for path in paths:
        assert main(["run", str(path), "--models", str(any_comfy.models), "--output", str(tmp_path)]) == 0
        assert_same(read_all(tmp_path / "swept" / path.name), read_all(path))
        address = metadata_of(tmp_path / "swept" / path.name)["modelspec.thumbnail"]
        small = Image.open(io.BytesIO(base64.b64decode(address.removeprefix("data:image/jpeg;base64,"))))
        assert small.size == (256, 128) and small.getpixel((9, 9)) == pytest.approx((0x20, 0x60, 0xC0), abs=3)

    any_comfy.run(json.loads(metadata_of(paths[0])["prompt"]))
    (again,) = set((any_comfy.output / "swept").iterdir()) - set(paths)
    assert_same(read_all(again), read_all(paths[0]))


def test_a_sweep_of_a_folder_notices_a_new_model(comfy):
    graph = Graph()
    shown = graph.add("Inspect", graph.load(graph.add("Sweep", x="vae/swept/*")))
    for count in (1, 2):
        comfy.add(f"vae/swept/{count}.safetensors", models.vae())
        assert len(comfy.run(graph).outputs[shown[0]]["text"]) == count


def test_a_wire_that_was_moved_is_checked_and_a_text_input_gets_text(any_comfy):
    graph = Graph()
    sweep = graph.add("Sweep", x="0.5, 6")
    joined = graph.stock("StringConcatenate", string_a=sweep, string_b="x", delimiter="")
    shown = graph.stock("PreviewAny", source=joined)
    assert any_comfy.run(graph).outputs[shown[0]]["text"] == ["0.5x", "6x"]
    graph[joined[0]]["inputs"]["string_a"] = ""
    kept(
        graph,
        graph.stock(
            "BasicScheduler",
            model=graph.add("ToModel", pair(any_comfy, graph)["state_dict_a"]),
            scheduler="simple",
            steps=2,
            denoise=sweep,
        ),
        0,
    )
    with pytest.raises(Failure, match="`6` in `x` does not fit `denoise`"):
        any_comfy.run(graph)


def test_one_wire_gives_another_packs_number_a_number_and_our_text_the_text(any_comfy):
    graph = Graph()
    sweep, source = graph.add("Sweep", x="007, 1e1"), graph.load(any_comfy.add("vae/typed.safetensors", models.vae()))
    picture = graph.stock("EmptyImage", width=sweep, height=4, batch_size=1, color=0)
    graph.add("Save", graph.add("Metadata", source, title=sweep, thumbnail=picture), filename="typed/{x}")
    any_comfy.run(graph)
    for text, number in (("007", 7), ("1e1", 10)):
        metadata = metadata_of(any_comfy.output / "typed" / f"{text}.safetensors")
        pinned = json.loads(metadata["prompt"])
        assert metadata["modelspec.title"] == pinned["4"]["inputs"]["title"] == text
        assert repr(pinned["3"]["inputs"]["width"]) == repr(number)


def users_chain(server, graph, model):
    lora = server.add("loras/chain.safetensors", wan_lora(models.wan(depth=2))).removeprefix("loras/")
    with_lora = graph.stock("LoraLoaderModelOnly", model=model, lora_name=lora, strength_model=0.7)
    return graph.stock("ModelSamplingSD3", model=with_lora, shift=2.5)


def test_a_cell_is_the_picture_of_the_users_own_chain_and_custom_sampler(any_comfy):
    graph = Graph()
    both, vae = pair(any_comfy, graph), graph.stock("ProbeVae")
    inputs = graph.stock("ProbeInputs", width=4096, pooled=0, shape="1,16,2,8,8")
    sampler = graph.stock("KSamplerSelect", sampler_name="euler_ancestral")
    other = any_comfy.add("diffusion_models/chain.safetensors", models.wan(9, depth=2)).partition("/")[2]
    chain = users_chain(any_comfy, graph, graph.stock("UNETLoader", unet_name=other, weight_dtype="default"))
    sigmas = graph.stock("BasicScheduler", model=chain, scheduler="beta", steps=3, denoise=1)

    def by_hand(state_dict):
        model = users_chain(any_comfy, graph, graph.add("ToModel", state_dict))
        guider = graph.stock("BasicGuider", model=model, conditioning=inputs)
        wires = {"noise": graph.stock("RandomNoise", noise_seed=1), "guider": guider, "latent_image": [inputs[0], 1]}
        latent = graph.stock("SamplerCustomAdvanced", **wires, sampler=sampler, sigmas=sigmas)
        return graph.stock("VAEDecode", vae=vae, samples=latent)

    swept = graph.add("Blend", **both, share_b=graph.add("Sweep", x="0, 0.6"))
    custom = {"patches_from": chain, "vae": vae, "reference": both["state_dict_a"]}
    grid = grid_of(graph, swept, **custom, sampler=sampler, sigmas=sigmas)
    only_sampler = grid_of(graph, swept, **custom, sampler=sampler, scheduler="beta", steps=3)
    pictures = [by_hand(graph.add("Blend", **both, share_b=it)) for it in (0, 0.6)]
    laid_out = graph.add("PictureGrid", images=by_hand(swept), reference=pictures[0])
    nodes = [kept(graph, grid, 1), kept(graph, only_sampler, 1), kept(graph, laid_out, 0)]
    alone = [kept(graph, it, 0) for it in pictures]
    run = any_comfy.run(graph)

    wanted = [run.each(it)[0] for it in alone]
    for node in nodes[:2]:
        assert_same(dict(enumerate(run.each(node))), dict(enumerate(wanted)))
    off = 100 * float((wanted[1] - wanted[0]).square().mean().sqrt())
    size = (any_comfy.models / "diffusion_models/swept_2_0.safetensors").stat().st_size
    for node in (grid, laid_out):
        rows = re.findall(r"share_b = (\S+) +(\S+)% off, (\S+) MB", run.text(node))
        assert [float(it) for row in rows for it in row] == pytest.approx(
            [0, 0, size / 1e6, 0.6, off, size / 1e6], 0.01
        )
    (clip,) = run.each(nodes[2])
    assert len(clip) == len(wanted[1]) == 2
    assert any(torch.allclose(clip[:, y : y + 128, -132:-4], wanted[1], atol=0.002) for y in range(60))


def test_a_model_of_the_wrong_family_and_a_patch_tied_to_its_model_get_our_message(comfy):
    flux = comfy.add("diffusion_models/wrong_family.safetensors", models.flux())
    lora = comfy.add("loras/bypass.safetensors", wan_lora(models.wan(depth=2))).partition("/")[2]

    def message(source=None, tie=None, **settings):
        graph = Graph()
        wan = pair(comfy, graph)["state_dict_a"]
        chain = graph.add("ToModel", graph.load(source) if source else wan)
        patches = {"patches_from": graph.stock(tie, model=chain, **settings) if tie else chain} if source or tie else {}
        kept(graph, grid_of(graph, wan if patches else graph.load(flux), **patches), 0)
        with pytest.raises(Failure) as failure:
            comfy.run(graph)
        return failure.value.message

    assert "wrong_family.safetensors (Flux) does not work with the prompts" in message()
    assert "for WAN21_T2V, and the model in `patches_from` for Flux" in message(flux)
    assert "tied its patch" in message(tie="LoraLoaderBypassModelOnly", lora_name=lora, strength_model=1)
    assert "tied its patch" in message(tie="ProbeOwnBlock")


def test_labels_are_drawn_in_any_script_that_has_a_font(comfy):
    def sheet(text):
        graph = Graph()
        picture = graph.stock("ProbePictureOf", text=graph.add("Sweep", x=text))
        node = kept(graph, graph.add("PictureGrid", images=picture), 0)
        return comfy.run(graph).each(node)[0]

    listed = shutil.which("fc-list") and subprocess.check_output(["fc-list", ":charset=416 44f"])
    if not listed:
        pytest.skip("no font for Cyrillic is installed")
    assert not torch.equal(sheet("Жук"), sheet("Яма"))  # a font without them would draw three boxes for both


def test_a_sweep_that_is_run_again_saves_only_what_is_missing(comfy):
    graph = Graph()
    blend = graph.add("Blend", **pair(comfy, graph), share_b=graph.add("Sweep", x="0.1, 0.2, 0.3"))
    graph.add("Save", graph.add("Cast", blend), filename="resumed/m")
    comfy.run(graph)
    paths = sorted((comfy.output / "resumed").iterdir())
    paths[1].unlink()
    comfy.run(graph)
    assert sorted((comfy.output / "resumed").iterdir()) == paths and len(paths) == 3
