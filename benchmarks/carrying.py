"""What rounding by a profile gains and costs: `python tools/in_venv.py carrying`.

The digits model is calibrated on the digits 0 to 4, and judged on 5 to 9 from other noise, against its bf16 weights.
"""

import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import convert_to_quant
import digits
import torch
from diffusers import WanTransformer3DModel
from fidelity import real_values, row, table
from fidelity_of_digits import Digits, in_comfy_names

from weightloom import core
from weightloom.core.engine import run_steps
from weightloom.core.measure.sketching import RunningSketch
from weightloom.core.model.tensor import PlainTensor
from weightloom.core.quant import FORMATS
from weightloom.core.steps.rounding import Rounding

FP8 = "fp8_e4m3fn_scaled"
STOCK = (FP8, "mxfp8", "int8_per_row", "int8_rotated", "nvfp4", "asym_w4a8_int8", "convrot_w4a4")
OTHERS = ("w6a8_int8", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_K_S", "Q3_K_S", "Q2_K")
Nearest = Callable[[torch.Tensor, int], torch.Tensor]  # a column's values and its number: the nearest on the grid


def gains(model: Digits) -> None:
    wide, profile = in_comfy_names(model)
    with core.listening(model.network) as glimpsed:
        digits.sampled(model.network, [1], 0, steps=1)
        profiles = (None, replace(profile, sketches={}), profile, in_comfy_names(model, glimpsed())[1])
    columns = ("No profile", "Without sketches", "Profile", "Ratio", "One step of one digit", "In ComfyUI", "Profile")
    table("Error of the prediction", "Format", *columns)
    for name in (*STOCK, *OTHERS):
        versions = [core.quantize(wide, name, profile=it) for it in profiles]
        errors = [model.error(it) for it in versions]
        hosted = model.errors_in_comfy(versions[::2]) if name in STOCK else []
        cells = [f"{it:.2%}" for it in (*errors, *hosted)]
        row(name, *cells[:3], f"{errors[2] / errors[1]:.2f}", *cells[3:])


def grid_of(name: str, weight: torch.Tensor) -> Nearest:
    peak = weight.abs().max()
    if name == FP8:
        return lambda values, _: (values * 448 / peak).clamp(-448, 448).to(torch.float8_e4m3fn).float() * peak / 448
    levels, run_peaks = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), weight.unflatten(1, (-1, 16)).abs().amax(2)
    scales = (run_peaks * 448 / peak).to(torch.float8_e4m3fn).float().clamp(min=2**-9) * peak / 448 / 6
    ties = (levels[1:] + levels[:-1]) / 2
    return lambda values, at: (
        levels[torch.bucketize(values.abs() / scales[:, at // 16], ties)].copysign(values) * scales[:, at // 16]
    )


def gptq(weight: torch.Tensor, hessian: torch.Tensor, nearest: Nearest) -> torch.Tensor:
    """With the whole Hessian, and the loudest inputs first (arXiv:2210.17323)."""
    order = hessian.diag().argsort(descending=True)
    damped = hessian[order][:, order].double() + 0.01 * hessian.diag().mean() * torch.eye(len(order))
    factor = torch.linalg.cholesky(damped.inverse(), upper=True).float()
    left, result = weight[:, order], torch.empty_like(weight)
    for at, column in enumerate(order.tolist()):
        result[:, column] = nearest(left[:, at], column)
        left[:, at:].addr_(result[:, column] - left[:, at], factor[at, at:] / factor[at, at])
    return result


def hessians(model: Digits) -> dict[str, torch.Tensor]:
    sums: dict[str, Any] = dict.fromkeys(model.profile.shapes, 0)

    def add(key: str, layer: Any, arguments: Any) -> None:
        sums[key] += arguments[0].flatten(0, -2).T @ arguments[0].flatten(0, -2)

    with contextlib.ExitStack() as hooks:
        for key in sums:
            layer = model.network.get_submodule(key.removesuffix(".weight"))
            hooks.enter_context(layer.register_forward_pre_hook(partial(add, key)))
        model.calls(0)
    return sums


def peers(model: Digits) -> None:
    wide, profile = in_comfy_names(model)
    weights, whole = real_values(model.state_dict), hessians(model)

    def ours(name: str, profile: core.Profile | None, folder: Path) -> core.StateDict:
        return core.load(core.save(core.quantize(wide, name, profile=profile), folder / "ours").path)

    def learned(name: str, folder: Path) -> core.StateDict:
        source, options = core.save(wide, folder / "wide").path, {"nvfp4": True} if name == "nvfp4" else {}
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()), torch.enable_grad():
            convert_to_quant.quantize(str(source), str(folder / "q.safetensors"), comfy_quant=True, wan=True, **options)
        return core.load(folder / "q.safetensors")

    def full(name: str, folder: Path) -> core.StateDict:
        changed = {key: gptq(weights[key], it, grid_of(name, weights[key])) for key, it in whole.items()}
        return core.StateDict.from_tensors(weights | changed)

    table("Beside other roundings: error and processor seconds", "Rounding", FP8, "nvfp4")
    roundings: dict[str, Callable[..., core.StateDict]] = {
        "nearest": partial(ours, profile=None),
        "with a profile": partial(ours, profile=profile),
        "full GPTQ": full,
        "convert_to_quant, learned": learned,
    }
    for title, rounding in roundings.items():
        cells = []
        for name in (FP8, "nvfp4"):
            with tempfile.TemporaryDirectory() as folder:
                started = time.process_time()
                result = rounding(name, folder=Path(folder))
                seconds = time.process_time() - started
                cells.append(f"{model.error(result):.2%}, {seconds:.1f} s")
        row(title, *cells)


def least_time(work: Callable[[], object], runs: int = 3) -> float:
    times = []
    for _ in range(runs):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


def speed() -> None:
    weight = PlainTensor.of((0.02 * torch.randn(5120, 13824)).bfloat16(), "weight")
    running = RunningSketch(weight.shape[1], torch.device("cpu"), is_transposed=False)
    running.add(torch.randn(1024, weight.shape[1]))
    table("Nanoseconds a value on one core, without numba", "Format", "Nearest", "With a profile")
    for name in (FP8, "int8_rotated", "nvfp4", "Q4_K"):
        how = Rounding("auto", "weight", "Quantize")
        layers = [FORMATS[name].quantize(weight, how, None, it) for it in (None, running.finished())]
        times = [least_time(partial(run_steps, it.data_steps, lambda *_: None, workers=1)) for it in layers]
        row(name, *(1e9 * it / weight.numel for it in times))


def calibrating() -> None:
    """Two blocks of Wan 1.3B, on a picture of 1024 by 1024."""
    network = WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=2).bfloat16()
    latents, prompt = torch.randn(1, 16, 1, 128, 128).bfloat16(), torch.randn(1, 512, 4096).bfloat16()

    def sample() -> None:
        for _ in range(4):
            network(latents, torch.ones(1), prompt)

    def calibrate() -> None:
        with core.listening(network) as profile:
            sample()
            profile()

    def without_sketches() -> None:
        with patch.object(RunningSketch, "add"), patch("weightloom.core.measure.listening._Hooks.sketches"):
            calibrate()

    rounds = [[least_time(it, runs=1) for it in (sample, without_sketches, calibrate)] for _ in range(7)]
    plain, *measured = map(min, zip(*rounds, strict=True))
    table("Calibrate, as a multiple of the time to sample", "Without sketches", "With them")
    row(*(it / plain for it in measured))


if __name__ == "__main__":
    with torch.no_grad():
        speed()
        calibrating()
        trained = Digits(core.cast(digits.trained(), "bf16"), [0, 1, 2, 3, 4] * 2, [5, 6, 7, 8, 9] * 4)
        gains(trained)
        peers(trained)
