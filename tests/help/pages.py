"""The help pages, and the examples in them.

Every table row and every fenced block is an example.

- In a table, a column headed by a widget's name in backticks fills in that widget. The last column is the claim.
- A fenced block fills in the widget that its info string names, or with `settings`, one `widget: value` a line.
  The paragraph before it is the claim.

An example is for the models that it names, or for Flux, SDXL and Wan if it names none.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from weightloom.nodes import NODES

FOLDER = Path(__file__).parents[2] / "web" / "docs"
PAGES = {node: (FOLDER / f"Weightloom{node.__name__}.md").read_text(encoding="utf-8") for node in NODES}
_FENCED = re.compile(r"^([^\n]+)\n\n```(\w+)\n(.*?)\n```$", re.MULTILINE | re.DOTALL)
_TABLE = re.compile(r"^(\|.+\|)\n\|[-|]+\|\n((?:\|.+\|\n)+)", re.MULTILINE)


@dataclass(frozen=True)
class Example:
    node: type
    widgets: dict[str, str]
    claim: str
    cells: dict[str, str]  # a table row's other columns

    @property
    def families(self):
        named = re.findall(r"Flux|SDXL|SD 1\.5|Wan", self.cells.get("Model", self.claim))
        return list(dict.fromkeys(named)) or ["Flux", "SDXL", "Wan"]

    def __str__(self):
        return f"{self.node.__name__}: {' '.join([*self.cells.values(), *self.widgets.values()])}".replace("\n", "; ")


def examples_of(node, page):
    for before, info, text in _FENCED.findall(page):
        lines = (line.partition(":") for line in text.splitlines())
        widgets = {name: value.strip() for name, _, value in lines} if info == "settings" else {info: text}
        yield Example(node, widgets, before, {})
    for header, rows in _TABLE.findall(page):
        for row in rows.splitlines():
            *given, (_, claim) = zip(_cells(header), _cells(row), strict=True)
            widgets = {name.strip("`"): cell.strip("`") for name, cell in given if name.startswith("`")}
            cells = {name: cell.strip("`") for name, cell in given if not name.startswith("`")}
            yield Example(node, widgets, claim, cells)


def prose(page):
    """What is left without the examples."""
    return _TABLE.sub("", _FENCED.sub("", page))


def _cells(row):
    return [cell.strip() for cell in row.strip("|").split("|")]


EXAMPLES = [example for node, page in PAGES.items() for example in examples_of(node, page)]
