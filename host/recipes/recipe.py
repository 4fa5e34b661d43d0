"""The metadata by which a saved file opens as its workflow, and can be made again."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from ... import __version__
from ...core import WeightloomError
from ...core.basics.json_text import parse_object
from ...core.basics.source_file import SourceFile
from ...core.engine import Progress
from .. import catalogue
from ..links import Graph

RECIPE, RECIPE_FORMAT = "weightloom", 1
_SAMPLES, _SAMPLE_BYTES, _READ_BYTES = 64, 2**14, 2**22


def embedded_metadata(
    graph: Graph, drawing: Any, sources: Iterable[SourceFile], full_hash: bool, progress: Progress
) -> dict[str, str]:
    """The metadata entries of a recipe. The graph and the drawing must have been cleaned already."""
    named = {source.name: source for source in sources if source.name}
    recipe = {
        "format": RECIPE_FORMAT,
        "version": __version__,
        "nodes": graph,
        "sources": {name: _fingerprint(named[name], full_hash, progress) for name in sorted(named)},
    }
    entries = {RECIPE: recipe, "prompt": graph, **({"workflow": drawing} if drawing else {})}
    return {name: json.dumps(entry) for name, entry in entries.items()}


def read_recipe(metadata: Mapping[str, str], where: object) -> dict[str, Any] | None:
    if RECIPE not in metadata:
        return None
    recipe = parse_object(metadata[RECIPE], f"The recipe in {where}")
    if recipe.get("format") != RECIPE_FORMAT:
        raise WeightloomError(
            f"The recipe in {where} has format {str(recipe.get('format'))[:20]}, and this Weightloom reads format "
            f"{RECIPE_FORMAT}. Update Weightloom."
        )
    return recipe


def differing_sources(recipe: Mapping[str, Any], progress: Progress) -> Iterator[str]:
    """The sources that are here, but are not the files that the recipe was made from."""
    sources = recipe.get("sources")
    if not isinstance(sources, dict):
        return
    fingerprint = cache(_fingerprint)  # one file can be named in any number of ways
    for name, recorded in sources.items():
        try:
            file = SourceFile.at(catalogue.locate(name, suggest=False))
        except WeightloomError:  # its Load says so, unless it has been pointed at another file
            continue
        if fingerprint(file, isinstance(recorded, dict) and "sha256" in recorded, progress) != recorded:
            yield name


def unlike_recipe(recorded: Any, sources: Iterable[SourceFile]) -> list[str]:
    """The names of the files that a recipe's `sources` list, in any folder, with another fingerprint."""
    entries = {name: it for name, it in recorded.items() if isinstance(it, dict)} if isinstance(recorded, dict) else {}
    by_file_name = defaultdict(list)
    for name, entry in entries.items():
        by_file_name[name.rpartition("/")[2]].append(entry)
    unlike = []
    for file in sorted((it for it in sources if it.name), key=lambda it: it.name):
        if candidates := [entries[file.name]] if file.name in entries else by_file_name[file.name.rpartition("/")[2]]:
            found = _fingerprint(file, False, lambda done, total: None)
            if not any(found.items() <= entry.items() for entry in candidates):
                unlike.append(file.name)
    return unlike


def _fingerprint(file: SourceFile, full_hash: bool, progress: Progress) -> dict[str, Any]:
    """The size and a hash of evenly spaced samples, which covers a file of up to 1 MiB wholly."""
    stride = max(_SAMPLE_BYTES, file.size // _SAMPLES)
    samples = b"".join(file.read(offset, _SAMPLE_BYTES) for offset in range(0, file.size, stride))
    fingerprint: dict[str, Any] = {"size": file.size, "samples": hashlib.sha256(samples).hexdigest()[:32]}
    return fingerprint | ({"sha256": sha256(file, progress)} if full_hash else {})


def sha256(file: SourceFile, progress: Progress) -> str:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(_READ_BYTES))
    with file.open() as opened:
        for offset in range(0, file.size, _READ_BYTES):
            progress(offset, file.size)
            file.read_into(opened, offset, piece := buffer[: file.size - offset])
            digest.update(piece)
    return digest.hexdigest()
