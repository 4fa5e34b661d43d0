"""What diffusers calls the modules of an SD UNet. It depends on the levels, so it is worked out from the keys."""

import re
from collections.abc import Collection
from itertools import count

_OUTSIDE = {
    "input_blocks.0.0": "conv_in",
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "label_emb.0.0": "add_embedding.linear_1",
    "label_emb.0.2": "add_embedding.linear_2",
    "middle_block.0": "mid_block.resnets.0",
    "middle_block.1": "mid_block.attentions.0",
    "middle_block.2": "mid_block.resnets.1",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
}
_INSIDE = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}
_PARTS = re.compile(r"(\w+_blocks\.\d+\.\d+|label_emb\.\d+\.\d+|\w+\.\d+)\.?(.*)")


def diffusers_names(modules: Collection[str]) -> dict[str, str]:
    per_level = next(
        n for n in count(1) if f"input_blocks.{n}.0.op" in modules or f"input_blocks.{n}.0.in_layers.0" not in modules
    )
    names = {}
    for module in modules:
        if not (match := _PARTS.fullmatch(module)):
            continue
        head, inner = match.groups()
        if head in _OUTSIDE:
            outer = _OUTSIDE[head]
        elif head.startswith(("input_blocks.", "output_blocks.")) and head.count(".") == 2:
            stack, block, layer = head.split(".")
            side = "down" if stack == "input_blocks" else "up"
            level, place = divmod(int(block) - (side == "down"), per_level)
            outer = f"{side}_blocks.{level}.{'resnets' if layer == '0' else 'attentions'}.{place}"
            if inner in ("op", "conv"):
                outer, inner = f"{side}_blocks.{level}.{side}samplers.0", "conv"
        else:
            continue
        names[module] = f"{outer}.{_INSIDE.get(inner, inner)}".rstrip(".")
    return names
