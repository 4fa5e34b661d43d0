"""Taking this machine's paths out of a workflow. Only their last names stay, and all other text."""

import os
import re
from collections.abc import Iterable
from pathlib import PurePath

_USUAL_TOP_FOLDERS = (
    *("home", "Users", "root", "mnt", "media", "tmp", "Volumes", "opt", "srv", "var", "usr"),
    *("data", "workspace", "content", "scratch", "storage", "kaggle"),
)
_SLASH = r"(?:\\+|/+)"  # JSON within text doubles its backslashes
_AFTER_A_GAP = r"""(?<![^\s"'`(\[{<>=:,;|*\u2018\u201c\uff08\uff0c\uff1a])"""  # not the `/root` of `loras/root`
_FOLDER = re.compile(rf'(?P<name>[^\\/:*?"<>|\x00-\x1f]{{1,255}}){_SLASH}')
_EXTENSION = (
    r"\.(?i:safetensors|sft|gguf|ckpt|pth?|bin|onnx|json|ya?ml|txt|csv|png|jpe?g|webp|gif|mp[34]|mov|wav|exe)\b"
)
# A folder's name may have spaces, commas and dots. So in doubt, words before a slash are a folder, and go.
_PROSE = re.compile(rf"{_EXTENSION}[^\w.-]|\u3002|^\s|[\s,;=(\[]$")
_SENTENCE = re.compile(r"\w+ (?:is|are) [a-z]+/[a-z]+(?![\w\\/-]|\.\w)")  # as in `/tmp/out is black/white`
_ESCAPED_BRACKETS = r"\([^\\]*\\+\)"  # as prompts have them
_ESCAPE = re.compile(rf"(?<=\\)(?:{_ESCAPED_BRACKETS}|\))")
_HOMES = re.compile(r"(?i:[\\/](?:home|users)[\\/]+)$")
_USER = re.compile(r"[\w@-]+(?:(?:\.|\.? (?=[A-Z])|, (?=[A-Z]))[\w@-]+)*")


class PathCutter:
    """Finds paths by how they begin, and cuts their folders. It never looks up a stranger's text on the disk."""

    def __init__(self, home: PurePath, folders: Iterable[PurePath]) -> None:
        """`folders` are known to be local, whatever their names look like."""
        known = sorted({it for it in (home, *folders) if it.is_absolute() and it.name}, key=str, reverse=True)
        _, top_folders, _ = next(os.walk("/"), ("", [], []))
        tops = "|".join(map(re.escape, {*_USUAL_TOP_FOLDERS, *top_folders, *(it.parts[1] for it in known)}))
        beginnings = [
            *(_spellings(folder) + _SLASH for folder in known),
            rf"(?<![A-Za-z0-9])[A-Za-z]:{_SLASH}(?![\s\\/)]|$|{_ESCAPED_BRACKETS})",
            rf"{_AFTER_A_GAP}\\{{2,4}}(?:\?\\(?:UNC\\|[A-Za-z]:\\)|[\w.$-]{{1,255}}{_SLASH})",
            rf"{_AFTER_A_GAP}(?:(?:~\w*|%\w+%|\$\{{?HOME\}}?|\.\.){_SLASH}|{_SLASH}(?:{tops}){_SLASH})(?=\S)",
            r"(?<![^\s\"'=])//[\w.$-]{1,255}/(?=\S)",
            rf"{_AFTER_A_GAP}(?:/[\w.-]{{1,255}}/|\\\w[\w. -]{{1,255}}\\)(?=[^\n:\"]{{0,1000}}?{_EXTENSION})",
            r"\bfile:///?(?:[A-Za-z]:/)?",
        ]
        self._beginning = re.compile("|".join([r"(?P<url>\b(?:https?|wss?|s?ftp|s3)://[^\s\"]*)", *beginnings]))
        # Its last name is the user's. A short one, such as `/root`, tells nothing.
        self._bare_home = re.compile(rf"{_spellings(home)}(?![\w\\/-]|\.\w)") if len(home.parts) > 2 else None

    def cut(self, text: str) -> str:
        text = self._bare_home.sub("~", text) if self._bare_home else text
        kept, position = [], 0
        while beginning := self._beginning.search(text, position):
            if beginning["url"]:
                kept.append(text[position : beginning.end()])
                position = beginning.end()
            else:
                kept.append(text[position : beginning.start()])
                position = _after_folders(text, beginning.end())
                if _HOMES.search(text, beginning.start(), position) and (user := _USER.match(text, position)):
                    kept.append("~")
                    position = user.end()
        return "".join(kept) + text[position:]


def _spellings(folder: PurePath) -> str:
    """A pattern for the folder with either slash, in any case."""
    gap = "(?<![A-Za-z0-9])" if folder.drive else _AFTER_A_GAP
    return f"{gap}(?i:{_SLASH.join(map(re.escape, folder.as_posix().split('/')))})"


def _after_folders(text: str, position: int) -> int:
    """Where a path's last name starts."""
    while (folder := _FOLDER.match(text, position)) and not _PROSE.search(folder["name"]):
        if _ESCAPE.match(text, folder.end()) or _SENTENCE.match(text, position):
            break
        position = folder.end()
    return position
