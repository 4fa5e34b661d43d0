"""A model that we do not know gets no family's name, and one that we know keeps its own."""

import pytest

from support import models
from support.layouts.networks import from_diffusers, from_transformers
from support.tensors import lazy
from weightloom import core
from weightloom.core.families import detect_family

TWO = {"num_layers": 2}
STREAMS = TWO | {"num_single_layers": 4}


def name_of(shapes):
    return detect_family({key: tuple(shape) for key, shape in shapes.items()}, None).name


@pytest.mark.parametrize(
    ("network", "config", "name"),
    [
        ("AllegroTransformer3DModel", TWO, "unknown"),
        ("NucleusMoEImageTransformer2DModel", {"num_layers": 8}, "unknown"),
        ("BriaFiboTransformer2DModel", STREAMS, "unknown"),
        ("FluxControlNetModel", STREAMS, "unknown"),
        ("FluxTransformer2DModel", STREAMS, "Flux"),
        ("HunyuanImageTransformer2DModel", STREAMS, "unknown"),
        ("LTX2VideoTransformer3DModel", TWO, "unknown"),
        ("Kandinsky6Transformer3DModel", {"num_visual_blocks": 2}, "unknown"),
        ("UNet3DConditionModel", {"layers_per_block": 1}, "UNet"),
        ("AutoencoderKLQwenImage21", {}, "VAE"),
    ],
)
def test_networks_of_diffusers(network, config, name):
    assert name_of(from_diffusers(network, **config)) == name


@pytest.mark.parametrize(
    ("network", "name"),
    [("Qwen3Model", "Qwen 3 1.7B"), ("Qwen3MoeModel", "language model"), ("Qwen3NextModel", "language model")],
)
def test_language_models_with_one_embedding(network, name):
    assert name_of(from_transformers(network, vocab_size=151936, hidden_size=2048, num_hidden_layers=4)) == name


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: core.prune(model, "0"),
        lambda model: core.select(model, "!blocks"),
        lambda model: core.select(model, "!ffn"),
        lambda model: core.quantize(model, "nvfp4"),
        lambda model: core.quantize(model, "Q8_0"),
    ],
)
def test_an_edited_model_keeps_its_family(edit, tmp_path):
    edited = edit(lazy(models.wan()))
    suffix = "gguf" if any(it.encoding == "Q8_0" for it in edited.tensors.values()) else "safetensors"
    saved = core.load(core.save(edited, tmp_path / f"edited.{suffix}").path)
    assert [it.family.name for it in saved.anatomy.components] == ["Wan"]


@pytest.mark.parametrize(("blocks", "name"), [(1, "Wan"), (8, "unknown")])
def test_a_stray_layer_is_let_pass_but_not_one_in_every_block(blocks, name):
    shapes = {key: tensor.shape for key, tensor in models.wan(depth=8).items()}
    assert name_of(shapes | {f"blocks.{index}.pose_attn.weight": (4, 4) for index in range(blocks)}) == name
