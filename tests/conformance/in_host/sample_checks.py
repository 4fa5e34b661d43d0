"""For each kind of trap, a small model with real values: saved, opened by the stock loader, and sampled."""

import math
import re
import sys
import tempfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from unittest.mock import patch

import comfy.sample
import comfy.sd
import torch
from diffusion_cases.case import Case
from diffusion_cases.unets import UNET, levels
from safetensors.torch import save_file

from weightloom import core
from weightloom.host.comfy.trials.verdict import verdict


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


def error_of(model, trap, expected):
    found = sample(core.save(model, Path(FOLDER.name, "quantized")).path, trap)
    return float((found - expected).norm() / expected.norm())


def it_samples_as_the_unquantized_one_does(name):
    trap, (model, expected) = CASES[name], source(name)
    quantized = core.quantize(model, trap.format)
    assert "ComfyUI loads this" in str(verdict(quantized, stops=True))
    error = error_of(quantized, trap, expected)
    print(f"{name}, {trap.format}: {error:.2%}", file=sys.stderr)
    assert 0 < error < MOST_ERROR[trap.format], error


def were_its_family_new_to_us_the_host_would_stop_the_save(name):
    trap, (_, expected) = CASES[name], source(name)
    if not trap.bait:
        return
    with patch("weightloom.core.families.FAMILIES", ()):
        model = core.load(Path(FOLDER.name, f"{name}.safetensors"))
        careless, message = core.quantize(model, trap.format), ""
        assert "could not check" in str(careless.report)
        try:
            verdict(careless, stops=True)
        except core.WeightloomError as error:
            message = str(error)
        assert trap.bait in message and "Nothing was written" in message, message
        mended = core.quantize(model, trap.format, re.search("`(!.*?)` in `keys`", message)[1])
        assert "ComfyUI loads this" in str(verdict(mended, stops=True))
        assert error_of(mended, trap, expected) < MOST_ERROR[trap.format]


CHECKS = (it_samples_as_the_unquantized_one_does, were_its_family_new_to_us_the_host_would_stop_the_save)
