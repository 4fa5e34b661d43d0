import os
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from .. import core, host
from ..core.files.containers import CONTAINERS
from ..core.files.layers.spell import QUANT_LAYOUTS
from ..core.files.paths import relative_parts, require_portable
from ..core.files.saving.file_plan import shard_limit
from ..core.files.saving.target import IF_EXISTS, folder_for
from ..host.recipes.recipe import embedded_metadata
from ..host.watch import Watch, stamp
from . import schema
from .node import Node, Result
from .schema import STATE_DICT, Output

_written = Watch()
# ComfyUI reruns a Save when any earlier file of that name goes. The result in hand need not be written twice.
_results: WeakKeyDictionary[core.StateDict, dict[str, tuple[core.Saved, dict[Path, Any]]]] = WeakKeyDictionary()


class Save(Node):
    TITLE = "Save"
    DESCRIPTION = (
        "Runs the graph in one streaming pass and writes it under the output folder. The file appears only once "
        "it is complete and checked."
    )
    OUTPUT_NODE = True
    INPUTS = {
        "state_dict": schema.state_dict("The model to write."),
        "filename": schema.text(
            "A bare name goes by content to checkpoints, diffusion_models, loras, vae or clip, where the stock "
            "loaders list it. A name with a folder, such as `merges/x` or `./x`, is taken as written.",
            "weightloom",
        ),
        "shard_size": schema.text(
            "Empty for one file; a size such as `5GB` or `500MiB`; or `tensor` for one file a tensor."
        ),
        "as_folder": schema.switch(
            "Write a folder with config.json and the other side files. Shards always do.", False
        ),
        "format": schema.choice("`pytorch` writes pickles, which hold no metadata.", CONTAINERS),
        "quant_layout": schema.choice(
            "How scales are spelled. Every ComfyUI reads `legacy`, which holds only scaled fp8_e4m3fn. "
            "`tagged` holds all formats, and 0.3.64 cannot read it. `auto` is legacy where it can be.",
            QUANT_LAYOUTS,
        ),
        "if_exists": schema.choice("`number` adds _2, _3 and so on. `replace` swaps in the finished file.", IF_EXISTS),
        "embed_workflow": schema.switch("Store this workflow in the file, so that dropping it opens the graph.", True),
        "full_hash": schema.switch(
            "Record each source's SHA-256 in the recipe. It reads every source once more.", False
        ),
    }
    OUTPUTS = (
        Output("state_dict", STATE_DICT, "The input, unchanged."),
        Output("path", "STRING", "The saved file or folder, relative to the output folder."),
    )

    def run(
        self, state_dict: core.StateDict, filename: str, embed_workflow: bool, full_hash: bool, **options: Any
    ) -> Result:
        target = _target(state_dict, filename)
        request = repr((target, embed_workflow, full_hash, options))
        saved, stamps = _results.get(state_dict, {}).get(request, (None, {}))
        if saved is None or any(stamp(path) != old for path, old in stamps.items()):
            with host.current().progress(self.label) as progress:
                embedded = {}
                if embed_workflow and host.current().embeds_workflows and self.prompt:
                    drawing, sources = self.extra_pnginfo.get("workflow"), state_dict.sources
                    embedded = embedded_metadata(self.prompt, drawing, self.node_id, sources, full_hash, progress)
                saved = _save(state_dict, target, embedded=embedded, progress=progress, **options)
            host.current().add_verdict(state_dict, saved.report)
            stamps = {path: stamp(path) for path in (saved.path, *saved.path.glob("*"))}
            _results.setdefault(state_dict, {})[request] = saved, stamps
        for name in (filename, None):
            _written.record(name, stamps)
        return _result(state_dict, saved)

    def plan(
        self, state_dict: core.StateDict, filename: str, embed_workflow: bool, full_hash: bool, **options: Any
    ) -> Result:
        return _result(state_dict, _save(state_dict, _target(state_dict, filename), dry_run=True, **options))

    @classmethod
    def check(cls, widgets: dict[str, Any]) -> None:
        if "filename" in widgets:
            filename_parts(widgets["filename"])
        shard_limit(widgets.get("shard_size", ""))

    @classmethod
    def VALIDATE_INPUTS(cls, filename: str | None = None) -> bool | str:
        return cls._verdict(filename=filename)  # ComfyUI would repeat the message for each further input named here

    @classmethod
    def IS_CHANGED(cls, filename: str | None = INPUTS["filename"].default, **_: object) -> str:
        return _written.changes(filename)


def _save(state_dict: core.StateDict, target: Path, **options: Any) -> core.Saved:
    return core.save(state_dict, target, avoid=host.current().namesakes, **options)


def _target(state_dict: core.StateDict, filename: str) -> Path:
    has_folder = "/" in filename or "\\" in filename
    return (
        host.current()
        .output_folder()
        .joinpath(*([] if has_folder else [folder_for(state_dict)]), *filename_parts(filename))
    )


def _result(state_dict: core.StateDict, saved: core.Saved) -> Result:
    path = saved.path.relative_to(os.path.abspath(host.current().output_folder()))
    return report_of(saved), (state_dict, path.as_posix())


def report_of(saved: core.Saved) -> core.Report:
    (verb, _), *rows = saved.report.rows
    warnings = [
        f"{other} has the same name, so a loader may open that one instead. Rename one of the two."
        for other in host.current().namesakes(saved.path)
    ]
    return replace(
        saved.report,
        rows=[(verb, host.current().shown(saved.path)), *rows],
        warnings=[*saved.report.warnings, *warnings],
    )


def filename_parts(filename: str) -> list[str]:
    parts = relative_parts(filename.strip(), "`filename`", "the output folder")
    require_portable(parts, "`filename`")
    if hidden := [part for part in parts if part.startswith(".")]:
        raise core.WeightloomError(f"`filename` has the hidden name {hidden[0]!r}. Leave out its leading dot.")
    return parts
