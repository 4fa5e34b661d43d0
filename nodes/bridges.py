"""Nodes that hand models to ComfyUI, or take them from it. Each imports the host only when it runs."""

from typing import Any

from .. import core, host
from ..host.sweeps.sizes import note_size
from . import schema
from .node import Node, Result
from .schema import Input, Output

_MODEL = Output("model", "MODEL", "The same as the stock loader would make from the saved file.")
_CLIP = Output("clip", "CLIP", "The text encoder, as the stock loader would make it.")
_VAE = Output("vae", "VAE", "The VAE, as the stock loader would make it.")
_CHECKED = "Nothing is saved. It stops if a weight is missing or misshapen."


class Bridge(Node):
    NEEDS_COMFY = True


class ToModel(Bridge):
    TITLE = "To Model"
    DESCRIPTION = f"Builds a MODEL for a sampler. {_CHECKED}"
    INPUTS = {"state_dict": schema.state_dict("A diffusion model, or a checkpoint that has one.")}
    OUTPUTS = (_MODEL,)

    def run(self, state_dict: core.StateDict) -> Result:
        from ..host.comfy.loaders import load_model

        note_size(self.prompt, self.node_id, self.cell, state_dict)
        report = core.Report()
        return report, (load_model(state_dict, self.label, report),)


class ToCheckpoint(Bridge):
    TITLE = "To Checkpoint"
    DESCRIPTION = f"Builds a MODEL, CLIP and VAE, as Load Checkpoint does. {_CHECKED}"
    INPUTS = {"state_dict": schema.state_dict("A checkpoint with a diffusion model, text encoders and a VAE.")}
    OUTPUTS = (_MODEL, _CLIP, _VAE)

    def run(self, state_dict: core.StateDict) -> Result:
        from ..host.comfy.loaders import load_checkpoint

        note_size(self.prompt, self.node_id, self.cell, state_dict)
        report = core.Report()
        return report, load_checkpoint(state_dict, self.label, report)


class ToClip(Bridge):
    TITLE = "To Clip"
    DESCRIPTION = f"Builds a CLIP from one to four text encoders, as the stock CLIP loaders do. {_CHECKED}"
    INPUTS = {
        "state_dict": schema.state_dict("A text encoder, or a checkpoint that has some."),
        **{f"state_dict_{n}": schema.state_dict("Another text encoder.", is_required=False) for n in (2, 3, 4)},
        "type": Input(
            lambda: host.current().choices("clip_type"), "The model that the text is for.", "stable_diffusion"
        ),
        "device": schema.choice("`cpu` keeps the encoder off the GPU.", ("default", "cpu")),
    }
    OUTPUTS = (_CLIP,)

    def run(self, type: str, device: str, **state_dicts: core.StateDict | None) -> Result:
        from ..host.comfy.loaders import load_clip

        encoders = [state_dict for state_dict in state_dicts.values() if state_dict is not None]
        report = core.Report()
        return report, (load_clip(encoders, type, device == "cpu", self.label, report),)


class ToVae(Bridge):
    TITLE = "To Vae"
    DESCRIPTION = f"Builds a VAE. {_CHECKED}"
    INPUTS = {"state_dict": schema.state_dict("A VAE, or a checkpoint that has one.")}
    OUTPUTS = (_VAE,)

    def run(self, state_dict: core.StateDict) -> Result:
        from ..host.comfy.loaders import load_vae

        report = core.Report()
        return report, (load_vae(state_dict, self.label, report),)


class FromModel(Bridge):
    TITLE = "From Model"
    DESCRIPTION = (
        "Turns a MODEL, CLIP and VAE into a state dict, with the LoRAs and stock merges on those wires applied. "
        "Patches that are not weights are left out, and reported."
    )
    INPUTS = {
        name: Input(name.upper(), f"Any {name.upper()}, before or after sampling.") for name in ("model", "clip", "vae")
    }

    def run(self, **inputs: Any) -> core.StateDict:
        from ..host.comfy.from_model import from_model

        result = from_model(**inputs, label=self.label)
        host.session().last_runs.remember(self.prompt, self.node_id, (result.outline(),))
        return result
