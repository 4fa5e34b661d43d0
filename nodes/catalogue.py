"""Models by the names that workflows use: `folder/relative/path`."""

import os
from pathlib import Path

from ..core import WeightloomError, find_models
from ..core.disk.listing import is_weights
from ..core.disk.paths import relative_parts
from ..core.wording import suggestion
from . import host


def model_names() -> list[str]:
    folders = host.current().model_folders()
    names = {f"{kind}/{entry}" for kind, roots in folders.items() for root in roots for entry in find_models(root)}
    return sorted(names, key=str.casefold)


def locate(name: str) -> Path:
    kind, *rest = relative_parts(name, "`checkpoint`", "the model folders")
    for root in host.current().model_folders().get(kind, ()):
        path = root.joinpath(*rest)
        if rest and is_weights(path.name) and os.path.lexists(path):
            return path
    near = suggestion("/".join([kind, *rest]), model_names())
    raise WeightloomError(f"There is no model {name} in the model folders.{near or ' Put it there, or pick another.'}")


def has_own_folder(name: str) -> bool:
    """A file that lies directly in `checkpoints` does not own the files around it."""
    return len(relative_parts(name, "`checkpoint`", "the model folders")) > 2
