"""Every table, by values. Shapes alone would not show two layers that changed places."""

import re
from functools import cache

import pytest
import torch
from diffusers.loaders import single_file_utils

from support import models
from support.comfy import find_comfy, find_oldest_comfy
from support.tensors import assert_same, lazy, relative_error
from support.twins import answers_of
from support.twins.in_diffusers import TWINS, twin
from weightloom import core
from weightloom.core.families import FAMILIES, matching_families

each_twin = pytest.mark.parametrize("name", TWINS)
# What ComfyUI builds and never reads, and diffusers does not have.
NEVER_READ = {"y_embedder.y_embedding", "norm_final.weight"}
# The oldest ComfyUI calls the weights of these families' norms `scale`, and loads them by no other name.
WITH_SCALES = ["flux", "chroma", "hunyuan_video"]
# Without rotary positions, the norms of q and k may change places and give the same output.
CONVERTERS = {
    "wan_vace": single_file_utils.convert_wan_transformer_to_diffusers,
    "ltxv": single_file_utils.convert_ltx_transformer_checkpoint_to_diffusers,
    "sd3_5_medium": single_file_utils.convert_sd3_transformer_checkpoint_to_diffusers,
}
# The width of its embedding is enough to make it a CLIP-G.
_OF_G = {"text_model.embeddings.token_embedding.weight": (4, 1280), "text_projection.weight": (6, 8), "logit_scale": ()}
CLIP = models.clip() | models.random_tensors(_OF_G, 2, torch.float16)


@cache
def native(name):
    return core.to_tensors(core.to_comfy_keys(lazy(twin(name).weights)))


def forward_passes(names):
    return {name: {"weights": native(name), "inputs": twin(name).inputs} for name in names}


@cache
def checkpoints():
    """CLIP, put into OpenCLIP's places, and from there into the others. They go by ComfyUI's classes."""
    sdxl = core.combine(lazy(native("sdxl")), lazy(CLIP))
    open_clip = core.select(sdxl, "conditioner.embedders.1.*", strip_prefix=False)
    places = {
        "SD20": ("sd2_unclip", lazy(CLIP), "cond_stage_model.model."),
        "SDXLRefiner": ("sdxl", open_clip, "conditioner.embedders.0.model."),
        "SD3": ("sd3", open_clip, ""),
        "Stable_Cascade_C": ("sd3", core.select(sdxl, "conditioner.embedders.1.*"), "text_encoder.clip_g.transformer."),
    }
    others = {name: core.combine(lazy(native(model)), it, prefix=at) for name, (model, it, at) in places.items()}
    return {name: core.to_tensors(it) for name, it in ({"SDXL": sdxl} | others).items()}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    questions = forward_passes(TWINS) | {name: {"checkpoint": it} for name, it in checkpoints().items()}
    return answers_of(find_comfy(), questions, tmp_path_factory.mktemp("twins"))


def assert_agrees(name, answer):
    assert not {*answer["missing"], *answer["unexpected"]} - NEVER_READ, name
    assert relative_error(answer["output"], twin(name).output) < 1e-4, name


def test_every_table_has_a_twin():
    tested = [lazy(native(name)).anatomy.components[0].family.spelling for name in TWINS]
    assert [it.id for it in FAMILIES if it.kind == "diffusion" and it.spelling and it.spelling not in tested] == []


@each_twin
def test_each_side_is_of_one_family_with_the_same_table(name):
    (theirs,), (ours,) = (
        matching_families({key: it.shape for key, it in weights.items()}, None)
        for weights in (twin(name).weights, native(name))
    )
    assert theirs.spelling is ours.spelling and not ours.diffusers_names
    assert theirs.diffusers_names or sorted(native(name)) == sorted(twin(name).weights)


@each_twin
def test_comfyui_computes_what_diffusers_does(name, answers):
    assert_agrees(name, answers[name])


def test_so_does_the_oldest_comfyui(tmp_path):
    for name, answer in answers_of(find_oldest_comfy(), forward_passes(WITH_SCALES), tmp_path).items():
        assert_agrees(name, answer)


@pytest.mark.parametrize("name", CONVERTERS)
def test_the_converter_of_diffusers_undoes_ours(name):
    assert_same(CONVERTERS[name](dict(native(name))), twin(name).weights)


@each_twin
def test_the_way_back_gives_the_same_bits(name):
    """Also from a checkpoint that ComfyUI saved, where all norms have a `weight`."""
    assert_same(core.to_diffusers_keys(lazy(native(name))), twin(name).weights)
    saved = {"model.diffusion_model." + re.sub(r"\.scale$", ".weight", key): it for key, it in native(name).items()}
    assert_same(core.to_diffusers_keys(lazy(saved | models.prefixed("vae.", models.vae()))), twin(name).weights)


@each_twin
def test_a_lora_under_diffusers_names_lands_on_the_right_rows(name):
    """Whole numbers make the products exact."""
    weights, lora = twin(name).weights, {}
    for key, weight in weights.items():
        if key.endswith(".weight") and weight.ndim > 1:
            module = ("unet." if "conv_in.weight" in weights else "transformer.") + key.removesuffix(".weight")
            up, down = (torch.randint(1, 99, size).float() for size in ((len(weight), 1), (1, *weight.shape[1:])))
            lora |= {f"{module}.lora_B.weight": up, f"{module}.lora_A.weight": down}
            weights[key] = weight + (up @ down.flatten(1)).view(weight.shape)
    assert_same(core.bake_lora(lazy(native(name)), lazy(lora)), core.to_tensors(core.to_comfy_keys(lazy(weights))))


@pytest.mark.parametrize("model", ["SDXL", "SDXLRefiner", "SD20", "SD3", "Stable_Cascade_C"])
def test_comfyui_finds_the_clip_that_combine_was_given(model, answers):
    name = "clip_h." if model == "SD20" else "clip_g."
    inside = {key: it for key, it in CLIP.items() if key.endswith((".weight", ".bias"))}
    expected = models.prefixed(f"{name}transformer.", inside) | {f"{name}logit_scale": CLIP["logit_scale"]}
    assert_same(answers[model], expected)
