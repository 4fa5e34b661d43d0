"""Models by the names that workflows use: `folder/relative/path`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from ..core import WeightloomError, find_models
from ..core.disk.listing import is_weights
from ..core.disk.paths import relative_parts
from ..core.wording import suggestion
from . import host

PROFILES = "weightloom_profiles"  # the folder of profiles, under `models` and under `output`
_allowed: ContextVar[frozenset[str] | None] = ContextVar("allowed", default=None)


def model_names(profiles: bool = False) -> list[str]:
    folders = {kind: roots for kind, roots in host.current().model_folders().items() if (kind == PROFILES) == profiles}
    names = {f"{kind}/{entry}" for kind, roots in folders.items() for root in roots for entry in find_models(root)}
    return sorted(names, key=str.casefold)


def locate(name: str, suggest: bool = True) -> Path:
    if name in host.current().aliases:
        return host.current().aliases[name]
    kind, *rest = relative_parts(name, "The model's name", "the model folders")
    tidy, allowed = "/".join([kind, *rest]), _allowed.get()
    for root in host.current().model_folders().get(kind, ()) if allowed is None or tidy in allowed else ():
        path = root.joinpath(*rest)
        if rest and is_weights(path.name) and os.path.lexists(path):
            return path
    known = model_names(kind == PROFILES) if suggest else []
    moved = [other for other in known if other.endswith("/" + "/".join(rest))]
    near = f" Did you mean {' or '.join(moved[:3])}?" if moved else suggestion(tidy, known)
    raise WeightloomError(f"There is no model {name} in the model folders.{near or ' Put it there, or pick another.'}")


def has_own_folder(name: str) -> bool:
    """A file that lies directly in `checkpoints` does not own the files around it."""
    return len(relative_parts(name, "The model's name", "the model folders")) > 2


@contextmanager
def only_listed() -> Iterator[None]:
    """Within this, `locate` finds nothing but what the drop-down lists."""
    token = _allowed.set(frozenset(model_names() + model_names(profiles=True)))
    try:
        yield
    finally:
        _allowed.reset(token)
