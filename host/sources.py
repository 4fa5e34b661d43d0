"""The files that a prompt names, whichever pack's node will read them, and whether or not it has run yet."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import host
from ..core import WeightloomError
from ..core.files.listing import is_weights
from ..core.files.load import files_of
from ..core.files.paths import relative_parts
from . import catalogue
from .links import PRIMITIVES, SWEEP, Graph, ancestry, is_link, parents
from .mentions import mentions
from .sweeps.grid import combinations, typed_axes

_LOADS = ("WeightloomLoad", "WeightloomLoadProfile")
# A loader lists names within one kind of folder, and the name of its input tells which.
_KINDS = {"ckpt": "checkpoints", "unet": "diffusion_models", "lora": "loras", "vae": "vae", "clip": "text_encoders"}
_NAMES_A_MODEL = re.compile(rf"(?:{'|'.join(_KINDS)}|checkpoint|model)_?(?:name|path|file)", re.IGNORECASE)
_LORA_IN_A_PROMPT = re.compile(r"<lora:([^:>]+)")
_CONFIGS = ("config.json", "model_index.json", "adapter_config.json")
_LONGEST_NAME = 1000


def named_files(graph: Graph) -> Iterator[tuple[Path, str]]:
    """Each file or model's folder, with the id of the node that names it."""
    wires = [(it[0], name) for node in graph.values() for name, it in node["inputs"].items() if is_link(it)]
    only_name_saves = {source for source, _ in wires} - {source for source, name in wires if name != "filename"}
    for node_id, node in graph.items():
        kind = node["class_type"]
        if kind in _LOADS or not (kind.startswith("Weightloom") or kind in PRIMITIVES or node_id in only_name_saves):
            for name, value in node["inputs"].items():
                for text in set(_texts(graph, value)):
                    paths = _as_load_reads(text) if kind in _LOADS else as_others_read(text, name.lower())
                    yield from ((path, node_id) for path in paths)
    yield from ((path, it.reader) for it in mentions(graph) if it.is_in_list and (path := it.path))


def unknown_readers(graph: Graph, save_id: str) -> Iterator[str]:
    """The loaders that may read any file, since a node has yet to work out the name.

    Not the Loads whose models this Save has in hand, nor the loaders that wait for it.
    """
    ours = {node_id: node for node_id, node in graph.items() if node["class_type"].startswith("Weightloom")}
    in_hand = ancestry(ours, [save_id])
    for node_id, node in graph.items():
        names = [name for name in node["inputs"] if node["class_type"] in _LOADS or _NAMES_A_MODEL.search(name)]
        before = ancestry(graph, (it[0] for name in names if is_link(it := node["inputs"][name])))
        if node_id not in in_hand and save_id not in before and not all(_is_typed(graph, it) for it in before):
            yield node_id


def _is_typed(graph: Graph, node_id: str) -> bool:
    """Whether a node's output is typed into the prompt. A Sweep's last run is no guide to its next."""
    if graph[node_id]["class_type"] == SWEEP:
        return not any(parents(graph[it]) for it in parents(graph[node_id]) if it in graph)
    return graph[node_id]["class_type"] in PRIMITIVES


def _texts(graph: Graph, value: Any) -> Iterator[str]:
    """The texts that an input may get, as far as the prompt tells."""
    pending, followed = [value], set()
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield from (f"{name}.safetensors" for name in _LORA_IN_A_PROMPT.findall(value))
            if len(value) <= _LONGEST_NAME:
                yield value
        elif not is_link(value):
            if isinstance(value, dict | list):
                pending += value.values() if isinstance(value, dict) else value
        elif value[0] in graph and tuple(value) not in followed:
            followed.add(tuple(value))
            source = graph[value[0]]
            if source["class_type"] in PRIMITIVES:
                pending.append(source["inputs"].get("value"))
            elif source["class_type"] == SWEEP and (axes := typed_axes(graph, value[0])):
                with suppress(WeightloomError):  # the Sweep says so
                    pending += [it.text for values in combinations(*axes) for it in values[value[1] :][:1]]


def _as_load_reads(name: str) -> Iterator[Path]:
    with suppress(WeightloomError):
        yield (entry := catalogue.locate(name.replace("\\", "/"), suggest=False))
        yield from (it.path for it in files_of(entry, catalogue.has_own_folder(name)))


def as_others_read(text: str, input_name: str) -> list[Path]:
    """The files that another pack's loader may open for this text."""
    text = text.strip().strip('"')
    if not is_weights(text) and not re.search("path|model|dir|folder", input_name):
        return []
    if os.path.isabs(text):
        is_remote = text.replace("\\", "/").startswith("//")  # a stranger's workflow must not make us call on a server
        found = [] if is_remote else [Path(text)]
    else:
        found = _within_folders(text, input_name)
    paths = [it for it in found if os.path.isfile(it) or any(os.path.isfile(it / name) for name in _CONFIGS)]
    for entry in [it for it in paths if is_weights(it.name)]:
        with suppress(WeightloomError):
            paths += [it.path for it in files_of(entry, side_files=False)]
    return paths


def _within_folders(text: str, input_name: str) -> list[Path]:
    """In each kind of folder, the file that a loader would open."""
    try:
        parts = relative_parts(text, "", "")
    except WeightloomError:
        return []
    output = host.current().output_folder()
    folders = host.current().model_folders() | {"output": [output], "base": [output.parent]}
    existing = {
        kind: [path for root in roots if os.path.exists(path := root.joinpath(*parts))]
        for kind, roots in folders.items()
    }
    hinted = [path for word, kind in _KINDS.items() if word in input_name for path in existing.get(kind, [])[:1]]
    return hinted or [*(paths[0] for paths in existing.values() if paths), *_as_load_reads(text)]
