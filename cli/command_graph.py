"""Running a graph with its reports on the console, and building one from paths on the command line."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import host
from ..core import Report, WeightloomError
from ..core.basics.printable import printable
from ..core.basics.wording import some
from ..core.files.containers import DEFAULT, container_for, container_holding
from ..core.files.containers.container import Container
from ..core.files.listing import is_weights, models_among
from ..core.files.load import find_entry
from ..core.files.saving.target import candidates
from ..core.quant import FORMAT_CHOICES
from ..graphs.api_format import output_nodes, run_order, title
from ..graphs.running import Outputs, run_nodes
from ..host.catalogue import PROFILES
from ..host.links import PRIMITIVES, Graph
from .brief import brief
from .host import FolderHost
from .names import names_for


def run_graph(
    graph: Graph, drawing: Any = None, dry_run: bool = False, details: bool = True, is_brief: bool = False
) -> dict[str, Outputs]:
    """Run what leads to our output nodes. Returns every node's outputs. `is_brief` fits Inspect on a screen."""
    if not (targets := output_nodes(graph)):
        raise WeightloomError("The workflow has no Weightloom Save, Inspect or Compare node. Add one.")
    order = run_order(graph, targets)
    used = set(order)
    if left_out := [title(graph, it) for it in graph if it not in used and graph[it]["class_type"] not in PRIMITIVES]:
        print(printable(f"Left out, as they lead to no Save, Inspect or Compare: {some(left_out, 12)}"), end="\n\n")
    results = {}
    warned: set[str] = set()
    for node_id, reports, results[node_id] in run_nodes(graph, order, "plan" if dry_run else "run", drawing):
        texts = []
        for report in reports:  # each node repeats what is wrong with a model, since the editor shows it alone
            if is_brief and graph[node_id]["class_type"] == "WeightloomInspect":
                report = brief(report, has_keys=bool(graph[node_id]["inputs"].get("keys")))
            new = [it for it in report.warnings if it not in warned]
            warned.update(new)
            texts.append(str(Report(report.rows, new, report.detail if details else [])))
        lines = "\n\n".join(texts).splitlines()
        print(printable(title(graph, node_id)), *(f"  {line}".rstrip() for line in lines), sep="\n", flush=True)
    return results


class CommandGraph:
    """Builds a graph from paths. Files get aliases that hide their folders, since the graph is saved in the result."""

    def __init__(self) -> None:
        self._graph: Graph = {}
        self._aliases: dict[str, Path] = {}
        self._models: Path | None = None
        self._output = Path()

    def add(self, node: str, **inputs: Any) -> list[Any]:
        node_id = str(len(self._graph) + 1)
        self._graph[node_id] = {"class_type": f"Weightloom{node}", "inputs": inputs}
        return [node_id, 0]

    def load(self, path: Path) -> list[Any]:
        entry = find_entry(path)
        name = next(name for name in names_for(entry) if self._aliases.setdefault(name, entry) == entry)
        return self.add("Load", checkpoint=name)

    def load_profile(self, path: Path) -> list[Any]:
        name = f"{PROFILES}/{path.name}"
        self._aliases[name] = path.absolute()
        return self.add("LoadProfile", file=name)

    def save(self, state_dict: list[Any], target: Path, force: bool, **options: Any) -> None:
        target = Path(os.path.abspath(target))
        as_folder = bool(options.get("as_folder") or options.get("shard_size"))
        if target.is_dir() and not as_folder:
            raise WeightloomError(f"{target} is a folder. Name the file to write.")
        for node in self._graph.values():
            needed = container_of_dtype(node["inputs"].get("format"))
            if needed is not DEFAULT and not is_weights(target.name):
                options["format"] = needed.name
        final = next(candidates(target, container_for(target.name, options.get("format", "safetensors")), as_folder))
        if target.suffix and not as_folder and final.name != target.name:
            note(f"{target.name} becomes {final.name}, since that is the format in which it is written.")
        is_vacant = not os.path.lexists(final) or (as_folder and final.is_dir() and not any(final.iterdir()))
        if not (is_vacant or force or _agrees_to_replace(final)):
            raise WeightloomError(f"{final} exists, and was left as it is. Pass --force to replace it.")
        self._output = target.parent
        if_exists = "replace" if os.path.lexists(final) else "stop"
        self.add("Save", state_dict=state_dict, filename=f"./{target.name}", if_exists=if_exists, **options)

    def look_for_parents(self, models: Path, folder: Path) -> None:
        """Let Inspect search ComfyUI's folders, and the files beside the model."""
        self._models, self._output = models, models.parent / "output"
        with suppress(OSError):
            self._aliases |= {str(folder / it): folder / it for it in models_among(folder, os.listdir(folder))}

    def run(self, dry_run: bool = False, details: bool = True, is_brief: bool = True) -> None:
        with host.using(FolderHost(self._models, self._output, self._aliases)):
            try:
                run_graph(self._graph, dry_run=dry_run, details=details, is_brief=is_brief)
            except WeightloomError as error:
                text = re.sub(r"(?:, or|\. Or) set `if_exists`[^.]*", "", str(error))  # there is no flag for that
                if "`dequantize`" in text:
                    text += " On the command line, that is `convert --dtype bf16`."
                raise WeightloomError(text) from None


def container_of_dtype(name: str | None) -> Container[Any]:
    """The kind of file that a `--dtype` goes into, unless the user names another."""
    return container_holding(FORMAT_CHOICES[name].base) if name in FORMAT_CHOICES else DEFAULT


def note(text: str) -> None:
    print(printable(f"weightloom: note: {text}"), file=sys.stderr)


def _agrees_to_replace(path: Path) -> bool:
    try:
        return sys.stdin.isatty() and input(printable(f"Replace {path}? [y/N] ")).strip().lower() in ("y", "yes")
    except EOFError:
        return False
