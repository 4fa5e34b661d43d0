from typing import Any

from .. import core
from ..core.toolkit import LORA_DTYPES
from . import schema
from .node import Node
from .schema import STATE_DICT, Output


class BakeLora(Node):
    TITLE = "Bake LoRA"
    DESCRIPTION = (
        "Adds a LoRA, LoHa, LoKr or DoRA to a model's real values, also on a quantized model. "
        "It stops if any part of the LoRA matches no layer of the model."
    )
    INPUTS = {
        "state_dict": schema.state_dict("The model or checkpoint."),
        "lora": schema.state_dict("The LoRA, from a Load node, in kohya's, PEFT's, diffusers' or ComfyUI's spelling."),
        "strength": schema.weight("1 is as trained, 0 is nothing, below 0 takes it away.", 1.0),
        "allow_unmatched": schema.switch(
            "Bake what fits and report the rest, such as text encoder modules for a model that has none.", False
        ),
    }

    def run(self, **inputs: Any) -> core.StateDict:
        return core.bake_lora(**inputs, label=self.label)


class ExtractLora(Node):
    TITLE = "Extract LoRA"
    DESCRIPTION = (
        "Makes a LoRA of the difference between two models, by a truncated SVD. "
        "Save reports the share of the difference that it captured."
    )
    INPUTS = {
        "tuned": schema.state_dict("The fine-tuned model."),
        "base": schema.state_dict("The model that it was tuned from."),
        "rank": schema.number("Higher captures more, in a larger file.", 32, 1, 4096),
        "keys": schema.keys("The tensors to look at; empty means all."),
        "diffs": schema.switch("Also store the differences of biases and norms, whole.", True),
        "dtype": schema.choice("The type of the LoRA's tensors.", LORA_DTYPES),
        "device": schema.DEVICE,
    }
    OUTPUTS = (Output("state_dict", STATE_DICT, "The LoRA, which the stock LoRA loader reads once it is saved."),)

    def run(self, **inputs: Any) -> core.StateDict:
        return core.extract_lora(**inputs, label=self.label)
