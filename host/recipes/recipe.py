"""The metadata by which a saved file opens as its workflow, and can be made again."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ... import __version__
from ...core import WeightloomError
from ...core.basics.json_text import parse_object
from ...core.basics.source_file import SourceFile
from ...core.engine import Progress
from ..links import Graph
from .fingerprints import file_fingerprint, sha256
from .record import fingerprints_of

RECIPE, RECIPE_FORMAT = "weightloom", 1


def embedded_metadata(
    graph: Graph, drawing: Any, sources: Iterable[SourceFile], full_hash: bool, progress: Progress
) -> dict[str, str]:
    """The metadata entries of a recipe. The graph and the drawing must have been cleaned already."""
    named = {source.name: source for source in sources if source.name}
    files = {name: file_fingerprint(named[name]) for name in sorted(named)}
    if full_hash:
        files = {name: it | {"sha256": sha256(named[name], progress)} for name, it in files.items()}
    recipe = {
        "format": RECIPE_FORMAT,
        "version": __version__,
        "nodes": graph,
        "sources": files,
        "models": fingerprints_of(graph),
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
