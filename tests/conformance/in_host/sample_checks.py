"""For each kind of trap, a small model with real values: saved, opened by the stock loader, and sampled."""

import math
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import comfy.sample
import comfy.sd
import torch
from diffusion_cases.case import Case
from diffusion_cases.unets import UNET, levels
from safetensors.torch import save_file

from weightloom import core
from weightloom.core.quant import CODECS
from weightloom.core.steps.snapping import Rounding
from weightloom.host.comfy.trials.verdict import checks_for, verdict


@dataclass
class Trap:
    model: Case
    format: str
    context: int
    latent: tuple
    bait: str = ""  # the end of the keys that a careless tool would quantize too
    prefix: str = ""
    beside: str = ""  # a key of another component


ONE_LEVEL = UNET | levels(320, [1], [1], 1, res_blocks=1)
MESH = {"hidden_size": 128, "num_heads": 16}
CASES = {
    "the detector reads a width": Trap(
        Case("SD15", **ONE_LEVEL), "nvfp4", 768, (1, 4, 8, 8), "attn2.to_k.weight", "model.diffusion_model."
    ),
    "the detector reads values": Trap(Case("SD20", **ONE_LEVEL), "fp8_e4m3fn_scaled", 1024, (1, 4, 8, 8)),
    "a bare parameter drops its scale": Trap(
        Case("Hunyuan3Dv2_1", depth=7, guidance_cond_proj_dim=None, **MESH),
        "fp8_e4m3fn_scaled",
        1024,
        (1, 64, 16),
        "moe.gate.weight",
    ),
    "the model lies beside a conditioner": Trap(
        Case("Hunyuan3Dv2", depth=2, depth_single_blocks=2, context_in_dim=64, **MESH),
        "fp8_e4m3fn_scaled",
        64,
        (1, 64, 16),
        prefix="model.",
        beside="conditioner.main_image_encoder.model.encoder.layer.0.mlp.weights_in.weight",
    ),
}
MOST_ERROR = {"fp8_e4m3fn_scaled": 0.1, "nvfp4": 0.2}
FOLDER = tempfile.TemporaryDirectory()


def random_like(key, blank, generator):
    noise = torch.randn(blank.shape, generator=generator)
    if blank.ndim > 1:
        return noise / math.sqrt(math.prod(blank.shape[1:]))
    return 0.05 * noise + key.endswith((".weight", ".scale"))


@lru_cache(1)
def source(name):
    trap, generator, path = CASES[name], torch.Generator().manual_seed(0), Path(FOLDER.name, f"{name}.safetensors")
    tensors = {trap.prefix + key: random_like(key, it, generator).bfloat16() for key, it in trap.model.build().items()}
    save_file(tensors | ({trap.beside: torch.ones(32, 32)} if trap.beside else {}), path)
    return core.load(path), sample(path, trap)


@torch.inference_mode()
def sample(path, trap):
    generator = torch.Generator().manual_seed(1)
    prompt = [[torch.randn(1, 8, trap.context, generator=generator), {}]]
    noise, model = torch.randn(trap.latent, generator=generator), comfy.sd.load_diffusion_model(str(path))
    return comfy.sample.sample(model, noise, 2, 1, "euler", "simple", prompt, prompt, 0 * noise, disable_pbar=True)


def it_samples_as_the_unquantized_one_does(name):
    trap, (model, expected) = CASES[name], source(name)
    quantized = core.quantize(model, trap.format)
    assert "ComfyUI loads this" in str(verdict(quantized, stops=True))
    found = sample(core.save(quantized, Path(FOLDER.name, "quantized")).path, trap)
    error = float((found - expected).norm() / expected.norm())
    print(f"{name}, {trap.format}: {error:.2%}", file=sys.stderr)
    assert 0 < error < MOST_ERROR[trap.format], error


def the_trial_alone_finds_the_layers_to_blame(name):
    trap, (model, _) = CASES[name], source(name)
    bait = [key for key in model.tensors if trap.bait and key.endswith(trap.bait)]
    if not bait:
        return
    taken = {key: CODECS[trap.format].quantize(model.tensors[key], Rounding("auto", key, "")) for key in bait}
    careless = replace(model, tensors={**core.quantize(model, trap.format).tensors, **taken})
    (check,) = checks_for(careless)
    blamed = {key for _, key in check.ruined_layers}
    assert blamed and blamed <= set(bait), (blamed, check.outcome)


CHECKS = (it_samples_as_the_unquantized_one_does, the_trial_alone_finds_the_layers_to_blame)


def uncovered():
    return set()
