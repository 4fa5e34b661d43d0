"""The pictures of a sweep side by side, with their values along the edges."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw

from .fonts import Fonts
from .pictures import to_pillow

_LARGEST_SIDE, _SMALLEST_CELL, _MOST_IN_A_ROW = 8192, 128, 8
_MOST_PIXELS = 2**27  # in all frames together: 1.6 GB as ComfyUI holds them
_MOST_LINES, _GAP = 4, 4


def contact_sheet(
    clips: Sequence[torch.Tensor], captions: Sequence[Sequence[str]], across: int, footers: Sequence[str]
) -> torch.Tensor:
    """One sheet for each frame of the longest clip. A shorter clip stays at its last frame.

    Pairs of captions that form a table head its columns and rows, and others stand above each picture.
    """
    is_table = _form_a_table(captions, across)
    columns = across if is_table else math.ceil(len(clips) / math.ceil(len(clips) / _MOST_IN_A_ROW))
    rows = math.ceil(len(clips) / columns)
    frames, height, width = (max(it.shape[axis] for it in clips) for axis in range(3))
    scale = min(
        math.ceil(_SMALLEST_CELL / width),
        _LARGEST_SIDE / max((columns + 1) * width, (rows + 1) * height),
        math.sqrt(_MOST_PIXELS / (frames * columns * width * rows * height)),
    )
    width, height = max(1, int(width * scale)), max(1, int(height * scale))

    fonts = Fonts(max(12, width // 18))
    line = round(1.3 * fonts.size)
    above = [_wrapped(it, width, fonts) for it in ([it[:1] for it in captions[:across]] if is_table else captions)]
    beside = [_wrapped(it[1:], width, fonts) for it in captions[::across]] if is_table else []
    below = [_wrapped([it], width, fonts) for it in footers]
    top = line * max(map(len, above)) + fonts.size
    bottom = line * max(map(len, below), default=0) + _GAP
    left = max((math.ceil(fonts.width(text)) + 2 * fonts.size for lines in beside for text in lines), default=_GAP)
    pitch = height + bottom + (0 if is_table else top)
    sheet = Image.new("RGB", (left + columns * (width + _GAP), top + (rows - 1) * pitch + height + bottom), "white")
    draw = ImageDraw.Draw(sheet)
    corners = [(left + n % columns * (width + _GAP), top + n // columns * pitch) for n in range(len(clips))]

    def write(lines: list[str], x: float, y: float) -> None:
        for number, text in enumerate(lines):
            fonts.write(draw, text, x, y + (number - (len(lines) - 1) / 2) * line)

    for lines, (x, y) in zip(above, corners, strict=False):
        write(lines, x + width / 2, y - top / 2)
    for lines, (x, y) in zip(below, corners, strict=False):
        write(lines, x + width / 2, y + height + bottom / 2)
    for lines, (_, y) in zip(beside, corners[::columns], strict=False):
        write(lines, left / 2, y + height / 2)

    sheets = torch.empty(frames, sheet.height, sheet.width, 3)
    for frame in range(frames):
        for clip, corner in zip(clips, corners, strict=True):
            if frame < len(clip):
                sheet.paste(_scaled(clip[frame], scale), corner)
        sheets[frame] = torch.from_numpy(np.array(sheet)) / 255
    return sheets


def _form_a_table(captions: Sequence[Sequence[str]], across: int) -> bool:
    if len(captions[0]) != 2 or not 0 < across < len(captions) or len(captions) % across:
        return False
    return all(
        (it[0], it[1]) == (captions[n % across][0], captions[n - n % across][1]) for n, it in enumerate(captions)
    )


def _scaled(picture: torch.Tensor, scale: float) -> Image.Image:
    image = to_pillow(picture)
    size = (max(1, int(image.width * scale)), max(1, int(image.height * scale)))
    return image.resize(size, Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.LANCZOS)


def _wrapped(texts: Sequence[str], width: int, fonts: Fonts) -> list[str]:
    lines = []
    for text in filter(None, texts):
        letter = max(0.58 * fonts.size, fonts.width(text[:200]) / len(text[:200]))  # Chinese is twice as wide
        wrapped = textwrap.wrap(text, max(4, int(width / letter)))
        kept = _MOST_LINES // 2  # at each end: long values often differ only at one
        lines += wrapped if len(wrapped) <= _MOST_LINES else [*wrapped[:kept], "...", *wrapped[-kept:]]
    return lines
