"""What formats, budgets and pruning cost a diffusion transformer: the first half of `python tools/in_venv.py fidelity`.

The error is that of its prediction, along the original's sampling path. Fitting and judging never share noise.
Safetensors files are run by ComfyUI itself, with its fp8 and fp4 paths forced, so that rounded inputs count.
"""

import math
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import digits
import torch
from fidelity import every_format, outer_blocks_first, row, table
from PIL import Image, ImageDraw, ImageFont

from weightloom import core
from weightloom.core.model.tensor import PlainTensor, QuantizedTensor
from weightloom.core.quant.names import INPUT_SCALE

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.comfy import find_comfy
from support.fast_matmul import predictions

_ALL = list(range(10))
_CELL, _MARGIN = 64, 230


class Digits:
    def __init__(self, state_dict: core.StateDict, prompts: list[int], judged: list[int]) -> None:
        self.state_dict, self._prompts = state_dict, prompts
        self.network = digits.network(self.state_dict)
        self._judging = [(call, self.network(*call).sample) for call in digits.sampled(self.network, judged, 99)[0]]
        with core.listening(self.network) as profile:
            self.calls(0)
            self.profile = profile()

    def calls(self, *seeds: int) -> list[Any]:
        with core.recording(self.network) as calls:
            for seed in seeds:
                digits.sampled(self.network, self._prompts, seed, steps=6)
        return calls

    def error(self, state_dict: core.StateDict) -> float:
        network = digits.network(
            core.to_diffusers_keys(state_dict) if "head.modulation" in state_dict.tensors else state_dict
        )
        return self._error_of(network(*call).sample for call, _ in self._judging)

    def errors_in_comfy(self, state_dicts: Iterable[core.StateDict]) -> list[float]:
        comfy, calls = find_comfy(), [call for call, _ in self._judging]
        with tempfile.TemporaryDirectory() as folder:
            files = [core.save(it, Path(folder, "digits")).path for it in state_dicts]
            return [self._error_of(outputs) for outputs, _ in predictions(comfy, files, calls)]

    def _error_of(self, outputs: Iterable[torch.Tensor]) -> float:
        missed = sum((it - wanted).square().sum() for it, (_, wanted) in zip(outputs, self._judging, strict=True))
        return math.sqrt(missed / sum(wanted.square().sum() for _, wanted in self._judging))

    def repaired(self, pruned: core.StateDict) -> core.StateDict:
        return core.repair(pruned, self.network, self.calls(0, 1, 2, 3), self.calls(4), self.calls(5))[0]


def pruning(model: Digits) -> None:
    table("Blocks removed", "Gone", "Evenly spaced", "repaired", "Least influence", "repaired", "After, over before")
    shown = {"The original": model.state_dict}
    for gone in (3, 5):
        spaced = {round(12 * cut / (gone + 1)) for cut in range(1, gone + 1)}
        evenly = core.prune(model.state_dict, [block for block in range(12) if block not in spaced])
        pruned = core.prune(model.state_dict, profile=model.profile, target=str(12 - gone))
        repaired = model.repaired(pruned)
        errors = [model.error(it) for it in (evenly, model.repaired(evenly), pruned, repaired)]
        row(f"{gone} of 12", *(f"{it:.1%}" for it in errors), errors[3] / errors[2])
        shown |= {f"{gone} of 12 blocks gone": pruned, f"{gone} gone, repaired": repaired}
    picture(shown).save(digits.FOLDER / "repair.png")


def picture(models: dict[str, core.StateDict]) -> Image.Image:
    sheet = Image.new("L", (_MARGIN + 10 * _CELL, len(models) * _CELL), "white")
    for number, (name, state_dict) in enumerate(models.items()):
        strip = torch.cat(list(digits.decoded(digits.sampled(digits.network(state_dict), _ALL, 99)[1])), 1)
        sheet.paste(
            Image.fromarray((strip * 255).byte().numpy()).resize((10 * _CELL, _CELL)), (_MARGIN, number * _CELL)
        )
        ImageDraw.Draw(sheet).text((12, (number + 0.5) * _CELL), name, "black", ImageFont.load_default(20), "lm")
    return sheet


def formats(model: Digits, wide: core.StateDict) -> None:
    table("Each format", "Format", "Size of the blocks", "Weights alone", "In ComfyUI")
    versions = {"bf16": wide} | every_format(wide)
    stock = {name: it for name, it in versions.items() if not name.startswith("Q") and name != "w6a8_int8"}
    in_comfy = dict(zip(stock, model.errors_in_comfy(stock.values()), strict=True))
    for name, changed in versions.items():
        sizes = [sum(it.tensors[key].nbytes for key in wide.anatomy.linear) for it in (changed, wide)]
        hosted = f"{in_comfy[name]:.2%}" if name in in_comfy else ""
        row(name, f"{sizes[0] / sizes[1]:.0%}", f"{model.error(changed):.2%}", hosted)


def fast_files(model: Digits, wide: core.StateDict, profile: core.Profile) -> None:
    def with_scales_of_1(state_dict: core.StateDict) -> core.StateDict:
        one = PlainTensor.of(torch.ones(()), "one")
        layers = {key: it for key, it in state_dict.tensors.items() if isinstance(it, QuantizedTensor)}
        changed = {key: replace(it, parts={**it.parts, INPUT_SCALE: one}) for key, it in layers.items()}
        return replace(state_dict, tensors={**state_dict.tensors, **changed})

    table("Fast files", "Format", "Fast layers", "Full precision", "Fast", "Fast, with input scales of 1")
    for name in ("fp8_e4m3fn_scaled", "mxfp8", "nvfp4"):
        fast = core.quantize(wide, name, profile=profile, matmul="fast")
        errors = model.errors_in_comfy([core.quantize(wide, name, profile=profile), fast, with_scales_of_1(fast)])
        row(name, dict(fast.report.rows)["Fast"], *(f"{it:.2%}" for it in errors))


def budgets(model: Digits, wide: core.StateDict, profile: core.Profile) -> None:
    table("Quantized to a budget", "Budget", "First and last blocks", "Weight error", "Profile")
    low = core.quantize(wide, "nvfp4").nbytes
    for share in (0.1, 0.25, 0.6):
        limit = int(low + share * (wide.nbytes - low))
        ours = [core.quantize_to_budget(wide, f"{limit}B", it) for it in (None, profile)]
        guess = outer_blocks_first(wide, max(it.nbytes for it in ours))
        row(f"{limit / 1e6:.1f} MB", *(f"{it:.2%}" for it in model.errors_in_comfy([guess, *ours])))


def in_comfy_names(model: Digits, profile: core.Profile | None = None) -> tuple[core.StateDict, core.Profile]:
    """Quantize refuses diffusers' names, which ComfyUI would load wrongly."""
    renamed, profile = core.to_comfy_keys(model.state_dict), profile or model.profile
    new = {tensor: key for key, tensor in renamed.tensors.items()}
    changes: dict[str, Any] = {
        field: {new[model.state_dict.tensors[key]]: it for key, it in getattr(profile, field).items()}
        for field in ("shapes", "energy", "peaks", "sketches")
    }
    return core.cast(renamed, "bf16"), replace(profile, **changes)


if __name__ == "__main__":
    with torch.no_grad():
        trained = Digits(digits.trained(), _ALL, _ALL * 2)
        pruning(trained)
        formats(trained, in_comfy_names(trained)[0])
        fast_files(trained, *in_comfy_names(trained))
        budgets(trained, *in_comfy_names(trained))
