"""Memory on one tensor of a billion values, on Linux: `python tools/in_venv.py flat`. It needs 12 GB of disk."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

from machine import AnonymousMemory

from weightloom import core
from weightloom.cli.demo.random_wan import random_model
from weightloom.core.basics.wording import parse_size
from weightloom.core.families.spellings.table import Shapes
from weightloom.core.quant import FORMAT_CHOICES

LAYER, WIDTH, RANK = "blocks.0.ffn.0", 4096, 32
Load = Callable[[str], core.StateDict]
Case = Callable[[Load, bool], core.StateDict]  # the flag is for a dry run


def files(rows: int) -> dict[str, Shapes]:
    up, down = (rows, RANK), (RANK, WIDTH)
    adapters: dict[str, Shapes] = {
        "LoRA": {"lora_up.weight": up, "lora_down.weight": down},
        "DoRA": {"lora_up.weight": up, "lora_down.weight": down, "dora_scale": (rows, 1)},
        "LoHa": {"hada_w1_a": up, "hada_w1_b": down, "hada_w2_a": up, "hada_w2_b": down},
        "LoKr": {"lokr_w1": (rows // 256, 16), "lokr_w2": (256, WIDTH // 16)},
        "GLoRA": {"a1.weight": (WIDTH, RANK), "a2.weight": down, "b1.weight": up, "b2.weight": down},
        "OFT": {"oft_blocks": (rows // 16, 16, 16)},
        "BOFT": {"oft_blocks": (3, rows // 16, 16, 16)},
    }
    return {name: {f"{LAYER}.weight": (rows, WIDTH)} for name in "abc"} | {
        name: {f"diffusion_model.{LAYER}.{part}": shape for part, shape in parts.items()}
        for name, parts in adapters.items()
    }


def _deltas(method: str, load: Load, dry_run: bool) -> core.StateDict:
    return core.merge_deltas(load("a"), [load("b"), load("c")], method=method)


def _baked(kind: str, load: Load, dry_run: bool) -> core.StateDict:
    return core.bake_lora(load("a"), load(kind))


def _quantized(name: str, load: Load, dry_run: bool) -> core.StateDict:
    return core.quantize(load("a"), name)


CASES: dict[str, Case] = {
    "merge": lambda load, _: core.merge([load("a"), load("b")], [0.7, 0.3]),
    "SLERP": lambda load, _: core.blend(load("a"), load("b"), 0.3, "slerp"),
    "perpendicular": lambda load, _: core.add_difference(load("a"), load("b"), load("c"), 1.0, "perpendicular"),
    **{it: partial(_deltas, it) for it in ("ties", "dare_ties", "della", "model_stock")},
    **{it: partial(_baked, it) for it in list(files(256))[3:]},
    **{it: partial(_quantized, it) for it in FORMAT_CHOICES if it == "Q4_K_S" or not it.startswith("Q")},
    "LoRA, from and to scaled fp8": lambda load, _: core.quantize(core.bake_lora(load("fp8"), load("LoRA"))),
    "Quantize to Budget": lambda load, dry_run: core.quantize_to_budget(
        load("a"), f"{load('a').nbytes // 3}B", dry_run=dry_run
    ),
}


def run_case(name: str, folder: Path) -> None:
    def load(stem: str) -> core.StateDict:
        return core.load(folder / f"{stem}.safetensors")

    for module in ("edits", "ties", "blocks"):
        import_module(f"weightloom.core.fusion.kernels.{module}")
    out = folder / ("out.gguf" if name.startswith("Q4") else "out.safetensors")
    planned = CASES[name](load, True)
    said = f"{planned.report}\n{core.save(planned, out, dry_run=True).report}"
    estimate = max(parse_size(it, "") for it in re.findall(r"Memory +about ([\d.]+ \w+)", said))
    with AnonymousMemory(os.getpid()) as memory:
        saved = core.save(CASES[name](load, False), out)
    rise = memory.rise
    saved.path.unlink()
    print(f"| {name} | {rise / 1e6:.0f} MB | {estimate / 1e6:.0f} MB | {estimate / rise:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--values", type=float, default=1e9)
    parser.add_argument("--folder", type=Path, default="build")
    parser.add_argument("--one", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        run_case(options.cases[0], options.folder)
        return
    options.folder.mkdir(exist_ok=True)
    print("| Operation | Rise in memory | The dry run's estimate | Ratio |\n" + "|---" * 4 + "|", flush=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for seed, (name, shapes) in enumerate(files(-int(-options.values // (256 * WIDTH)) * 256).items()):
            core.save(random_model(shapes, seed), Path(folder, name))
        core.save(core.quantize(core.load(Path(folder, "a.safetensors"))), Path(folder, "fp8"))
        for name in options.cases:
            subprocess.run([sys.executable, __file__, name, "--one", "--folder", folder], check=True)


if __name__ == "__main__":
    main()
