import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

from .. import core, host
from ..core.basics.wording import counted, size_text, some
from ..core.files.containers import CONTAINERS
from ..core.files.layers.spell import QUANT_LAYOUTS
from ..core.files.saving.file_plan import shard_limit
from ..core.files.saving.target import IF_EXISTS
from ..core.model.loadability import comfy_warnings
from ..core.model.modelspec import borrowed_credit
from ..host import saved_files, targets
from ..host.embedding import HOLDS, LEFT_OUT, Origin
from ..host.links import PRIMITIVES, Graph, ancestry, is_link, parents
from ..host.recipes.cleaning import require_nothing_withheld
from ..host.saving import OutputFile, files_for, write_all
from ..host.sweeps import table
from ..host.sweeps.grid import Item, cell_text, naming
from ..host.targets import PlannedOutput
from . import schema
from .node import ListNode, Result
from .schema import STATE_DICT, Output


class Save(ListNode):
    TITLE = "Save"
    DESCRIPTION = (
        "Computes the model a piece at a time and writes it under the output folder. The file appears only once "
        "it is complete and checked."
    )
    OUTPUT_NODE = True
    INPUTS = {
        "state_dict": schema.state_dict("The model to write."),
        "filename": schema.text(
            "A bare name goes by content to checkpoints, diffusion_models, loras, vae or clip, where the stock "
            "loaders list it. A name with a folder, such as `merges/x` or `./x`, is taken as written. `{x}`, `{y}` and "
            "`{model}` stand for a Sweep's values and the model's name.",
            "weightloom",
        ),
        "shard_size": schema.text(
            "Empty for one file; a size such as `5GB` or `500MiB`; or `tensor` for one file a tensor."
        ),
        "as_folder": schema.switch(
            "Write a folder with config.json and the other side files. Shards always do.", False
        ),
        "format": schema.choice(
            "`pytorch` writes pickles, which hold no metadata. A `filename` that ends in `.gguf` means `gguf`.",
            CONTAINERS,
        ),
        "quant_layout": schema.choice(
            "How scales are spelled. ComfyUI 0.3.64 and 0.33 read `legacy`, which holds only scaled fp8_e4m3fn. "
            "`tagged` holds all formats, and 0.3.64 cannot read it. `auto` is legacy where it can be.",
            QUANT_LAYOUTS,
        ),
        "if_exists": schema.choice("`number` adds _2, _3 and so on. `replace` swaps in the finished file.", IF_EXISTS),
        "embed_workflow": schema.switch(
            "Store the nodes that lead here in the file, so that dropping it opens them. Secrets and local paths are "
            "left out.",
            True,
        ),
        "full_hash": schema.switch(
            "Record each source's SHA-256 in the recipe, and measure the saved file. It reads everything once more.",
            False,
        ),
    }
    OUTPUTS = (
        Output("state_dict", STATE_DICT, "The input, unchanged.", is_list=True),
        Output("path", "STRING", "The saved file or folder, relative to the output folder.", is_list=True),
        Output("table", "STRING", "The saved files in Markdown, for a model card."),
    )

    foreseen: Sequence[PlannedOutput] = ()

    def run(self, items: list[Item]) -> Result:
        with targets.reporting_writes(self.prompt, self.node_id):
            require_nothing_withheld(self.prompt, ancestry(self.prompt, [self.node_id]))
            files = files_for(items)
            results = write_all(files, self._origin(), self._checked_targets(files))
        for item, result in zip(items, results, strict=True):
            saved_files.watch(self.TITLE, item.inputs["filename"], result.saved)
        return _result(files, results)

    def plan(self, items: list[Item]) -> Result:
        files, results = files_for(items), []
        origin, taken = self._origin(), self._checked_targets(files)
        for file in files:
            with naming(file.cell):
                results.append(saved_files.Written(file.planned(origin, taken), []))
        return _result(files, results)

    def foresee(self, items: list[Item]) -> Result:
        """Work out only where this Save's files will go, for another Save that runs first."""
        self.foreseen = [it.target(self.node_id, self.label) for it in files_for(items)]
        return core.Report(), ([it.inputs["state_dict"] for it in items],)

    def _checked_targets(self, files: list[OutputFile]) -> list[PlannedOutput]:
        """The targets of all the run's Saves, checked against each other and against its sources."""
        found = [*(it.target(self.node_id, self.label) for it in files), *_other_targets(self.prompt, self.node_id)]
        targets.require_no_loss(found, self.prompt)
        return found

    def _origin(self) -> Origin:
        from . import NODE_CLASS_MAPPINGS

        widgets = {name: node.widgets() for name, node in NODE_CLASS_MAPPINGS.items()}
        return Origin(self.label, self.node_id, self.prompt, self.extra_pnginfo.get("workflow"), widgets)

    def preview(self, items: list[Item]) -> Result:
        # The editor's graph may lack the Sweep that fills in the name, and the verdict needs only its ending.
        filename = items[0].inputs["filename"].replace("{x}", "x").replace("{y}", "y")
        (file,) = files_for([replace(items[0], inputs=items[0].inputs | {"filename": filename})])
        report = core.Report(warnings=[*comfy_warnings(file.state_dict), *borrowed_credit(file.state_dict)])
        report.extend(file.verdict())
        return report, ()

    @classmethod
    def check(cls, widgets: dict[str, Any]) -> None:
        if "filename" in widgets:
            saved_files.filename_parts(widgets["filename"])
        shard_limit(widgets.get("shard_size", ""))

    @classmethod
    def VALIDATE_INPUTS(cls, filename: list[str | None] | None = None) -> bool | str:
        """Checks only `filename`, since ComfyUI would repeat the message for each input named here."""
        return cls._validation_result(filename=filename and filename[0])

    @classmethod
    def IS_CHANGED(cls, filename: Sequence[str | None] = (INPUTS["filename"].default,), **_: object) -> str:
        return saved_files.changes(cls.TITLE, filename[0])


def _other_targets(graph: Graph, node_id: str) -> list[PlannedOutput]:
    """The other Saves' targets, planned from headers alone, since ComfyUI runs Saves in any order.

    One that waits for a node which cannot be planned is left to check itself.
    """
    from . import NODE_CLASS_MAPPINGS

    all_saves = [it for it, node in graph.items() if NODE_CLASS_MAPPINGS.get(node["class_type"]) is Save]
    if all(graph[it]["inputs"].get("if_exists", "number") == "number" for it in all_saves):
        return []
    needed = ancestry(graph, (it for it in all_saves if it != node_id))
    try:
        order = list(TopologicalSorter({it: parents(graph[it]) for it in needed}).static_order())
    except CycleError:  # ComfyUI runs the outputs that are sound
        return []
    found: list[PlannedOutput] = []
    outputs: dict[tuple[str, int], list[Any]] = {}
    for name in filter(graph.__contains__, order):
        kind, inputs = graph[name]["class_type"], graph[name]["inputs"]
        lists = {key: outputs.get((it[0], it[1]), []) if is_link(it) else [it] for key, it in inputs.items()}
        if kind in PRIMITIVES:
            outputs[name, 0] = lists.get("value", [])
        elif kind in NODE_CLASS_MAPPINGS and not NODE_CLASS_MAPPINGS[kind].NEEDS_COMFY:
            node = NODE_CLASS_MAPPINGS[kind]().placed(name, graph, None)
            with suppress(core.WeightloomError):  # an input is not known, or the node will refuse when it runs
                _, results = node.call_for_lists("foresee" if isinstance(node, Save) else "plan", lists)
                outputs |= {(name, slot): it for slot, it in enumerate(results)}
            if isinstance(node, Save) and name != node_id:
                found += node.foreseen
    return found


def _result(files: list[OutputFile], results: list[saved_files.Written]) -> Result:
    output = os.path.abspath(host.current().output_folder())
    paths = [it.saved.path.relative_to(output).as_posix() for it in results]
    rows = [row for it in results for row in it.rows or [table.Row(it.saved.path.name, size_text(it.saved.nbytes))]]
    if len({row.name for row in rows}) < len(rows) == len(paths):  # the values went into the names of folders
        rows = [replace(row, name=path) for row, path in zip(rows, paths, strict=True)]
    reports = [saved_files.report_of(it.saved) for it in results]
    report = reports[0] if len(files) == 1 else _summary(files, reports)
    if len(files) > 1 or results[0].rows:
        view = report.view | {"files": list(map(asdict, rows))}  # the editor draws these rows as a table
        report = replace(report, rows=[*report.rows, *((row.name, str(row)) for row in rows)], view=view)
    return report, ([it.state_dict for it in files], paths, table.markdown(rows))


def _summary(files: list[OutputFile], reports: list[core.Report]) -> core.Report:
    verb, folders = reports[0].rows[0][0], dict.fromkeys(os.path.dirname(it.rows[0][1]) for it in reports)
    summary = core.Report([(verb, f"{counted(len(files), 'file')} in {some(folders)}")])
    summary.view["saved"] = [path for it in reports for path in it.view["saved"]]
    summary.rows += dict.fromkeys(row for report in reports for row in report.rows if row[0] in (HOLDS, LEFT_OUT))
    counts = Counter(warning for report in reports for warning in report.warnings)
    for number, (file, report) in enumerate(zip(files, reports, strict=True), 1):
        name = cell_text(file.cell) or f"number {number}"
        for warning in report.warnings:
            summary.warn(warning if counts[warning] == len(files) else f"With {name}: {warning}")
        summary.detail += [f"With {name}", *(f"  {label}: {text}" for label, text in report.rows)]
    if not files[0].cell and files[0].embed_workflow:
        summary.warn("No Sweep made this list, so the workflow in each file makes all of them.")
    return summary
