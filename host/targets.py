"""What one run writes, over all its Saves. No file may take the place of one that the run reads or writes."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path

from .. import host
from ..core import WeightloomError
from ..core.basics.wording import some
from ..core.files.saving.target import Losses
from .links import Graph, label_of
from .sources import named_files, unknown_readers


@dataclass(frozen=True)
class PlannedOutput:
    path: Path  # before any number is added
    node_id: str
    label: str  # of the node, and of its values in a sweep
    if_exists: str
    sources: frozenset[Path] = frozenset()

    @cached_property
    def place(self) -> Path:
        return _place(self.path)


def require_no_loss(targets: Sequence[PlannedOutput], graph: Graph) -> None:
    if replacing := [it for it in targets if it.if_exists == "replace" and os.path.lexists(it.path)]:
        readers = {path: "" for it in targets for path in it.sources}
        readers |= {path: f", by {label_of(graph, node_id)}" for path, node_id in named_files(graph)}
        losses = Losses(readers)
        for target in replacing:
            if source := losses.by_replacing(target.path):
                raise WeightloomError(
                    f"{target.label} would replace {target.path}, which is read by this very graph ({source.name}"
                    f"{readers[source]}). Save under another name, or set `if_exists` to `number`."
                )
            if reader := next(unknown_readers(graph, target.node_id), None):
                raise WeightloomError(
                    f"{target.label} would replace {target.path}, and {label_of(graph, reader)} may have yet to read "
                    "that file: another node works out its name. Type the name into that loader or its Sweep, or set "
                    "`if_exists` to `number`."
                )
    # A Save that could not be foreseen may find its name taken by one that ran before it.
    earlier = [(done, it) for done, _ in written(graph) for it in targets if it.node_id != done.node_id]
    for pair in [*combinations(targets, 2), *earlier]:
        outer, inner = sorted(pair, key=lambda it: len(it.place.parts))
        is_numbered = outer.if_exists == "number" or (inner.if_exists == "number" and inner.place == outer.place)
        if not is_numbered and inner.place.is_relative_to(outer.place):
            raise WeightloomError(
                f"{outer.label} and {inner.label} would both write to {outer.path}, and one result would be lost. "
                "Give each a `filename` of its own."
            )


def avoiding(targets: Sequence[PlannedOutput]) -> Callable[[Path], bool]:
    """A test for the paths that numbering must skip: those that loaders list, or that the run will write."""
    fixed = {it.place for it in targets if it.if_exists != "number"}
    return lambda path: _place(path) in fixed or bool(host.current().namesakes(path))


def _place(path: Path) -> Path:
    """A canonical form of the path, which ignores case, as some drives do."""
    return Path(os.path.join(os.path.realpath(path.parent), path.name).casefold())


def written(graph: Graph) -> list[tuple[PlannedOutput, bool]]:
    """The files that this run has written so far, each with whether it replaced one. Each run has its own prompt."""
    session = host.session()
    if session.run[0] is not graph:
        session.run = graph, []
    return session.run[1]


def so_far(graph: Graph) -> str:
    """Sentences that say what a stopped run has already written. Empty if it has written nothing."""
    sentences = []
    for verb, is_replaced in (("replaced", True), ("saved", False)):
        if names := [host.current().shown(it.path) for it, replaced in written(graph) if replaced == is_replaced]:
            sentences.append(f"This run has already {verb} {some(names, len(names))}.")
    return " ".join(sentences)


@contextmanager
def reporting_writes(graph: Graph, node_id: str) -> Iterator[None]:
    """Add to any error's message what the run wrote before it. A cancel has no message, so the host is told."""
    try:
        yield
    except WeightloomError as error:
        if not (done := so_far(graph)):
            raise
        cause = re.sub(r"Nothing was (replaced|written)", r"That file was not \1", str(error))  # said of one save
        raise WeightloomError(f"{cause} {done}") from error
    except BaseException:
        if paths := [it.path for it, _ in written(graph) if it.node_id == node_id]:
            host.current().saved_before_stop(node_id, paths)
        raise
