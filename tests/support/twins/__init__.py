"""Tiny networks that diffusers and ComfyUI both build. Each side has a module, which lists them by name."""

from pathlib import Path

IN_COMFY = Path(__file__).with_name("in_comfy.py")
