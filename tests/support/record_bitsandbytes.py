"""Records layers as bitsandbytes saves them, with some of the values that it decodes. It needs that package.

The tests do not install it: wherever it is, peft and diffusers import it, and it then asks the hub for a kernel.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file

RECORD = Path(__file__).with_name("bitsandbytes.safetensors")
STRIDE = 13  # between the values that are kept
# Each layer's shape, kind, block size, and whether its scales are quantized too.
FOUR_BITS = {
    "nf4": ((16, 128), "nf4", 64, False),
    "fp4": ((16, 128), "fp4", 128, False),
    "nf4_nested": ((67, 257), "nf4", 64, True),
    "fp4_nested": ((9, 96), "fp4", 64, True),
}


def main():
    import bitsandbytes as bnb

    torch.manual_seed(0)
    layers, values = torch.nn.ModuleDict(), {}
    for name, (shape, kind, run, is_nested) in FOUR_BITS.items():
        layers[name] = bnb.nn.Linear4bit(*shape[::-1], bias=False)
        weight = 0.02 * torch.randn(shape) * torch.rand(shape[0], 1)
        options = {"quant_type": kind, "blocksize": run, "compress_statistics": is_nested}
        packed = layers[name].weight = bnb.nn.Params4bit(weight, requires_grad=False, **options).to("cpu")
        values[name] = bnb.functional.dequantize_4bit(packed.data, packed.quant_state)
    layers["int8"] = bnb.nn.Linear8bitLt(128, 16, bias=False, has_fp16_weights=False).to("cpu")
    values["int8"] = bnb.functional.int8_vectorwise_dequant(layers["int8"].weight.data, layers["int8"].weight.SCB)
    tensors = layers.state_dict() | {f"decoded.{name}": it.flatten()[::STRIDE] for name, it in values.items()}
    save_file({key: it.contiguous().clone() for key, it in tensors.items()}, RECORD, {"version": bnb.__version__})


if __name__ == "__main__":
    main()
