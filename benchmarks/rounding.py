"""How much of a small edit each rounding keeps, and at what noise: `python tools/in_venv.py rounding`."""

import torch
from fidelity import SMOL, download, real_values, row, table

from weightloom import core
from weightloom.core.quant import FORMAT_CHOICES

NARROW = ("fp8_e4m3fn", "fp8_e5m2", *(it for it in FORMAT_CHOICES if not it.startswith("Q")), "Q8_0", "Q4_K_S")
SIZES = (0.001, 0.01, 0.1)


def stored_as(state_dict: core.StateDict, name: str, rounding: str = "auto") -> core.StateDict:
    if name in FORMAT_CHOICES:
        return core.quantize(state_dict, name, rounding=rounding)
    return core.cast(state_dict, name, rounding=rounding)


def outcome(model: core.StateDict, edited: core.StateDict, name: str) -> str:
    """The share kept and the noise, for nearest and for auto. The layers that the format takes are one long vector."""

    def vector(state_dict: core.StateDict) -> torch.Tensor:
        values = real_values(state_dict)
        return torch.cat([values[key].view(-1) for key, it in model.tensors.items() if it.narrow_source]).double()

    before, exact = vector(model), vector(edited)
    edit, cells = exact - before, []
    for rounding in ("nearest", "auto"):
        after = vector(stored_as(edited, name, rounding))
        kept, noise = (after - before) @ edit / (edit @ edit), (after - exact).norm() / exact.norm()
        cells.append(f"{kept:.0%}, {noise:.1%}")
    return f"{cells[0]} / **{cells[1]}**"


def random_lora(model: core.StateDict, size: float) -> core.StateDict:
    generator = torch.Generator().manual_seed(0)
    factors: dict[str, torch.Tensor] = {}
    for key, weight in real_values(model).items():
        up, down = (
            torch.randn(len(weight), 16, generator=generator),
            torch.randn(16, weight.shape[1], generator=generator),
        )
        module = key.removesuffix(".weight")
        factors |= {
            f"{module}.lora_B.weight": up * size * weight.norm() / (up @ down).norm(),
            f"{module}.lora_A.weight": down,
        }
    return core.StateDict.from_tensors(factors)


if __name__ == "__main__":
    base, tuned = (core.select(core.load(download(SMOL + it)), "@linear") for it in ("", "-Instruct"))
    print(f"The fine-tune differs from its base by {core.compare(base, tuned).total.relative_error:.1%}.")
    columns = (*(f"LoRA of {size:.1%}" for size in SIZES), "A tenth of Instruct", "Its difference, at 0.02")
    table("Share kept, noise: nearest / auto", "Format", "Its own error", *columns)
    for name in NARROW:
        model = core.hold(stored_as(base, name))
        edits = [core.bake_lora(model, random_lora(base, size)) for size in SIZES]
        edits += [core.blend(model, stored_as(tuned, name), 0.1), core.add_difference(model, tuned, base, 0.02)]
        own = [it for it in core.compare(base, model).tensors.values() if it.largest]
        error = (sum(it.error_squared for it in own) / sum(it.a_squared for it in own)) ** 0.5
        row(f"`{name}`", f"{error:.1%}", *(outcome(model, edited, name) for edited in edits))
