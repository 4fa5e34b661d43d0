"""What pruning and quantizing cost on real weights: `python tools/in_venv.py fidelity`.

Models are calibrated on one text and judged on another. KL is against the untouched model, in nats per token.
"""

import heapq
import math
import tempfile
from collections.abc import Container, Iterable
from functools import partial
from itertools import combinations
from pathlib import Path
from pydoc_data.topics import topics  # English prose that every Python has
from statistics import fmean
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from diffusers import UNet2DModel
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from weightloom import core
from weightloom.core.ops.quantizing.matmul import input_rounding_of
from weightloom.core.quant import FORMAT_CHOICES

JUDGED = ("exceptions", "import")
CALIBRATION = topics["objects"] + topics["naming"] + topics["types"]
JUDGING = "".join(topics[name] for name in JUDGED)
OTHER_TEXT = heapq.__about__  # an essay on heaps and tournaments
CALIBRATION_TOKENS, JUDGING_TOKENS = 2048, 768
SMOL, GPT2, DDPM = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "google/ddpm-cifar10-32"


def row(*cells: object) -> None:
    print(
        "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def table(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def download(name: str) -> Path:
    return Path(snapshot_download(name, allow_patterns=["*.safetensors", "*.json", "*.txt"]))


def real_values(state_dict: core.StateDict) -> dict[str, torch.Tensor]:
    return core.to_tensors(core.cast(state_dict, "fp32", dequantize=True))


def snr(original: core.StateDict, changed: core.StateDict) -> str:
    differences = [it for it in core.compare(original, changed).tensors.values() if it.largest]
    signal, noise = sum(it.a_squared for it in differences), sum(it.error_squared for it in differences)
    return f"{10 * math.log10(signal / noise):.1f} dB"


def divergence(expected: torch.Tensor, logits: torch.Tensor) -> float:
    return float((expected.exp() * (expected - logits.log_softmax(-1))).sum(-1).mean())


def round_inputs_as_comfy_does(network: torch.nn.Module, state_dict: core.StateDict) -> None:
    """Each token of a layer with integer codes goes through comfy-kitchen's quantizer and back."""

    def rounded(layout: str, options: dict[str, Any], layer: Any, arguments: Any) -> torch.Tensor:
        tokens = QuantizedTensor.from_float(arguments[0].flatten(0, -2), layout, **options)
        result: torch.Tensor = tokens.dequantize().view_as(arguments[0])
        return result

    for key, tensor in state_dict.tensors.items():
        if input_rounding_of(tensor):
            group = (getattr(tensor, "tag", None) or {}).get("convrot_groupsize")
            layer = next(it for name, it in network.named_modules() if f".{name}.weight".endswith(f".{key}"))
            options: dict[str, Any] = {"convrot_groupsize": group or 256}
            layout = "TensorCoreConvRotW4A4Layout"
            if tensor.encoding != "convrot_w4a4":
                layout, options = "TensorWiseINT8Layout", options | {"per_channel": True, "convrot": bool(group)}
            layer.register_forward_pre_hook(partial(rounded, layout, options))


class LanguageModel:
    def __init__(self, name: str) -> None:
        folder = download(name)
        self.name, self.state_dict = name.partition("/")[2], core.load(folder)
        self.depth = len(self.state_dict.anatomy.trunk)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        self.calibration, self.judging, self.other = (
            tokenizer(" ".join(text.split()), return_tensors="pt", truncation=True, max_length=count).input_ids
            for text, count in (
                (CALIBRATION, CALIBRATION_TOKENS),
                (JUDGING, JUDGING_TOKENS),
                (OTHER_TEXT, JUDGING_TOKENS),
            )
        )
        self.expected = self.network(self.state_dict)(self.judging).logits.log_softmax(-1)
        self.profile = self.measure(self.state_dict)

    def measure(self, state_dict: core.StateDict) -> core.Profile:
        network = self.network(state_dict)
        with core.listening(network) as profile:
            for piece in self.calibration.split(512, 1):
                network(piece)
            return profile()

    def kl(self, state_dict: core.StateDict) -> float:
        network = self.network(state_dict)
        round_inputs_as_comfy_does(network, state_dict)
        return divergence(self.expected, network(self.judging).logits)

    def kl_without(self, blocks: Container[int]) -> float:
        return self.kl(core.prune(self.state_dict, [block for block in range(self.depth) if block not in blocks]))

    @staticmethod
    def network(state_dict: core.StateDict) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            saved = core.save(core.cast(state_dict, "fp32", dequantize=True), Path(folder, "model"), as_folder=True)
            return AutoModelForCausalLM.from_pretrained(saved.path, dtype=torch.float32).eval()


def even_spacings(depth: int, count: int) -> list[set[int]]:
    """Blocks that cut the stack into equal runs, and every nth block at each offset that spares both ends."""
    stride = depth // count
    equal_runs = {round(depth * cut / (count + 1)) for cut in range(1, count + 1)}
    return [equal_runs, *(set(range(offset, depth, stride)) for offset in range(1, stride - 1))]


def pruning(models: Iterable[LanguageModel]) -> None:
    columns = ("Evenly spaced, mean", "best", "Least influence", "Greedy, measuring again", "Best of all choices")
    table("A fifth of the blocks removed (KL)", "Model", *columns)
    for model in models:
        depth = model.depth
        gone = round(depth / 5)
        evenly = [model.kl_without(blocks) for blocks in even_spacings(depth, gone)]
        ours = model.kl(core.prune(model.state_dict, profile=model.profile, target=str(depth - gone)))
        greedy = model.state_dict
        for step in range(1, gone + 1):
            greedy = core.prune(greedy, profile=model.measure(greedy), target=str(depth - step))
        is_searchable = math.comb(depth, gone) < 100
        best = min(map(model.kl_without, combinations(range(depth), gone))) if is_searchable else "too many to try"
        row(f"{model.name}, {gone} of {depth}", fmean(evenly), min(evenly), ours, model.kl(greedy), best)


def repairing(model: LanguageModel) -> None:
    """Fitted on other topics of the manual."""
    tokenizer, network = AutoTokenizer.from_pretrained(download(SMOL)), model.network(model.state_dict)
    text = " ".join(" ".join(it for name, it in sorted(topics.items()) if name not in JUDGED).split())
    pieces = tokenizer(text, return_tensors="pt", verbose=False).input_ids.split(512, 1)[:-1]
    order = torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))
    calls = [((pieces[it],), {"use_cache": False}) for it in order[:20]]
    pruned = core.prune(model.state_dict, profile=model.profile, target=str(model.depth * 4 // 5))
    repaired, _ = core.repair(pruned, network, calls[:16], calls[16:19], calls[19:])
    table(f"A fifth of the blocks of {model.name} removed (KL)", "Text", "Pruned", "Repaired")
    for name, tokens in (("like", model.judging), ("other", model.other)):
        expected = network(tokens).logits.log_softmax(-1)
        row(name, *(divergence(expected, model.network(it)(tokens).logits) for it in (pruned, repaired)))


def outer_blocks_first(state_dict: core.StateDict, limit: int) -> core.StateDict:
    """The usual guess: all layers at the widest format that fits, then wider ones from both ends inwards."""
    depth = len(state_dict.anatomy.trunk)
    order = sorted(range(depth), key=lambda block: min(block, depth - 1 - block))
    narrow, middle = (core.quantize(state_dict, name) for name in ("nvfp4", "int8_rotated"))
    floor, better = (middle, state_dict) if middle.nbytes <= limit else (narrow, middle)
    tensors, spare = dict(floor.tensors), limit - floor.nbytes
    for key in (key for block in order for key in state_dict.anatomy.trunk[block].keys):
        if (cost := better.tensors[key].nbytes - tensors[key].nbytes) <= spare:
            tensors[key], spare = better.tensors[key], spare - cost
    return state_dict.edited(core.Report(), tensors=tensors)


def budgets(models: Iterable[LanguageModel]) -> None:
    table("Quantized to a budget (KL)", "Model", "Budget", "First and last blocks", "Weight error", "Profile")
    for model in models:
        wide = core.cast(model.state_dict, "bf16")
        low = core.quantize(wide, "nvfp4").nbytes
        for share in (0.1, 0.25, 0.6):
            limit = int(low + share * (wide.nbytes - low))
            ours = [core.quantize_to_budget(wide, f"{limit}B", profile) for profile in (None, model.profile)]
            guess = outer_blocks_first(wide, max(it.nbytes for it in ours))
            row(model.name, f"{limit / 1e6:.0f} MB", *map(model.kl, (guess, *ours)))


def every_format(state_dict: core.StateDict, keys: str = "") -> dict[str, core.StateDict]:
    plain = {f"plain {name}": core.cast(state_dict, name, keys) for name in ("fp8_e5m2", "fp8_e4m3fn")}
    return plain | {name: core.quantize(state_dict, name, keys) for name in FORMAT_CHOICES}


def formats(model: LanguageModel) -> None:
    folder = download(DDPM)
    network = UNet2DModel.from_pretrained(folder).eval()
    # Without its family's marks: Quantize refuses a UNet under diffusers names, which ComfyUI would load wrongly.
    weights = {key: tensor.clone() for key, tensor in network.state_dict().items()}
    blocks = core.StateDict.from_tensors({key: tensor for key, tensor in weights.items() if "block" in key})
    generator = torch.Generator().manual_seed(0)
    noisy, steps = torch.randn(8, 3, 32, 32, generator=generator), torch.linspace(100, 900, 8).long()
    expected = network(noisy, steps).sample

    table(
        "Each format, on the linear layers in blocks",
        "Format",
        "Layers",
        "Weight SNR",
        f"KL, {model.name}",
        "Noise error, ddpm-cifar10-32",
    )
    for (name, changed), unet in zip(
        every_format(model.state_dict).items(), every_format(blocks).values(), strict=True
    ):
        network.load_state_dict(weights | real_values(unet))
        error = float((network(noisy, steps).sample - expected).norm() / expected.norm())
        layers = sum(tensor.encoding != "bf16" for tensor in changed.tensors.values())
        row(name, layers, snr(model.state_dict, changed), model.kl(changed), f"{error:.3%}")


if __name__ == "__main__":
    with torch.inference_mode():
        both = [LanguageModel(SMOL), LanguageModel(GPT2)]
        pruning(both)
        repairing(both[0])
        budgets(both)
        formats(both[0])
