"""ComfyUI's entry point. The Python API is `weightloom.core`."""

import sys

__version__ = "0.1.0"

if __package__:  # pytest also imports this file on its own, outside any package
    from .nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

    if hasattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance"):
        from .graphs.editor import ANSWERS
        from .host.comfy.routes import add_routes

        add_routes(ANSWERS)

    WEB_DIRECTORY = "web"
    __all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "WEB_DIRECTORY"]
