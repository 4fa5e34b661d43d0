"""What ComfyUI's diffusion models predict on a card that multiplies in fp8 and fp4.

Only the three questions about the card are answered for it. The host's own layers then round their inputs, and
multiply in fp8 or int8 through comfy-kitchen's plain torch backend. A CPU has no product for mxfp8 and nvfp4, so there
the rounded inputs and the weights are multiplied in fp32.
"""

import logging
import sys
import tempfile
from pathlib import Path

import torch


def predictions(comfy, files, calls):
    """For each file: its outputs for the calls of (latents, timesteps, prompts), and the layers that ran fast."""
    from support.comfy import printed_in  # not at the top, which ComfyUI's Python runs too

    with tempfile.TemporaryDirectory() as folder:
        torch.save(([str(file) for file in files], calls), Path(folder, "asked.pt"))
        printed_in(comfy, __file__, comfy, folder)
        return torch.load(Path(folder, "found.pt"))


class _NoFallback(logging.Handler):
    def emit(self, record):
        if "falling back" in record.getMessage() or "unexpected" in record.getMessage():
            raise SystemExit(record.getMessage())


@torch.inference_mode()
def _predict(path, calls):
    import comfy.sd
    from comfy.quant_ops import QuantizedTensor

    network = comfy.sd.load_diffusion_model(path, {"dtype": torch.float32}).model.diffusion_model
    fast = set()

    def watched(name, format, multiply):
        def forward(input, weight, bias):
            if isinstance(input, QuantizedTensor):
                fast.add(f"{name}.weight")
                if format in ("mxfp8", "nvfp4"):
                    input, weight = input.dequantize(), weight.dequantize()
            return multiply(input, weight, bias)

        return forward

    for name, layer in network.named_modules():
        if hasattr(layer, "quant_format"):
            layer._forward = watched(name, layer.quant_format, layer._forward)
    return [network(latents, timesteps, context=prompts) for latents, timesteps, prompts in calls], sorted(fast)


def _main(comfy_folder, folder):
    sys.path[0] = str(Path(__file__).parents[1])  # or our `comfy.py` would hide the host's package
    from support.in_host import enter_comfy

    enter_comfy(comfy_folder, folder)
    import comfy.model_management

    for kind in ("fp8", "nvfp4", "mxfp8"):
        setattr(comfy.model_management, f"supports_{kind}_compute", lambda device=None: True)
    logging.root.addHandler(_NoFallback())
    files, calls = torch.load(folder / "asked.pt")
    torch.save([_predict(path, calls) for path in files], folder / "found.pt")


if __name__ == "__main__":
    _main(*map(Path, sys.argv[1:]))
