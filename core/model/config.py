"""A model's config.json, which must follow what is done to its tensors."""

from typing import Any

from ..basics.json_text import json_file, parse_object
from ..basics.source_file import SourceFile
from .state_dict import StateDict

CONFIG, PEFT_CONFIG = "config.json", "adapter_config.json"


def read_config(state_dict: StateDict) -> dict[str, Any]:
    """Parse the config into a fresh dict, which is empty if the model has none."""
    if CONFIG not in state_dict.side_files:
        return {}
    return parse_object(state_dict.side_file(CONFIG), f"{CONFIG} of {state_dict.name}")


def with_config(state_dict: StateDict, config: dict[str, Any]) -> dict[str, SourceFile | bytes]:
    """The side files with this config. An unchanged one keeps its bytes."""
    changed = {} if config == read_config(state_dict) else {CONFIG: json_file(config)}
    return {**state_dict.side_files, **changed}
