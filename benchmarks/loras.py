"""Resize LoRA against an SVD of each full matrix: `python tools/in_venv.py loras`. It needs 2 GB of disk."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from machine import peak_memory, reset_peak_memory
from safetensors.torch import save_file

from weightloom import core
from weightloom.cli.demo.random_wan import wan_shapes

RANK, NEW_RANK = 128, 32
LAYERS = {
    key.removesuffix(".weight"): shape
    for key, shape in wan_shapes(40, 5120, 13824).items()
    if key.startswith("blocks.") and len(shape) == 2
}


def factors(shape: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    fading = 0.97 ** torch.arange(RANK)
    return (0.01 * fading * torch.randn(shape[0], RANK)).half(), (0.01 * torch.randn(RANK, shape[1])).half()


def resize(path: Path) -> None:
    idle, started = reset_peak_memory(), time.perf_counter()
    core.save(core.resize_lora(core.load(path), NEW_RANK), path.with_name("small"))
    print(time.perf_counter() - started, peak_memory() - idle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default="build")
    parser.add_argument("--resize", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.resize:
        resize(options.resize)
        return
    torch.manual_seed(0)
    options.folder.mkdir(exist_ok=True)
    pairs = {f"diffusion_model.{layer}": factors(shape) for layer, shape in LAYERS.items()}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        path = Path(folder, "lora.safetensors")
        save_file(
            {
                f"{name}.lora_{side}.weight": it
                for name, pair in pairs.items()
                for side, it in zip("BA", pair, strict=True)
            },
            path,
        )
        seconds, rise = map(float, subprocess.check_output([sys.executable, __file__, "--resize", path]).split())
        small = core.to_tensors(core.load(path.with_name("small.safetensors")))
    print(f"Resize LoRA: {len(pairs)} layers in {seconds:.1f} s, with a rise in memory of {rise / 1e6:.0f} MB")

    total = 0.0
    for shape, count in Counter(LAYERS.values()).items():
        name = next(f"diffusion_model.{layer}" for layer, it in LAYERS.items() if it == shape)
        started = time.perf_counter()
        matrix = pairs[name][0].float() @ pairs[name][1].float()
        values = torch.linalg.svd(matrix, full_matrices=False).S
        each = time.perf_counter() - started
        total += count * each
        ours = small[f"{name}.lora_B.weight"].float() @ small[f"{name}.lora_A.weight"].float()
        excess = float((ours - matrix).double().norm() / values[NEW_RANK:].double().norm())
        print(f"Full SVD of {list(shape)}: {each:.1f} s, {count} such layers; our error is {excess:.5f} times its")
    print(f"Full SVDs: {total:.0f} s for all, {total / seconds:.0f} times as long")


if __name__ == "__main__":
    main()
