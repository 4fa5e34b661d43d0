import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..core import Report, StateDict
from ..core.engine import Progress
from ..core.files.containers.container import Loader
from .links import PRIMITIVES


class Host(ABC):
    embeds_workflows = True
    aliases: Mapping[str, Path] = {}  # names for files that the user gave on the command line

    @abstractmethod
    def model_folders(self) -> dict[str, list[Path]]:
        """The roots of each kind of model folder, in order of precedence."""

    @abstractmethod
    def output_folder(self) -> Path: ...

    def namesakes(self, path: Path) -> list[Path]:
        """The other files that loaders list under the same name as this one, since a kind has several roots."""
        listed = [
            other / path.relative_to(os.path.abspath(root))
            for roots in self.model_folders().values()
            for root in roots
            if path.is_relative_to(os.path.abspath(root))
            for other in roots
        ]
        real = os.path.realpath(path)
        return [other for other in dict.fromkeys(listed) if os.path.exists(other) and os.path.realpath(other) != real]

    def shown(self, path: Path) -> str:
        """How a report names a saved file."""
        return str(path)

    def choices(self, name: str) -> list[str]:
        """ComfyUI's own choices for a `clip_type`, `sampler_name` or `scheduler`."""
        return []

    def total_ram(self) -> int | None:
        """Bytes of RAM plus swap, where that is known."""
        return None

    def place_in_list(self) -> int:
        """The index of the list item that the running node is called for."""
        return 0

    def running_graph(self) -> dict[str, Any]:
        """The prompt that is running, which ComfyUI does not give to `IS_CHANGED`."""
        return {}

    def input_of(self, node_type: str, name: str) -> tuple[Any, Mapping[str, Any]]:
        """The type or the choices of an input of another pack's node, and its options. `*` if it is not known."""
        return PRIMITIVES.get(node_type, "*"), {}

    def ignores(self, node_type: str, name: str) -> bool:
        """Whether a value of that name in a prompt never reaches the node."""
        return False

    def saved_before_stop(self, node_id: str, paths: Sequence[Path]) -> None:  # noqa: B027
        """Tell the user which files a Save had finished when it was cancelled."""

    def verdict(
        self, state_dict: StateDict, loader: Loader | None = None, quant_layout: str = "auto", stops: bool = False
    ) -> Report:
        """What ComfyUI would make of the saved file, where there is a ComfyUI to ask."""
        return Report()

    @contextmanager
    def progress(self, label: str) -> Iterator[Progress]:
        """A bar on the console, in bytes."""
        with tqdm(desc=label, unit="B", unit_scale=True, delay=0.3) as bar:

            def advance(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            yield advance
