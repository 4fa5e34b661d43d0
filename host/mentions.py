"""Where a graph names the models that Weightloom's nodes open."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..core import WeightloomError
from . import catalogue, lora_lists
from .links import PRIMITIVES, SWEEP, Graph, is_link
from .sweeps.fields import has_fields
from .sweeps.values import read_axis

_INPUTS = {"WeightloomLoad": "checkpoint", "WeightloomLoadProfile": "file", "WeightloomBakeLora": "more_loras"}


@dataclass(frozen=True)
class Mention:
    typed: str
    reader: str  # the node that opens it
    holder: tuple[str, str]  # the node and the input whose text has the name
    is_in_list: bool

    @property
    def path(self) -> Path | None:
        """None if it is not here."""
        with suppress(WeightloomError):
            name = lora_lists.listed_name(self.typed) if self.is_in_list else self.typed.replace("\\", "/")
            return catalogue.locate(name, suggest=False)
        return None


def mentions(graph: Graph) -> list[Mention]:
    found: list[Mention] = []
    for node_id, node in graph.items():
        if node["class_type"] in _INPUTS:
            with suppress(WeightloomError):  # the node says what is wrong with its text
                found += _of_input(graph, node_id, _INPUTS[node["class_type"]])
    return [it for it in found if it.typed and not catalogue.is_placeholder(it.typed) and not has_fields(it.typed)]


def _of_input(graph: Graph, reader: str, name: str) -> Iterator[Mention]:
    holder, value = (reader, name), graph[reader]["inputs"].get(name)
    kind = graph.get(value[0], {}).get("class_type") if is_link(value) else None
    if kind in PRIMITIVES or kind == SWEEP:
        holder = value[0], "value" if kind in PRIMITIVES else "y" if value[1] else "x"
        value = graph[holder[0]]["inputs"].get(holder[1])
    if isinstance(value, str):
        for text in [it.text for it in read_axis(value, "") if not it.pattern] if kind == SWEEP else [value]:
            is_list = name == "more_loras"
            names = [it.typed for it in lora_lists.read_list(text)] if is_list else [text]
            yield from (Mention(it, reader, holder, is_list) for it in names)


def with_names(text: str, new_names: Mapping[str, str]) -> str:
    """Replace whole names in a list, all at once: two files may have swapped theirs."""
    names = "|".join(map(re.escape, sorted(new_names, key=len, reverse=True)))
    whole = rf"""((?:^|[,;"]|<lora:|<lyco:)[ \t\ufeff]*)({names})(?=[ \t]*(?:[\r\n,;:=>"\uff1a\uff1d]|$))"""
    return re.sub(whole, lambda it: it[1] + new_names[it[2]], text, flags=re.MULTILINE)
