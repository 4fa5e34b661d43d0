"""Converted LoRAs, judged by diffusers and PEFT."""

import copy

import diffusers
import pytest
import torch
from peft import LoraConfig, get_peft_model

from support.loras import lora_of, spelled
from support.tensors import lazy, real_values, relative_error
from support.twins.in_diffusers import twin
from weightloom import core

FAMILIES = {
    "wan": "Wan",
    "flux": "Flux",
    "flux2": "Flux.2",
    "chroma": "Chroma",
    "hunyuan_video": "HunyuanVideo",
    "ltxv": "LTXV",
    "lumina2": "Lumina 2",
    "z_image": "Z-Image",
    "qwen_image": "Qwen-Image",
    "sd1": "SD 1/2",
    "sdxl": "SDXL",
}


def fused_by_diffusers(name, lora):
    network = copy.deepcopy(twin(name).network)
    network.load_lora_adapter(lora, prefix="unet" if name.startswith("sd") else "transformer")
    network.fuse_lora()
    network.unload_lora()
    return network.state_dict()


def change(tuned, base):
    return torch.cat([(tuned[key] - tensor).flatten() for key, tensor in base.items()])


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow
def test_kohya_loras_merged_and_converted_give_diffusers_their_sum(name):
    base = twin(name).weights
    native = core.to_comfy_keys(lazy(base))
    weights = (key for key, it in native.tensors.items() if key in native.anatomy.block_of and len(it.shape) > 1)
    layers = {key.removesuffix(".weight"): native.tensors[key].shape for key in weights if key.endswith(".weight")}
    modules = spelled(layers, "lora_unet_", "_")
    a, b = lazy(lora_of("lora", modules)), lazy(lora_of("peft", dict(list(modules.items())[::2]), 500))
    expected = real_values(core.to_diffusers_keys(core.bake_lora(core.bake_lora(native, a, 0.5), b, -1)))

    converted = core.convert_lora(core.merge_loras([a, b], [0.5, -1]), "diffusers", FAMILIES[name])
    assert not converted.report.warnings
    assert (
        relative_error(change(fused_by_diffusers(name, core.to_tensors(converted)), base), change(expected, base))
        < 1e-5
    )


def test_an_extracted_lora_loads_in_the_wan_pipeline(tmp_path):
    base = twin("wan").weights
    tuned = dict(base)
    for key in ("blocks.0.attn1.to_q.weight", "blocks.1.ffn.net.2.weight", "proj_out.weight"):
        tuned[key] = base[key] + torch.randn(len(base[key]), 2) @ torch.randn(2, base[key].shape[1])
    with_biases = tuned | {key: base[key] + 1 for key in ("blocks.0.attn1.to_q.bias", "blocks.0.scale_shift_table")}
    models = [core.to_comfy_keys(lazy(it)) for it in (with_biases, base)]
    extracted = core.extract_lora(*models, 2, dtype="fp32", skip_unchanged=True)
    converted = core.convert_lora(extracted, "diffusers", "Wan")
    assert "Left out 2 modules" in converted.report.warnings[0]

    read = diffusers.loaders.WanLoraLoaderMixin.lora_state_dict(str(core.save(converted, tmp_path / "lora").path))
    assert relative_error(change(fused_by_diffusers("wan", read), base), change(tuned, base)) < 1e-4


def test_a_lora_that_peft_trained_goes_through_every_node(tmp_path):
    torch.manual_seed(0)
    base, x, context = twin("wan").weights, *(twin("wan").inputs[name] for name in ("x", "context"))
    config = LoraConfig(r=8, lora_alpha=4, target_modules=["to_q", "to_v", "ffn.net.2"], rank_pattern={"to_v": 4})
    network = get_peft_model(copy.deepcopy(twin("wan").network), config)
    optimizer, losses = torch.optim.Adam((it for it in network.parameters() if it.requires_grad), 0.01), []
    for _ in range(12):
        losses.append((network(x, torch.tensor([500.0]), context).sample - x).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]
    network.save_pretrained(tmp_path / "trained")
    trained, expected = core.load(tmp_path / "trained"), change(network.merge_and_unload().state_dict(), base)

    lora = core.convert_lora(trained, "kohya", "Wan")
    lora = core.resize_lora(core.merge_loras([lora, trained], [0.25, 0.75]), 8)
    native = core.to_comfy_keys(lazy(base))
    lora = core.extract_lora(core.bake_lora(native, lora), native, 8, dtype="fp32", skip_unchanged=True)
    assert core.compare(trained, lora).total.relative_error < 1e-4
    found = fused_by_diffusers("wan", core.to_tensors(core.convert_lora(lora, "diffusers", "Wan")))
    assert relative_error(change(found, base), expected) < 1e-4
