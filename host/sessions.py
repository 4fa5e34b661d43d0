"""The host in charge, and all that is remembered from one run to the next. No other module here keeps state."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

from ..core import StateDict
from .interface import Host
from .last_runs import LastRuns
from .watch import Stamp, Watch

if TYPE_CHECKING:
    from .recipes.fingerprints import Fingerprint
    from .saved_files import Written
    from .targets import PlannedOutput

Stamps = dict[Path, Stamp]


@dataclass
class Session:
    host: Host
    watch: Watch = field(default_factory=Watch)  # the files that nodes read and wrote
    listings: dict[Path, tuple[Stamps, list[str]]] = field(default_factory=dict)  # the models under each root
    saves: WeakKeyDictionary[StateDict, dict[str, tuple["Written", Stamps]]] = field(default_factory=WeakKeyDictionary)
    temporary_files: WeakSet[Any] = field(default_factory=WeakSet)  # that back models which the bridges made
    fingerprints: dict["Fingerprint", "Fingerprint"] = field(default_factory=dict)  # each keeps its hashes
    last_runs: LastRuns = field(default_factory=LastRuns)
    swept_sizes: LastRuns = field(default_factory=LastRuns)  # of the models that bridges built for a Sweep's values
    run: tuple[object, list[tuple["PlannedOutput", bool]]] = (None, [])  # the last prompt that saved, and what it wrote


_session: Session | None = None


def session() -> Session:
    global _session
    if _session is None:  # only ComfyUI runs a node without `using`
        from .comfy.host import ComfyHost

        _session = Session(ComfyHost())
    return _session


def current() -> Host:
    return session().host


@contextmanager
def using(host: Host) -> Iterator[None]:
    global _session
    before, _session = _session, Session(host)
    try:
        yield
    finally:
        _session = before
