"""The metadata by which a saved file opens as its workflow."""

import json
from typing import Any


def embedded_workflow(prompt: dict[str, Any] | None, extra_pnginfo: dict[str, Any] | None) -> dict[str, str]:
    embedded = {}
    if prompt:
        nodes = {name: {k: v for k, v in node.items() if k != "is_changed"} for name, node in prompt.items()}
        embedded["prompt"] = json.dumps(nodes)
    if extra_pnginfo and "workflow" in extra_pnginfo:
        embedded["workflow"] = json.dumps(extra_pnginfo["workflow"])
    return embedded
