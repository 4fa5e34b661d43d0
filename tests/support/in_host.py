"""For scripts that run in ComfyUI's own Python, with no server."""

import importlib
import importlib.util
import sys
from pathlib import Path


def enter_comfy(comfy, base, **flags):
    """Makes ComfyUI importable, on the CPU, and the pack as `weightloom`."""
    sys.path.insert(0, str(comfy))
    vars(importlib.import_module("comfy.cli_args").args).update(cpu=True, base_directory=str(base), **flags)
    importlib.import_module("utils.install_util")  # before comfy's own `utils` can take that name
    spec = importlib.util.spec_from_file_location("weightloom", Path(__file__).parents[2] / "__init__.py")
    sys.modules["weightloom"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["weightloom"])
