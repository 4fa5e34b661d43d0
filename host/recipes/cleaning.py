"""The part of a workflow that may be published with a file: what leads to its Save, without secrets or local paths."""

import json
import re
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from ... import host
from ...core import WeightloomError
from ..links import Graph, ancestry, is_link, label_of
from .local_paths import PathCutter
from .places import NodeInput, feeding, our_inputs, title_of
from .secrets import is_secret, without_logins, without_named_secrets

WITHHELD = "<kept private>"  # in place of a text that our nodes need: an empty one would run, with another result
_SHORTEST_SECRET = 8  # a shorter one would be found by chance in other text


@dataclass
class Cleaner:
    secrets: Iterable[str] = ()  # they are taken out wherever else they stand

    @cached_property
    def _paths(self) -> PathCutter:
        output, models = host.current().output_folder().absolute(), host.current().model_folders()
        return PathCutter(Path.home(), [output, output.parent, *(root.parent for root in chain(*models.values()))])

    def cleaned(self, value: Any, is_free_text: bool = True) -> Any:
        """A JSON value without secrets or local paths. Only free text loses a `key = value`, which rules also have."""
        if isinstance(value, dict):
            is_named = isinstance(name := value.get("name"), str) and is_secret(name)  # as in a list of headers
            return {
                self.cleaned(key): blank(it) if is_secret(key) or (is_named and key == "value") else self.cleaned(it)
                for key, it in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.cleaned(it) for it in value]
        if not isinstance(value, str):
            return value
        if value.lstrip().startswith(("{", "[")):
            with suppress(ValueError, RecursionError):  # then it is cleaned as plain text
                parsed = json.loads(value)
                return value if (clean := self.cleaned(parsed)) == parsed else json.dumps(clean, ensure_ascii=False)
        for secret in self.secrets:
            value = value.replace(secret, "")
        value = without_logins(value)
        value = without_named_secrets(value) if is_free_text else value
        return self._paths.cut(value) if "/" in value or "\\" in value else value


def blank(value: Any) -> Any:
    """An empty value of the same type. A switch, such as `use_auth_token`, hides nothing."""
    if value is None or isinstance(value, bool):
        return value
    return "" if is_link(value) else type(value)()


def cleaner_for(graph: Graph, places: Iterable[NodeInput]) -> Cleaner:
    texts = (it for node_id, name in places if isinstance(it := graph[node_id]["inputs"].get(name), str))
    parts = {part.strip() for text in texts for part in (text, *re.split(r"[,;\n]", text))}
    return Cleaner(sorted((it for it in parts if len(it) >= _SHORTEST_SECRET), key=len, reverse=True))


def public_graph(
    graph: Graph,
    save_id: str,
    places: set[NodeInput],
    cleaner: Cleaner,
    widgets: Mapping[str, Container[str]],
    metadata: Mapping[str, str],
) -> tuple[Graph, list[NodeInput]]:
    """The cleaned graph, and the inputs that lost something. Nodes that only fed a secret are dropped.

    What Metadata has put into the file's `metadata` is there for all to read, and stays as it was typed.
    """
    settings = {it for it in our_inputs(graph) if it[1] in widgets.get(graph[it[0]]["class_type"], ())}
    notes = {it for it in settings if graph[it[0]]["class_type"] == "WeightloomMetadata"}
    needed, in_metadata = feeding(graph, settings - notes), feeding(graph, notes)
    published = "\n".join(f"{name}={text}" for name, text in metadata.items())

    def kept(place: NodeInput, value: Any, kind: str) -> Any:
        if place in places:
            return value if place in needed and not isinstance(value, str) else blank(value)
        if is_link(value) or kind.startswith("WeightloomLoad"):  # those take only names within the model folders
            return value
        is_free_text = place not in needed and (place in in_metadata or not kind.startswith("Weightloom"))
        return cleaner.cleaned(value, is_free_text)

    public: Graph = {}
    changed = []
    for node_id in ancestry(graph, [save_id]):
        kind, inputs = graph[node_id]["class_type"], {}
        for name, value in graph[node_id]["inputs"].items():
            place = node_id, name
            if not is_link(value) and host.current().ignores(kind, name):  # such as a result that the node shows
                continue
            inputs[name] = kept(place, value, kind)
            if inputs[name] != value and place in in_metadata and isinstance(value, str):
                inputs[name] = "\n".join(
                    line if all(it.strip() in published for it in line.split("=", 1)) else kept(place, line, kind)
                    for line in value.split("\n")
                )
            if inputs[name] != value:
                changed.append(place)
                inputs[name] = WITHHELD if place in needed else inputs[name]
        title = cleaner.cleaned(title_of(graph[node_id]))
        public[node_id] = {"class_type": kind, "inputs": inputs, **({"_meta": {"title": title}} if title else {})}
    public = {node_id: public[node_id] for node_id in ancestry(public, [save_id])}
    return public, [place for place in changed if place[0] in public]


def require_nothing_withheld(graph: Graph, node_ids: Iterable[str]) -> None:
    for node_id in node_ids:
        if names := [name for name, value in graph[node_id]["inputs"].items() if value == WITHHELD]:
            raise WeightloomError(
                f"`{names[0]}` of {label_of(graph, node_id)} was kept private when this workflow was saved, and the "
                f"result depends on it. Type it in, or on the command line, pass `--set {node_id}.{names[0]}=...`."
            )
