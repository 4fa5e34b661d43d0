"""How well Find Ingredients recovers known merges: `python tools/in_venv.py ingredients`. It needs 7 GB of disk.

The 20 candidates are SmolLM2-135M plus 1% of noise each, in bf16. Their base is not among them.
"""

import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from fidelity import SMOL, download, real_values, row, table

from weightloom import core
from weightloom.core.basics.source_file import SourceFile


def tuned(base: dict[str, torch.Tensor], seed: int) -> core.StateDict:
    torch.manual_seed(seed)
    sizes = {key: 0.01 * it.square().mean().sqrt() for key, it in base.items()}
    return core.StateDict.from_tensors(
        {key: (it + sizes[key] * torch.randn_like(it)).bfloat16() for key, it in base.items()}
    )


def lora_for(model: core.StateDict, values: dict[str, torch.Tensor]) -> core.StateDict:
    """Of rank 32, and 0.4% of each linear layer."""
    factors = {}
    for key in sorted(model.anatomy.linear):
        up, down = torch.randn(len(values[key]), 32), torch.randn(32, values[key].shape[1])
        name = f"base_model.model.{key.removesuffix('.weight')}"
        factors[f"{name}.lora_B.weight"] = up * 0.004 * values[key].norm() / (up @ down).norm()
        factors[f"{name}.lora_A.weight"] = down
    return core.StateDict.from_tensors(factors)


def worst_miss(found: core.Ingredients, truth: dict[str, Any]) -> str:
    """`truth` has a share, or one for each block, by name."""
    if not found.shares:
        return "no parent"
    if isinstance(next(iter(truth.values())), list):
        blocks = {int(name.rpartition(".")[2]): it for name, it in found.blocks.items() if it and "." in name}
        misses = [abs(it.get(name, 0) - truth[name][block]) for block, it in blocks.items() for name in truth]
        return f"{max(misses, default=1):.3f} in {len(blocks)} blocks"
    return f"{max(abs(found.shares.get(name, 0) - truth.get(name, 0)) for name in {*truth, *found.shares}):.3f}"


def main(folder: Path) -> None:
    def saved(model: core.StateDict, name: str) -> core.StateDict:
        return core.load(core.save(model, folder / name, if_exists="replace").path, name=name)

    base = real_values(core.load(download(SMOL)))
    a, b, c, *_ = candidates = [saved(tuned(base, seed), f"{seed}") for seed in range(20)]
    ramp = [round(block / 29, 3) for block in range(30)]
    mix, by_block = (
        core.merge([a, b], [0.62, 0.38]),
        core.BlockWeights(" ".join(f"layers.{n} = {it}\n" for n, it in enumerate(ramp))),
    )
    cases: dict[str, tuple[core.StateDict, dict[str, Any]]] = {
        "by weight": (mix, {"0": 0.62, "1": 0.38}),
        "by weight, and a LoRA": (core.bake_lora(mix, lora_for(mix, base)), {"0": 0.62, "1": 0.38}),
        "by block": (core.blend(a, b, by_block), {"0": [1 - it for it in ramp], "1": ramp}),
        "by difference": (core.add_difference(a, b, c, 0.7), {"0": 1, "1": 0.7, "2": -0.7}),
        "an unrelated fine-tune": (tuned(base, 99), {"": 0}),
    }
    table("The largest error of a share", "Merge", "bf16", "fp8", "Q4_K", "Read", "Seconds")
    for title, (model, truth) in cases.items():
        cells = []
        for format in ("", "fp8_e4m3fn_scaled", "Q4_K_S"):
            name = "merge.gguf" if format == "Q4_K_S" else "merge"
            merged, started = saved(core.quantize(model, format) if format else model, name), time.perf_counter()
            with patch.object(SourceFile, "read_into", autospec=True, side_effect=SourceFile.read_into) as reads:
                found = core.find_ingredients(merged, candidates)
            seconds, read = time.perf_counter() - started, dict.fromkeys([it.args[0] for it in reads.mock_calls], 0)
            for call in reads.mock_calls:
                read[call.args[0]] += len(call.args[3])
            cells.append(worst_miss(found, truth) + (f", rank {found.rank}" if found.rank else ""))
        row(title, *cells, f"{max(count / file.size for file, count in read.items()):.1%}", seconds)


if __name__ == "__main__":
    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build") as scratch:
        main(Path(scratch))
