"""To Model beside the stock loader, with dynamic VRAM and without. `python tools/in_venv.py bridges`

Each figure is from a fresh process in ComfyUI's own Python. Dynamic VRAM is forced on the CPU, where it cannot sample.
"""

import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from machine import AnonymousMemory

ROOT = Path(__file__).parents[1]
MODES = ("classic", "dynamic")


def enter_comfy(comfy: str, folder: Path, mode: str) -> None:
    sys.path.insert(0, str(ROOT / "tests"))
    importlib.import_module("support.in_host").enter_comfy(comfy, folder, bf16_unet=True)  # bf16, as on a card
    for name in ("weightloom.host.comfy.host", "weightloom.host.comfy.loaders", "comfy_extras.nodes_model_merging"):
        importlib.import_module(name)
    if mode == "dynamic":
        importlib.import_module("support.dynamic_vram").enter()


def graph(folder: Path, kind: str, share: float = 0.5) -> Any:
    from weightloom import core

    a, b = (core.load(folder / f"{name}.safetensors") for name in "ab")
    return a if kind == "loaded" else core.blend(a, b, share) if kind == "merged" else core.quantize(a)


def memory(folder: Path, kind: str, loader: str) -> list[float]:
    """What stays once the model is loaded, and the peak."""
    import comfy.sd

    from weightloom import core
    from weightloom.host.comfy.loaders import load_model

    with AnonymousMemory(os.getpid()) as used:
        if loader == "stock":
            model = comfy.sd.load_diffusion_model(str(folder / f"{'a' if kind == 'loaded' else kind}.safetensors"))
        else:
            model = load_model(graph(folder, kind), "To Model", core.Report())
        gc.collect()
    assert model is not None
    return [used.now(), max(used.rise, used.now())]


def ratio_change(folder: Path, mode: str, loader: str) -> list[float]:
    """Processor and wall seconds until the weights are ready to sample, the best of three after a first."""
    import comfy.model_management
    import comfy.sd
    from comfy_extras.nodes_model_merging import ModelMergeSimple

    from weightloom import core
    from weightloom.host.comfy.loaders import load_model

    stock = [comfy.sd.load_diffusion_model(str(folder / f"{it}.safetensors")) for it in "ab" if loader == "stock"]
    times = []
    for share in (0.2, 0.4, 0.6, 0.8):
        started = time.process_time(), time.perf_counter()
        if stock:
            (model,) = ModelMergeSimple().merge(*stock, share)
        else:
            model = load_model(graph(folder, "merged", share), "To Model", core.Report())
        if mode == "classic":
            comfy.model_management.load_models_gpu([model])
        times.append([time.process_time() - started[0], time.perf_counter() - started[1]])
        del model
        gc.collect()
    return min(times[1:])


def main() -> None:
    sys.path.insert(0, str(ROOT / "tests"))
    from fidelity import row, table

    from support.comfy import find_comfy, python_of
    from weightloom import core
    from weightloom.cli.demo.random_wan import random_model, wan_shapes

    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as scratch:
        folder, comfy = Path(scratch), find_comfy()

        def measured(mode: str, kind: str, loader: str) -> Any:
            command = [python_of(comfy), __file__, comfy, folder, mode, kind, loader]
            return json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1])

        for seed, name in enumerate("ab"):
            core.save(random_model(wan_shapes(30, 1536, 8960), seed), folder / name)
        for kind in ("merged", "quantized"):
            core.save(graph(folder, kind), folder / kind)
        table("RAM in MB, held and at its peak", "Mode", "Model", "Stock loader", "To Model")
        for mode in MODES:
            for kind in ("loaded", "merged", "quantized"):
                figures = (measured(mode, kind, loader) for loader in ("stock", "ours"))
                row(mode, kind, *(f"{held / 1e6:,.0f}; {peak / 1e6:,.0f}" for held, peak in figures))
        table("A new ratio, in processor and wall seconds", "Mode", "Nodes", "Time")
        for mode, loader in (("classic", "stock"), ("classic", "ours"), ("dynamic", "ours")):
            nodes = "ModelMergeSimple" if loader == "stock" else "Blend, To Model"
            row(mode, nodes, "; ".join(f"{it:.2f}" for it in measured(mode, "ratio", loader)))


def in_host(comfy: str, folder: Path, mode: str, kind: str, loader: str) -> None:
    enter_comfy(comfy, folder, mode)
    with importlib.import_module("torch").inference_mode():
        print(json.dumps(ratio_change(folder, mode, loader) if kind == "ratio" else memory(folder, kind, loader)))


if __name__ == "__main__":
    in_host(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:]) if sys.argv[1:] else main()
