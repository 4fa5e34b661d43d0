"""A saved model's parents and their own recipes, as far as the files are here."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...core import WeightloomError
from ...core.files.shards import find_set, read_set
from .. import catalogue
from ..mentions import Mention, mentions
from .formula import describe_recipe
from .recipe import read_recipe
from .record import Record

_MOST_ANCESTORS = 16


def describe_parents(recipe: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """A row for each ancestor, the nearest first. A child never holds their recipes, which may be private."""
    pending = deque([("Parent", recipe)])
    seen: set[str] = set()
    while pending:
        label, recipe = pending.popleft()
        record = Record(recipe)
        for mention in _mentions_in(recipe):
            if mention.typed in seen or len(seen) == _MOST_ANCESTORS:
                continue
            seen.add(mention.typed)
            path, where = _whereabouts(mention, record)
            own = _recipe_at(path) if path else {}
            if rows := describe_recipe(own.get("nodes")):
                where += f". Its recipe: {rows[0][1]}" + "".join(f"; {letter} is {text}" for letter, text in rows[1:])
                pending.append(("Grandparent" if label == "Parent" else "Ancestor", own))
            yield label, f"{mention.typed}, {where}"


def _mentions_in(recipe: dict[str, Any]) -> list[Mention]:
    is_sound = describe_recipe(recipe.get("nodes"))
    return [it for it in mentions(recipe["nodes"]) if not it.typed.startswith(catalogue.PROFILES)] if is_sound else []


def _whereabouts(mention: Mention, record: Record) -> tuple[Path | None, str]:
    if (path := mention.path) and record.is_at(mention.typed, path):
        return path, "which you have"
    if record.knows(mention.typed) and (name := record.find(mention.typed)):
        return catalogue.locate(name), f"which you have as {name}"
    return None, "but your file of that name is another" if path else "which is not in your model folders"


def _recipe_at(path: Path) -> dict[str, Any]:
    with suppress(WeightloomError):
        texts = {name: it for name, it in read_set(find_set(path)).metadata.items() if isinstance(it, str)}
        return read_recipe(texts, path) or {}
    return {}
