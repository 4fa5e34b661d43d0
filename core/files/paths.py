"""Names that come from workflows and indexes. They are judged as text, so that a user's own links still work."""

import re

from ..basics.errors import WeightloomError

_DRIVE = re.compile(r"[A-Za-z]:")
_NOT_ON_WINDOWS = re.compile(r'[<>:"|?*\x00-\x1f]|[ .]$|^(con|prn|aux|nul|com[0-9]|lpt[0-9])(\.|$)', re.IGNORECASE)
_NOT_TEXT = re.compile(r"[\x00\ud800-\udfff]")
_MOST_BYTES = 200  # leaves room for a number and an extension


def relative_parts(name: str, what: str, folder: str) -> list[str]:
    """Split a path at either slash, and refuse one that would leave its folder on any system."""
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
    # Windows ignores trailing dots and spaces, so `.. ` climbs as well.
    if name.startswith(("/", "\\")) or any(_DRIVE.match(part) or not part.strip(". ") for part in parts):
        raise WeightloomError(f"{what} is {name!r}, which leads outside {folder}. Use a name within it.")
    if not parts or _NOT_TEXT.search(name):
        raise WeightloomError(f"{what} is {name!r}, which names no file. Give a file name.")
    return parts


def require_portable(parts: list[str], what: str) -> None:
    """Refuse names that some system forbids, so that a shared workflow saves everywhere."""
    for part in parts:
        if _NOT_ON_WINDOWS.search(part) or len(part.encode()) > _MOST_BYTES:
            raise WeightloomError(
                f"{what} has the part {part!r}, which not every system allows. Keep it under {_MOST_BYTES} bytes, "
                'without < > : " | ? * or a dot or space at its end, and avoid device names such as NUL.'
            )
