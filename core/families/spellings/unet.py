"""ComfyUI numbers an SD UNet's blocks straight through, and diffusers by level. So the table depends on the levels."""

import re
from collections.abc import Sequence
from itertools import count

from .table import Shapes, Spelling, same, within

_EMBEDDER = {"0": "linear_1", "2": "linear_2"}
_RESNET = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}
_ATTENTION = same("norm", "proj_in", "transformer_blocks", "proj_out")
_OUTSIDE = {
    "input_blocks.0.0": "conv_in",
    **within("time_embed", "time_embedding", _EMBEDDER),
    **within("middle_block.0", "mid_block.resnets.0", _RESNET),
    **within("middle_block.1", "mid_block.attentions.0", _ATTENTION),
    **within("middle_block.2", "mid_block.resnets.1", _RESNET),
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
}
_UP_BLOCK = re.compile(r"output_blocks\.[0-9]+|up_blocks\.[0-9]+\.resnets\.[0-9]+")


def spelling(shapes: Shapes) -> Spelling:
    # Every leading part of a key, up to the depth that tells the levels.
    parts = {".".join(key.split(".")[:length]) for key in shapes for length in (2, 3, 4)}
    depths = _diffusers_depths(parts) if "down_blocks.0" in parts else _native_depths(parts)
    # SDXL has no attention in its first level. Those that do, such as unCLIP, embed a class and not the image's size.
    has_early_attention = "input_blocks.1.1" in parts or "down_blocks.0.attentions" in parts
    labels = within("label_emb.0", "class_embedding" if has_early_attention else "add_embedding", _EMBEDDER)
    modules = {**_OUTSIDE, **labels, **_way_down(depths)}
    # The way up mirrors the way down. If it does not, blocks are missing, and a guess could misplace the rest.
    if sum(bool(_UP_BLOCK.fullmatch(part)) for part in parts) == sum(depths) + len(depths):
        modules |= _way_up(depths, parts)
    return Spelling(modules)


def _native_depths(parts: set[str]) -> list[int]:
    """The number of resnets in each level of the way down."""
    depths = [0]
    for block in count(1):
        if f"input_blocks.{block}.0.op" in parts:
            depths.append(0)
        elif f"input_blocks.{block}" in parts:
            depths[-1] += 1
        else:
            break
    return depths


def _diffusers_depths(parts: set[str]) -> list[int]:
    depths: list[int] = []
    while f"down_blocks.{len(depths)}" in parts:
        depths.append(next(n for n in count() if f"down_blocks.{len(depths)}.resnets.{n}" not in parts))
    return depths


def _way_down(depths: list[int]) -> dict[str, Sequence[str]]:
    modules: dict[str, Sequence[str]] = {}
    numbers = count(1)
    for level, depth in enumerate(depths):
        for place in range(depth):
            modules |= _block(f"input_blocks.{next(numbers)}", f"down_blocks.{level}", place)
        modules[f"input_blocks.{next(numbers)}.0.op"] = f"down_blocks.{level}.downsamplers.0.conv"
    return modules


def _way_up(depths: list[int], parts: set[str]) -> dict[str, Sequence[str]]:
    modules: dict[str, Sequence[str]] = {}
    numbers = count()
    for level, depth in enumerate(reversed(depths)):
        for place in range(depth + 1):
            block = f"output_blocks.{next(numbers)}"
            modules |= _block(block, f"up_blocks.{level}", place)
        # The upsampler is the last layer of the level's last block.
        has_attention = f"{block}.2" in parts or f"up_blocks.{level}.attentions.{depth}" in parts
        modules[f"{block}.{2 if has_attention else 1}.conv"] = f"up_blocks.{level}.upsamplers.0.conv"
    return modules


def _block(block: str, level: str, place: int) -> dict[str, Sequence[str]]:
    return {
        **within(f"{block}.0", f"{level}.resnets.{place}", _RESNET),
        **within(f"{block}.1", f"{level}.attentions.{place}", _ATTENTION),
    }
