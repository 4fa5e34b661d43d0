"""Our GGUF encoder beside llama.cpp's: `python tools/in_venv.py blocks PATH/libggml-base.so`. It needs 1 GB of disk."""

import argparse
import ctypes
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from statistics import fmean

import gguf
import numpy as np
import torch
from fidelity import GPT2, SMOL, LanguageModel, divergence, real_values, row, table
from machine import peak_memory, reset_peak_memory
from safetensors.torch import save_file

from weightloom import core
from weightloom.core.model.sketch import Sketch
from weightloom.core.model.tensor import PlainTensor
from weightloom.core.quant.gguf.blocks import BLOCK_FORMATS
from weightloom.core.quant.gguf.types import BLOCK_TYPES
from weightloom.core.steps.rounding import Rounding

Encoder = Callable[[str, torch.Tensor, torch.Tensor | None], torch.Tensor]  # type, weight, importance: its values then
KEY = "blocks.0.a.weight"


def ggml_bytes(library: ctypes.CDLL, name: str, weight: torch.Tensor, importance: torch.Tensor | None) -> np.ndarray:
    """The weight is one long row, so that any width will do."""
    kind, flat = BLOCK_TYPES[name], weight.contiguous()
    blocks = np.empty((weight.numel() // kind.size, kind.nbytes), np.uint8)
    weights = None if importance is None else importance.expand_as(weight).contiguous()
    addresses = (flat.data_ptr(), blocks.ctypes.data, None if weights is None else weights.data_ptr())
    source, target, matrix = map(ctypes.c_void_p, addresses)
    sizes = map(ctypes.c_int64, (0, 1, weight.numel()))
    library.ggml_quantize_chunk(gguf.GGMLQuantizationType[name].value, source, target, *sizes, matrix)
    return blocks


def theirs(library: ctypes.CDLL, name: str, weight: torch.Tensor, importance: torch.Tensor | None) -> torch.Tensor:
    blocks = ggml_bytes(library, name, weight, importance)
    return torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])).view(weight.shape)


def ours(
    name: str, weight: torch.Tensor, importance: torch.Tensor | None, sketch: Sketch | None = None
) -> torch.Tensor:
    rounding = Rounding("auto", KEY, "Quantize")
    packed = BLOCK_FORMATS[name].quantize(PlainTensor.of(weight, KEY), rounding, importance, sketch)
    return real_values(core.StateDict({KEY: packed}))[KEY]


def layers(model: LanguageModel) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Each weight with a column for each input, as llama.cpp turns GPT-2's, and those inputs' importance."""
    keys, values = sorted(model.state_dict.anatomy.linear), real_values(model.state_dict)
    energies = model.profile.input_energies(model.state_dict, keys, core.Report())
    return {key: (values[key].T, it.T) if len(it) > 1 else (values[key], it) for key, it in energies.items()}


def snr(encoder: Encoder, name: str, weight: torch.Tensor, importance: torch.Tensor | None) -> float:
    loudness = 1 if importance is None else importance.sqrt()
    error = (encoder(name, weight, importance) - weight) * loudness
    return float(20 * ((weight * loudness).norm() / error.norm()).log10())


def errors(models: list[LanguageModel], peer: Encoder) -> None:
    chosen = [it for model in models for key, it in layers(model).items() if ".2." in key or ".11." in key]
    columns = ("llama.cpp", "Weightloom", "Least lead")
    table(f"SNR in dB, mean of {len(chosen)} layers", "Type", *columns, *(f"{it}, with importance" for it in columns))
    for name in (it for it in BLOCK_TYPES if it.endswith("_K")):
        cells = []
        for weighted in (False, True):
            a, b = ([snr(it, name, w, e if weighted else None) for w, e in chosen] for it in (peer, ours))
            cells += [f"{fmean(a):.2f}", f"{fmean(b):.2f}", f"{min(np.subtract(b, a)):+.2f}"]
        row(name, *cells)


def divergences(models: list[LanguageModel], peer: Encoder) -> None:
    columns = ("llama.cpp", "Weightloom", "llama.cpp, importance", "Weightloom, importance", "Weightloom, profile")
    table("KL in Q4_K", "Model", "Text", *columns, "Ratio")
    for model in models:
        found, original = [], real_values(model.state_dict)
        texts = {"like": model.judging, "other": model.other}
        expected = [model.network(model.state_dict)(it).logits.log_softmax(-1) for it in texts.values()]
        sketches = model.profile.sketches_for(model.state_dict)
        for weighted, encoder in ((False, peer), (False, ours), (True, peer), (True, ours), (True, None)):
            changed = {}
            for key, (weight, importance) in layers(model).items():
                encode = encoder or partial(ours, sketch=replace(sketches[key], is_transposed=False))
                values = encode("Q4_K", weight, importance if weighted else None)
                changed[key] = values.T if sketches[key].is_transposed else values
            tensors = core.StateDict.from_tensors(original | changed).tensors
            network = model.network(model.state_dict.edited(core.Report(), tensors=tensors))
            found.append([divergence(a, network(b).logits) for a, b in zip(expected, texts.values(), strict=True)])
        for text, cells in zip(texts, zip(*found, strict=True), strict=True):
            row(model.name, text, *cells, cells[-1] / cells[2])


def convert(path: Path) -> None:
    import_module("weightloom.core.fusion.kernels.blocks")
    import_module("weightloom.core.fusion.kernels.casts")
    idle, started = reset_peak_memory(), time.process_time()
    core.save(core.quantize(core.load(path), "Q4_K_S"), path.with_suffix(".gguf"), workers=1)
    print(time.process_time() - started, peak_memory() - idle)


def speed(library: ctypes.CDLL, folder: Path) -> None:
    columns = ("llama.cpp", "Weightloom", "Ratio", "Rise in memory")
    table("Q4_K, million values a processor second", "Values", "Kernels", *columns)
    piece = 0.02 * torch.randn(2**12, 2**12)
    for copies, kernels in product((1, 16), ("always", "never")):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            save_file({KEY: piece.bfloat16().repeat(copies, 1)}, path := Path(scratch, "a.safetensors"))
            command = [sys.executable, __file__, "", "--convert", str(path)]
            printed = subprocess.check_output(command, env=os.environ | {"WEIGHTLOOM_KERNELS": kernels})
        seconds, rise = map(float, printed.split())
        started = time.process_time()
        ggml_bytes(library, "Q4_K", piece, None)
        peer, own = piece.numel() / (time.process_time() - started) / 1e6, copies * piece.numel() / seconds / 1e6
        row(f"{copies * piece.numel():,}", kernels, peer, own, own / peer, f"{rise / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ggml", help="llama.cpp's library ggml-base")
    parser.add_argument("--folder", type=Path, default="build")
    parser.add_argument("--convert", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.convert:
        convert(options.convert)
        return
    options.folder.mkdir(exist_ok=True)
    library = ctypes.CDLL(options.ggml)
    speed(library, options.folder)
    with torch.inference_mode():
        models = [LanguageModel(SMOL), LanguageModel(GPT2)]
        divergences(models, partial(theirs, library))
        errors(models, partial(theirs, library))


if __name__ == "__main__":
    main()
