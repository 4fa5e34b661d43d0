"""Errors as a node shows them: its room is for the cause, not for a long path."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from .. import host
from ..core import WeightloomError

_LEADING_PATH = re.compile(r"([^:]+)[/\\]([^/\\:]+?\.(?:safetensors|sft|gguf|ckpt|pth?|bin|json))(?=[ :,])")
_SHORT_PATH = 50


def shortened(message: str) -> str:
    """Name files as Load lists them. Of a long path at the start, only the file's name stays there."""
    if not re.search(r"[/\\]", message):
        return message
    roots = [("output", host.current().output_folder())]
    roots += [(kind, root) for kind, group in host.current().model_folders().items() for root in group]
    for kind, root in roots:
        message = message.replace(os.path.join(os.path.abspath(root), ""), f"{kind}/")
    path = _LEADING_PATH.match(message) if message.partition("/")[0] in dict(roots) else None
    if not path or path.end() <= _SHORT_PATH or ". " in path[1]:
        return message
    return f"{message[path.start(2) :]} The file is in {path[1]}."


@contextmanager
def shortening() -> Iterator[None]:
    try:
        yield
    except WeightloomError as error:
        error.args = (shortened(str(error)),)
        raise
