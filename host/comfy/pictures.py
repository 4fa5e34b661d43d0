"""Contact sheets and thumbnails. Pillow comes with ComfyUI."""

import base64
import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

_LARGEST_SHEET, _SMALLEST_CELL, _MOST_IN_A_ROW = 8192, 128, 8
_MOST_LINES, _GAP = 4, 4
_THUMBNAIL = (256, 256)


def contact_sheet(pictures: Sequence[torch.Tensor], captions: Sequence[Sequence[str]], across: int) -> torch.Tensor:
    """The pictures in one image. Pairs of captions that form a table head its columns and rows; others each picture."""
    is_table = len(captions[0]) == 2 and 0 < across < len(pictures) and len(pictures) % across == 0
    is_table = is_table and all(
        (it[0], it[1]) == (captions[n % across][0], captions[n - n % across][1]) for n, it in enumerate(captions)
    )
    columns = across if is_table else math.ceil(len(pictures) / math.ceil(len(pictures) / _MOST_IN_A_ROW))
    rows = math.ceil(len(pictures) / columns)
    width, height = (max(it.shape[axis] for it in pictures) for axis in (1, 0))
    scale = min(math.ceil(_SMALLEST_CELL / width), _LARGEST_SHEET / max((columns + 1) * width, (rows + 1) * height))
    width, height = max(1, int(width * scale)), max(1, int(height * scale))

    size = max(12, width // 18)
    font, line = ImageFont.load_default(size), round(1.3 * size)
    above = [_wrapped(it[:1] if is_table else it, width, size) for it in (captions[:across] if is_table else captions)]
    beside = [_wrapped(it[1:], width, size) for it in captions[::across]] if is_table else []
    top = line * max(map(len, above)) + size
    left = max((math.ceil(font.getlength(text)) + 2 * size for lines in beside for text in lines), default=_GAP)
    pitch = height + (_GAP if is_table else top)
    sheet = Image.new("RGB", (left + columns * (width + _GAP), top + (rows - 1) * pitch + height + _GAP), "white")
    draw = ImageDraw.Draw(sheet)

    def write(lines: list[str], x: float, y: float) -> None:
        for number, text in enumerate(lines):
            draw.text((x, y + (number - (len(lines) - 1) / 2) * line), text, "black", font, "mm")

    for place, picture in enumerate(pictures):
        row, column = divmod(place, columns)
        x, y, image = left + column * (width + _GAP), top + row * pitch, _image(picture)
        shown = (max(1, int(image.width * scale)), max(1, int(image.height * scale)))
        sheet.paste(image.resize(shown, Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.LANCZOS), (x, y))
        if place < len(above):
            write(above[place], x + width / 2, y - top / 2)
        if beside and column == 0:
            write(beside[row], left / 2, y + height / 2)
    return torch.from_numpy(np.array(sheet))[None] / 255


def small_jpeg(images: torch.Tensor) -> str:
    """The first image as a JPEG thumbnail in a data URL."""
    image, file = _image(images[0]), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(file, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _image(picture: torch.Tensor) -> Any:
    colours = picture.expand(-1, -1, 3) if picture.shape[-1] == 1 else picture[..., :3]
    return Image.fromarray((colours.float().nan_to_num().clamp(0, 1) * 255).round().byte().cpu().numpy())


def _wrapped(texts: Sequence[str], width: int, size: int) -> list[str]:
    characters = max(8, int(width / (0.58 * size)))
    wrapped = (textwrap.wrap(text, characters) for text in texts)
    kept = _MOST_LINES // 2  # at each end: long values often differ only at one
    return [line for it in wrapped for line in (it if len(it) <= _MOST_LINES else [*it[:kept], "...", *it[-kept:]])]
