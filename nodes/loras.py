from typing import Any

from .. import core, host
from ..core.ops.loras.convert import LORA_FAMILIES, SPELLINGS
from ..core.ops.loras.extract import LORA_DTYPES
from ..core.ops.loras.merge import LORA_METHODS
from ..core.ops.loras.resize import MEASURES
from ..host import catalogue
from ..host.lora_lists import listed_name, read_list, state_of
from . import schema
from .node import Node
from .schema import STATE_DICT, Output

_NUMBERS = range(1, 9)


class BakeLora(Node):
    TITLE = "Bake LoRA"
    DESCRIPTION = (
        "Applies whatever the LoRA loader would to a model's real values, also on a quantized model. "
        "It stops if any part of the LoRA matches no layer of the model."
    )
    INPUTS = {
        "state_dict": schema.state_dict("The model or checkpoint."),
        "lora": schema.state_dict("The LoRA, from a Load node, in kohya's, PEFT's, diffusers' or ComfyUI's spelling."),
        "strength": schema.weight("1 is as trained, 0 is nothing, below 0 takes it away.", 1.0),
        "allow_unmatched": schema.switch(
            "Bake what fits and report the rest, such as the image layers of a LoRA on a model without them.", False
        ),
        "more_loras": schema.text(
            "Further LoRAs to bake, one `name = strength` a line. Pick them below, or paste `<lora:name:0.8>`.",
            multiline=True,
        ),
    }

    def run(self, more_loras: str, **inputs: Any) -> core.StateDict:
        typed = self.prompt.get(self.node_id, {}).get("inputs", {}).get("more_loras")
        host.session().watch.include((self.TITLE, typed if isinstance(typed, str) else None), more_loras, state_of)
        return self.plan(more_loras=more_loras, **inputs)

    def plan(self, more_loras: str, allow_unmatched: bool, **inputs: Any) -> core.StateDict:
        baked, report = core.bake_lora(**inputs, allow_unmatched=allow_unmatched, label=self.label), core.Report()
        names = [inputs["lora"].name]
        for listed in read_list(more_loras):
            report.extend(baked.report)
            lora = catalogue.load(listed_name(listed.typed))
            if lora.name in names:
                report.warn(f"{lora.name} is there twice, so it is baked twice. If that is not meant, take one out.")
            names.append(lora.name)
            baked = core.bake_lora(baked, lora, listed.strength, allow_unmatched, label=self.label)
            baked.report.warnings[:0] = lora.report.warnings  # no Load shows them
        baked.report.insert(0, report)
        return baked

    @classmethod
    def IS_CHANGED(cls, more_loras: str | None = "", **_: object) -> str:
        return host.session().watch.changes((cls.TITLE, more_loras))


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
        with host.current().progress(self.label) as progress:
            return core.extract_lora(**inputs, label=self.label, skip_unchanged=True, progress=progress)

    def plan(self, **inputs: Any) -> core.StateDict:
        return core.extract_lora(**inputs, label=self.label)


class MergeLoras(Node):
    TITLE = "Merge LoRAs"
    DESCRIPTION = "One LoRA that does exactly what up to 8 do together. It needs no model, and keeps the trigger words."
    INPUTS = {
        "lora_1": schema.state_dict("The first LoRA. It gives the title and the other metadata."),
        **{f"lora_{n}": schema.state_dict("Another LoRA.", is_required=False) for n in _NUMBERS[1:]},
        **{f"weight_{n}": schema.weight(f"The strength of lora_{n}, as in the LoRA loader.", 1.0) for n in _NUMBERS},
        "method": schema.choice(
            "`sum` is exact. The others work as in Merge Deltas, take far longer, and lose a part when the result is "
            "made a LoRA again.",
            LORA_METHODS,
        ),
        "density": schema.number("The share of each LoRA's change to keep, above 0. Not for `sum`.", 0.5, 0, 1),
        "mask_seed": schema.number("The same seed gives the same random masks in dare and dare_ties.", 0, 0, 2**32 - 1),
    }
    OUTPUTS = (Output("state_dict", STATE_DICT, "The LoRA. Its rank is the sum of theirs."),)

    def run(self, method: str, density: float, mask_seed: int, **inputs: Any) -> core.StateDict:
        used = [n for n in _NUMBERS if inputs[f"lora_{n}"] is not None]
        loras = {f"lora_{n}": inputs[f"lora_{n}"] for n in used}
        weights = [inputs[f"weight_{n}"] for n in used]
        return core.merge_loras(loras, weights, method, density, mask_seed, label=self.label)


class ResizeLora(Node):
    TITLE = "Resize LoRA"
    DESCRIPTION = "The best LoRA of at most the given rank. Save reports how much of the original it captured."
    INPUTS = {
        "lora": schema.state_dict("The LoRA to shrink."),
        "rank": schema.number("The highest rank. Half the rank is half the file.", 32, 1, 4096),
        "keep": schema.number("Below 1, each layer gets the lowest rank that keeps this share of it.", 1.0, 0.0001, 1),
        "measure": schema.choice(
            "What `keep` is a share of. The last two are kohya's sv_cumulative and sv_ratio.", MEASURES
        ),
        "conv_rank": schema.number("The highest rank for the convolutions of SD and SDXL. 0 means `rank`.", 0, 0, 4096),
    }
    OUTPUTS = (Output("state_dict", STATE_DICT, "The smaller LoRA."),)

    def run(self, **inputs: Any) -> core.StateDict:
        with host.current().progress(self.label) as progress:
            return core.resize_lora(**inputs, label=self.label, progress=progress)

    def plan(self, keep: float, **inputs: Any) -> core.StateDict:
        largest = core.resize_lora(**inputs, label=self.label)
        if keep < 1:
            largest.report.add("At most", "`keep` lowers these ranks further in a real run")
        return largest


class ConvertLora(Node):
    TITLE = "Convert LoRA"
    DESCRIPTION = "The same LoRA under the names that ComfyUI, kohya's programs or diffusers read."
    INPUTS = {
        "lora": schema.state_dict("The LoRA, in any spelling."),
        "spelling": schema.choice("The program that is to read it.", SPELLINGS),
        "family": schema.choice("The model that the LoRA is for. Leave it, unless the node asks.", LORA_FAMILIES),
    }
    OUTPUTS = (Output("state_dict", STATE_DICT, "The LoRA under its new names."),)

    def run(self, **inputs: Any) -> core.StateDict:
        return core.convert_lora(**inputs, label=self.label)
