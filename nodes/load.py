from typing import Any

from .. import core, host
from ..host import catalogue
from .node import Node
from .schema import STATE_DICT, Input, Output


class Load(Node):
    TITLE = "Load"
    DESCRIPTION = (
        "Opens a safetensors file, a GGUF, a PyTorch pickle or a set of shards. No weights are loaded yet, and no code "
        "in the file is run."
    )
    INPUTS = {
        "checkpoint": Input(
            catalogue.model_names,
            "Any model in ComfyUI's model folders. A set of shards is listed once, by its index or first shard.",
            is_required=True,
        )
    }
    OUTPUTS = (Output("state_dict", STATE_DICT, "The model's tensors, metadata and side files."),)

    def run(self, checkpoint: str) -> core.StateDict:
        host.session().watch.include("Load", checkpoint, catalogue.state_of)
        return self.plan(checkpoint)

    def plan(self, checkpoint: str) -> core.StateDict:
        return catalogue.load(checkpoint.replace("\\", "/"))

    @classmethod
    def check(cls, widgets: dict[str, Any]) -> None:
        if "checkpoint" in widgets:
            catalogue.locate(widgets["checkpoint"])

    @classmethod
    def VALIDATE_INPUTS(cls, checkpoint: str | None = None) -> bool | str:
        return cls._validation_result(checkpoint=checkpoint)

    @classmethod
    def IS_CHANGED(cls, checkpoint: str | None = None, **_: object) -> str:
        if checkpoint is None:  # it is linked, and ComfyUI does not tell us the name
            return host.session().watch.changes("Load")
        return catalogue.state_of(checkpoint)
