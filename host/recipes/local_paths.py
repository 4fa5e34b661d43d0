"""Taking this machine's paths out of a workflow. Only their last names stay, and all other text."""

import os
import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

_USUAL_TOP_FOLDERS = ("home", "Users", "root", "mnt", "media", "tmp", "Volumes")
_SLASH = r"(?:\\{1,2}|/)"  # JSON within text doubles its backslashes
_AFTER_A_GAP = r"""(?<![^\s"'`(\[{<>=:,;|*\u2018\u201c\uff08\uff0c\uff1a])"""  # not the `/root` of `loras/root`
_FOLDER = re.compile(rf'(?P<name>[^\\/:*?"<>|\x00-\x1f]{{1,255}})(?P<slash>{_SLASH})')
_PROSE = re.compile(r"\.[A-Za-z]\w{0,11}[^\w.-]|[.,;!]\s|[\uff0c\u3002]|^\s|[\s,;=(\[]$")
_EXTENSION = re.compile(r"\.[A-Za-z]\w{0,11}$")


class PathCutter:
    """Paths are told by how they begin. The text is a stranger's, so the disk is never asked about it."""

    def __init__(self, home: PurePath, folders: Iterable[PurePath]) -> None:
        """`folders` are known to be local, whatever their names look like."""
        known = sorted({it for it in (home, *folders) if it.is_absolute() and it.name}, key=str, reverse=True)
        _, top_folders, _ = next(os.walk("/"), ("", [], []))
        tops = "|".join(map(re.escape, {*_USUAL_TOP_FOLDERS, *top_folders, *(it.parts[1] for it in known)}))
        beginnings = [
            *(_spellings(folder) + _SLASH for folder in known),
            rf"(?<![A-Za-z0-9])[A-Za-z]:{_SLASH}(?=[\w.$!@#])",
            rf"{_AFTER_A_GAP}\\{{2,4}}(?:\?\\(?:UNC\\|[A-Za-z]:\\)|[\w.$-]{{1,255}}{_SLASH})",
            rf"{_AFTER_A_GAP}(?:~{_SLASH}|/(?:{tops})/)(?=\S)",
            r"\bfile:///?(?:[A-Za-z]:/)?",
        ]
        self._beginning = re.compile("|".join([r"(?P<url>\bhttps?://[^\s\"]*)", *beginnings]))
        # Its last name is the user's. A short one, such as `/root`, tells nothing.
        self._bare_home = re.compile(rf"{_spellings(home)}(?![\w\\/-]|\.\w)") if len(home.parts) > 2 else None

    def cut(self, value: Any) -> Any:
        """Any JSON value. Other nodes and notes may hold paths anywhere."""
        if isinstance(value, dict):
            return {self.cut(key): self.cut(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.cut(item) for item in value]
        if not isinstance(value, str) or not ("/" in value or "\\" in value):
            return value
        text = self._bare_home.sub("~", value) if self._bare_home else value
        kept, position = [], 0
        while beginning := self._beginning.search(text, position):
            if beginning["url"]:
                kept.append(text[position : beginning.end()])
                position = beginning.end()
            else:
                kept.append(text[position : beginning.start()])
                position = _after_folders(text, beginning)
        return "".join(kept) + text[position:]


def _spellings(folder: PurePath) -> str:
    """A pattern for the folder with either slash, in any case."""
    gap = "(?<![A-Za-z0-9])" if folder.drive else _AFTER_A_GAP
    return f"{gap}(?i:{_SLASH.join(map(re.escape, folder.as_posix().split('/')))})"


def _after_folders(text: str, beginning: re.Match[str]) -> int:
    """Where a path's last name starts. Folders may have spaces, and the words after a path may have slashes."""
    position = beginning.end()
    is_one_file = beginning.start() == 0 and _EXTENSION.search(text)
    while (folder := _FOLDER.match(text, position)) and not _PROSE.search(folder["name"]):
        _, *more_words = folder["name"].split()
        if folder["slash"] == "/":
            is_folder = is_one_file or all(word.lstrip("(")[:1].isupper() for word in more_words)
        else:
            is_folder = not (more_words and text.startswith(("(", ")"), folder.end()))  # prompts escape brackets
        if not is_folder:
            break
        position = folder.end()
    return position
