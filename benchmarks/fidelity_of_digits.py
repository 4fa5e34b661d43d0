"""What formats, budgets and pruning cost a diffusion transformer: the first half of `python tools/in_venv.py fidelity`.

The error is that of its prediction, along the original's sampling path. Fitting and judging never share noise.
"""

import math
from typing import Any

import digits
import torch
from fidelity import every_format, outer_blocks_first, row, table
from PIL import Image, ImageDraw, ImageFont

from weightloom import core

_ALL = list(range(10))
_CELL, _MARGIN = 64, 230


class Digits:
    def __init__(self) -> None:
        self.state_dict = digits.trained()
        self.network = digits.network(self.state_dict)
        self._judging = [(call, self.network(*call).sample) for call in digits.sampled(self.network, _ALL * 2, 99)[0]]
        with core.listening(self.network) as profile:
            self.calls(0)
            self.profile = profile()

    def calls(self, *seeds: int) -> list[Any]:
        with core.recording(self.network) as calls:
            for seed in seeds:
                digits.sampled(self.network, _ALL, seed, steps=6)
        return calls

    def error(self, state_dict: core.StateDict) -> float:
        network = digits.network(
            core.to_diffusers_keys(state_dict) if "head.modulation" in state_dict.tensors else state_dict
        )
        missed = sum((network(*call).sample - wanted).square().sum() for call, wanted in self._judging)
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


def formats(model: Digits, wide: core.StateDict, profile: core.Profile) -> None:
    table("Each format", "Format", "Size of the blocks", "Error", "With a profile")
    for name, changed in ({"bf16": wide} | every_format(wide)).items():
        measured = f"{model.error(core.quantize(wide, name, profile=profile)):.2%}" if name.startswith("Q") else ""
        sizes = [sum(it.tensors[key].nbytes for key in wide.anatomy.linear) for it in (changed, wide)]
        row(name, f"{sizes[0] / sizes[1]:.0%}", f"{model.error(changed):.2%}", measured)


def budgets(model: Digits, wide: core.StateDict, profile: core.Profile) -> None:
    table("Quantized to a budget", "Budget", "First and last blocks", "Weight error", "Profile")
    low = core.quantize(wide, "nvfp4").nbytes
    for share in (0.1, 0.25, 0.6):
        limit = int(low + share * (wide.nbytes - low))
        ours = [core.quantize_to_budget(wide, f"{limit}B", it) for it in (None, profile)]
        guess = outer_blocks_first(wide, max(it.nbytes for it in ours))
        row(f"{limit / 1e6:.1f} MB", *(f"{model.error(it):.2%}" for it in (guess, *ours)))


def in_comfy_names(model: Digits) -> tuple[core.StateDict, core.Profile]:
    """Quantize refuses diffusers' names, which ComfyUI would load wrongly."""
    renamed, profile = core.to_comfy_keys(model.state_dict), model.profile
    new = {tensor: key for key, tensor in renamed.tensors.items()}
    shapes = {new[model.state_dict.tensors[key]]: it for key, it in profile.shapes.items()}
    energy = {new[model.state_dict.tensors[key]]: it for key, it in profile.energy.items()}
    return core.cast(renamed, "bf16"), core.Profile(shapes, profile.influence, energy)


if __name__ == "__main__":
    with torch.no_grad():
        trained = Digits()
        pruning(trained)
        formats(trained, *in_comfy_names(trained))
        budgets(trained, *in_comfy_names(trained))
