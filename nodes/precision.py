from dataclasses import replace
from typing import Any

from .. import core, host
from ..core.measure.budget import DEFAULT_FORMATS
from ..core.ops.cast import CAST_DTYPES
from ..core.ops.quantizing.matmul import MATMULS
from ..core.quant import FORMAT_CHOICES, FORMATS, format_name
from ..core.steps.rounding import ROUNDINGS
from . import schema
from .node import Node

# The core leaves a share of the size for the workflow, which in a tiny model is less than any workflow takes.
_SMALL_WORKFLOW_BYTES = 24_043
_UNQUANTIZED = ("bf16", "fp16")
_ROUNDING = schema.choice(
    "`auto` keeps a small LoRA or merge on a model that was 8-bit or 4-bit already, where `nearest` would round it "
    "away. `stochastic` also keeps it on a 16-bit model, with more noise.",
    ROUNDINGS,
)
_MATMUL = schema.choice(
    "`fast` lets a card that can do so multiply in fp8 or fp4, at some cost in quality, and needs a `profile`. `auto` "
    "keeps what the source or `like` has, and is otherwise `full_precision`.",
    MATMULS,
)


class Cast(Node):
    TITLE = "Cast"
    DESCRIPTION = (
        "Rounds weights to a plain dtype, clamping what does not fit. Integers, markers and noise schedules pass "
        "through. For fp8, Quantize keeps small weights better."
    )
    INPUTS = {
        "state_dict": schema.state_dict("The model to cast."),
        "dtype": schema.choice("The type to store the weights in.", CAST_DTYPES),
        "keys": schema.keys("The tensors to cast. Empty means all, or for fp8 the linear layers in blocks."),
        "dequantize": schema.switch(
            "Also cast quantized layers, from their real values. Off, they pass through.", False
        ),
        "rounding": _ROUNDING,
        "replace_nan": schema.switch("For a damaged model: put 0 in place of every NaN and inf.", False),
    }

    def run(self, **inputs: Any) -> core.StateDict:
        return core.cast(**inputs, label=self.label)


class Quantize(Node):
    TITLE = "Quantize"
    DESCRIPTION = (
        "Makes a model half the size, or less, for the stock loaders or as a GGUF. Fewer bits cost more quality. "
        "Delicate layers are left as they are."
    )
    INPUTS = {
        "state_dict": schema.state_dict("The model to quantize."),
        "format": replace(
            schema.choice(
                "Old ComfyUIs read fp8_e4m3fn_scaled too. int8_rotated, also called int8 convrot, is more exact at the "
                "same size. Those that begin with Q are for a GGUF: Q8_0 is next to exact, and Q4_K_M is the usual one "
                "for a small card. bf16 and fp16 do what Cast does, so that a Sweep can have them.",
                (*FORMAT_CHOICES, *_UNQUANTIZED),
            ),
            our_name=lambda typed: next((it for it in _UNQUANTIZED if it == str(typed).lower()), format_name(typed)),
        ),
        "keys": schema.keys("The layers to quantize. Empty means the diffusion model's linear layers in blocks."),
        "rounding": _ROUNDING,
        "profile": schema.profile(
            "Rounds to suit your prompts, with up to half the error. `matmul` = `fast` needs it."
        ),
        "matmul": _MATMUL,
        "like": schema.Input(
            schema.STATE_DICT,
            "A quantized release of the same model. Each layer becomes what it is there, and `format` is not used.",
        ),
    }

    def run(self, **inputs: Any) -> core.StateDict:
        if inputs["format"] in _UNQUANTIZED and inputs["like"] is None:
            model, dtype, keys, rounding = (inputs[name] for name in ("state_dict", "format", "keys", "rounding"))
            return core.cast(model, dtype, keys, dequantize=True, rounding=rounding, label=self.label)
        if inputs["like"] is not None:
            del inputs["format"]
        return core.quantize(**inputs, label=self.label)


class QuantizeToBudget(Node):
    TITLE = "Quantize to Budget"
    DESCRIPTION = (
        "Fits a model into a size by giving each linear layer the format that loses least for the bytes. "
        "It reads the layers once to measure them."
    )
    INPUTS = {
        "state_dict": schema.state_dict("The model to quantize."),
        "budget": schema.text("The size that the saved file may have, such as `11GB` or `7.5 GiB`.", "11GB"),
        "profile": schema.profile(
            "Rounds to suit your prompts, and spends the bytes on the layers that they rely on most."
        ),
        "formats": schema.text(f"The formats to choose from, among {', '.join(FORMATS)}.", ", ".join(DEFAULT_FORMATS)),
        "keys": Quantize.INPUTS["keys"],
        "rounding": _ROUNDING,
        "matmul": _MATMUL,
    }

    def run(self, **inputs: Any) -> core.StateDict:
        with host.current().progress(self.label) as progress:
            return core.quantize_to_budget(
                **inputs, added_bytes=_SMALL_WORKFLOW_BYTES, label=self.label, progress=progress
            )

    def plan(self, **inputs: Any) -> core.StateDict:
        return self.run(**inputs, dry_run=True)
