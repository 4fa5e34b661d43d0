from typing import Any

from .. import core
from ..core.ops.cast import CAST_DTYPES
from ..core.ops.quantize import FORMATS
from . import schema
from .node import Node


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
    }

    def run(self, **inputs: Any) -> core.StateDict:
        return core.cast(**inputs, label=self.label)


class Quantize(Node):
    TITLE = "Quantize"
    DESCRIPTION = (
        "Stores linear layers as codes with scales, in a form that the stock loaders read. Norms, embeddings, "
        "convolutions and the layers that the model's family needs wide are left alone."
    )
    INPUTS = {
        "state_dict": schema.state_dict("The model to quantize."),
        "format": schema.choice("Every ComfyUI reads fp8_e4m3fn_scaled. 0.3.64 reads none of the others.", FORMATS),
        "keys": schema.keys("The layers to quantize. Empty means the diffusion model's linear layers in blocks."),
    }

    def run(self, **inputs: Any) -> core.StateDict:
        return core.quantize(**inputs, label=self.label)
