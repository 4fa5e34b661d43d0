import pytest
import torch
from diffusers import UNet2DModel
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from support.hub import downloaded
from support.tensors import assert_same, read_all
from weightloom import core


def loaded_whole(kind, folder):
    model, info = kind.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"] and not info["mismatched_keys"]
    return model


@pytest.mark.parametrize("format", ["safetensors", "pytorch"])
def test_a_merged_pruned_language_model_loads_in_transformers_and_speaks(format, tmp_path):
    base, instruct = (downloaded(f"HuggingFaceTB/SmolLM2-135M{suffix}") for suffix in ("", "-Instruct"))
    pruned = core.prune(core.merge([core.load(base), core.load(instruct)]), "0-14,16-29")
    folder = core.save(pruned, tmp_path / "smol", "100MB", format=format).path

    model = loaded_whole(AutoModelForCausalLM, folder)
    assert len(model.model.layers) == 29 and len(list(folder.glob("*-of-00003.*"))) == 3
    a, b = (read_all(it)["model.layers.16.mlp.up_proj.weight"].float() for it in (base, instruct))
    assert torch.equal(model.model.layers[15].mlp.up_proj.weight, ((a + b) / 2).bfloat16())
    tokenizer = AutoTokenizer.from_pretrained(folder)
    logits = model(**tokenizer("Monday, Tuesday, Wednesday, Thursday,", return_tensors="pt")).logits
    assert tokenizer.decode(logits[0, -1].argmax()) == " Friday"


def test_pruning_t5s_encoder_leaves_its_decoder_whole(tmp_path):
    pruned = core.prune(core.load(downloaded("google-t5/t5-small")), "0-3", "encoder.block")
    model, info = AutoModelForSeq2SeqLM.from_pretrained(
        core.save(pruned, tmp_path / "t5", as_folder=True).path, output_loading_info=True
    )
    assert (len(model.encoder.block), len(model.decoder.block)) == (4, 6) and not info["missing_keys"]


def test_a_cast_resharded_unet_loads_in_diffusers(tmp_path):
    source = downloaded("google/ddpm-cifar10-32")
    folder = core.save(core.cast(core.load(source), "fp16"), tmp_path / "ddpm", "20MB").path
    assert len(list(folder.glob("diffusion_pytorch_model-*-of-00004.safetensors"))) == 4
    original = UNet2DModel.from_pretrained(source).state_dict()
    ours = loaded_whole(UNet2DModel, folder).state_dict()
    assert_same({key: it.half() for key, it in ours.items()}, {key: it.half() for key, it in original.items()})
