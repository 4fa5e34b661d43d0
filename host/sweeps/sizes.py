"""The file size of the models that a sweep varies, for a node that sees only their pictures."""

from ... import host
from ...core import StateDict
from ...core.ops.file_size import file_size
from ..links import Graph, ancestry
from ..sources import as_others_read
from .grid import Cell, relevant_settings


def note_size(graph: Graph, bridge: str, cell: Cell, state_dict: StateDict) -> None:
    if cell:
        (sizes,) = host.session().swept_sizes.recall(graph, bridge) or ({},)
        host.session().swept_sizes.remember(graph, bridge, (sizes | {_values(cell): file_size(state_dict)},))


def swept_size(graph: Graph, node_id: str, cell: Cell) -> int:
    """The size of what bridges before the node built for this cell, or else of the files that its values name."""
    noted = filter(None, (host.session().swept_sizes.recall(graph, it) for it in ancestry(graph, [node_id])))
    built = sum(sizes.get(_values(cell), 0) for (sizes,) in noted)
    named = {path for it in relevant_settings(cell) for path in as_others_read(it.value.text, it.title)}
    return built or sum(path.stat().st_size for path in named if path.is_file())


def _values(cell: Cell) -> tuple[str, ...]:
    return tuple(it.value.text for it in cell)
