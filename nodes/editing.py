import re
from typing import Any

from .. import core
from ..core.families import CONVERTIBLE
from ..core.ops.combine import MODES
from ..core.ops.rename import MATCHES
from . import schema
from .node import Node


class Select(Node):
    TITLE = "Select"
    DESCRIPTION = "Keeps some tensors and drops the rest: `@diffusion` or `@vae` takes a component out of a checkpoint."
    INPUTS = {
        "state_dict": schema.state_dict("The model to take tensors from."),
        "keys": schema.keys("The tensors to keep. `!model_ema` drops EMA weights."),
        "strip_prefix": schema.switch(
            "If one whole component is kept, remove its prefix, as its own stock loader expects.", True
        ),
    }

    def run(self, **inputs: Any) -> core.StateDict:
        return core.select(**inputs)


class Rename(Node):
    TITLE = "Rename"
    DESCRIPTION = "Changes key names, or adds or strips a prefix. It stops if two keys would get one name."
    INPUTS = {
        "state_dict": schema.state_dict("The model whose keys to rename."),
        "find": schema.text("What to replace. With `prefix`, empty adds `replace` in front of every key."),
        "replace": schema.text("What to put in its place. Empty removes it."),
        "match": schema.choice(
            "`prefix`: whole segments at the start. `segments`: whole segments anywhere. `text`: any characters.",
            MATCHES,
        ),
        "keys": schema.keys("The tensors to rename; empty means all."),
    }

    def run(self, **inputs: Any) -> core.StateDict:
        return core.rename(**inputs)


class Combine(Node):
    TITLE = "Combine"
    DESCRIPTION = "Puts a VAE, text encoder or diffusion model into a checkpoint, or joins two sets of tensors."
    INPUTS = {
        "state_dict": schema.state_dict("The checkpoint or diffusion model to add to. The metadata is this one's."),
        "addition": schema.state_dict("What to put in."),
        "mode": schema.choice(
            "`components` replaces or adds whole components, under the prefixes that checkpoints use. "
            "`override_keys` replaces tensors of the same name. `add_keys` stops at a shared name.",
            MODES,
        ),
        "prefix": schema.text("Leave it empty, unless Combine asks where the addition goes."),
    }

    def run(self, **inputs: Any) -> core.StateDict:
        return core.combine(**inputs)


class Metadata(Node):
    TITLE = "Metadata"
    DESCRIPTION = "Sets or removes metadata. Hashes and recipes of earlier files are always dropped."
    INPUTS = {
        "state_dict": schema.state_dict("The model whose metadata to edit."),
        **{
            field: schema.text(f"Sets modelspec.{field}. Empty leaves it as it is.")
            for field in ("title", "author", "license", "description")
        },
        "entries": schema.text("More entries, one `name = value` a line.", multiline=True),
        "remove": schema.text("Names to remove first, with commas between. `ss_*` is a glob; `*` removes all."),
        "thumbnail": schema.Input("IMAGE", "A picture for other programs' lists of models. It is stored small."),
    }

    def run(
        self, state_dict: core.StateDict, entries: str, remove: str, thumbnail: Any, **fields: str
    ) -> core.StateDict:
        values = {f"modelspec.{field}": value for field, value in fields.items() if value.strip()}
        if thumbnail is not None:
            from ..host.comfy.pictures import small_jpeg

            values["modelspec.thumbnail"] = small_jpeg(thumbnail)
        for number, line in enumerate(entries.splitlines(), 1):
            name, equals, value = (part.strip() for part in line.partition("="))
            if name and equals:
                values[name] = value
            elif line.strip():
                raise core.WeightloomError(f"Line {number} of `entries` is {line!r}. Write it as `name = value`.")
        return core.edit_metadata(state_dict, values, filter(None, map(str.strip, re.split(r"[,\n]", remove))))


class ToComfyKeys(Node):
    TITLE = "To Comfy Keys"
    DESCRIPTION = (
        "Gives a model from a diffusers folder the names that ComfyUI loads, fusing q, k and v where it must. "
        f"No value changes. It knows {', '.join(CONVERTIBLE)}."
    )
    INPUTS = {
        "state_dict": schema.state_dict("A diffusion model from a diffusers folder."),
        "if_unknown": schema.choice(
            "`pass` lets a text encoder, or a model of a family that is not known, through as it is.", ("stop", "pass")
        ),
    }

    def run(self, state_dict: core.StateDict, if_unknown: str) -> core.StateDict:
        if if_unknown == "pass" and not any(it.family.is_known for it in state_dict.anatomy.of_kind("diffusion")):
            return state_dict.edited(core.Report([("Unchanged", "it has no diffusion model of a known family")]))
        return core.to_comfy_keys(state_dict, label=self.label)


class ToDiffusersKeys(Node):
    TITLE = "To Diffusers Keys"
    DESCRIPTION = (
        "Gives a diffusion model the names that diffusers and its trainers load. It makes no config.json. "
        f"It knows {', '.join(CONVERTIBLE)}."
    )
    INPUTS = {"state_dict": schema.state_dict("A diffusion model, or a checkpoint to take it from.")}

    def run(self, state_dict: core.StateDict) -> core.StateDict:
        return core.to_diffusers_keys(state_dict)
