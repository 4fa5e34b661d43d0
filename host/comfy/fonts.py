"""Text in any script. Pillow draws with one font at a time, so each letter takes the first font that has it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import Any
from unicodedata import normalize

from PIL import ImageFont

_FOLDERS = (
    *("%WINDIR%/Fonts", "%LOCALAPPDATA%/Microsoft/Windows/Fonts"),
    *("/System/Library/Fonts", "/Library/Fonts", "~/Library/Fonts"),
    *("/usr/share/fonts", "/usr/local/share/fonts", "~/.local/share/fonts", "~/.fonts"),
)
# The systems' own plain faces come first: a symbol font has pictures in place of accented letters.
_PLAIN = ("segoeui.", "msyh.", "malgun.", "helvetica.", "dejavusans.", "notosans-regular.", "notosanscjk-regular.")
_NO_LETTER = "\U0010ffff"


class Fonts:
    """Pillow's own font, then the system's, at one size."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._used: list[Any] = [ImageFont.load_default(size)]
        self._by_letter: dict[str, Any] = {}

    def width(self, text: str) -> float:
        return float(sum(font.getlength(run) for font, run in self._runs(text)))

    def write(self, draw: Any, text: str, centre: float, middle: float) -> None:
        left, baseline = centre - self.width(text) / 2, middle + 0.35 * self.size
        for font, run in self._runs(text):
            draw.text((left, baseline), run, "black", font, "ls")
            left += font.getlength(run)

    def _runs(self, text: str) -> Iterator[tuple[Any, str]]:
        letters = normalize("NFC", text.encode(errors="replace").decode())  # macOS keeps accents apart in file names
        pieces = re.findall(r"\s*\S\s*", letters)  # a space stays with its neighbour, or Arabic words would be reversed
        return ((font, "".join(run)) for font, run in groupby(pieces, lambda it: self._font_for(it.strip())))

    def _font_for(self, letter: str) -> Any:
        if letter not in self._by_letter:
            font = next((it for it in chain(self._used, self._installed()) if _has(it, letter)), self._used[0])
            self._by_letter[letter] = font
            self._used += [font] * (font not in self._used)
        return self._by_letter[letter]

    def _installed(self) -> Iterator[Any]:
        for path in self._paths:
            with suppress(OSError):  # it is damaged, or has only bitmaps of other sizes
                yield ImageFont.truetype(path, self.size)

    @cached_property
    def _paths(self) -> list[Path]:
        folders = (Path(os.path.expandvars(it)).expanduser() for it in _FOLDERS)
        paths = (it for folder in folders for it in folder.rglob("*") if it.suffix.lower() in (".ttf", ".ttc", ".otf"))
        return sorted(paths, key=lambda it: (not it.name.lower().startswith(_PLAIN), len(it.name), it))


def _has(font: Any, letter: str) -> bool:
    """A font draws all that it lacks as one and the same box."""
    return bytes(font.getmask(letter)) != bytes(font.getmask(_NO_LETTER))
